"""The model behind an engine. It answers one question at a time: the logits that follow some tokens."""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from model_executors import open_executor
from model_executors.protocol import Decoding, Request, Rows, TensorFile
from model_formats.adapters.lora import write_lora
from model_formats.adapters.tables import PromptTable, write_table
from model_formats.checkpoint.spec_file import read_spec
from service_core.digests import digest_file
from service_core.options.build import Limits
from service_core.options.load import LoadOptions


def open_oracle(folders, configs, windows):
    if model := configs.get("", {}).get("pretrained_config", {}).get("double_transformers_config"):
        return _Transformers(model, Path(folders[""], "rank0.engine"))
    return _Native(folders, configs, windows)


class _Native:
    def __init__(self, folders, configs, windows):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        for name, source in folders.items():
            (stack := self._folder / "checkpoint" / name).mkdir(parents=True)
            # An engine knows no window, and nothing that its model class has no key for.
            given = {
                "max_attention_window": windows if min(windows) < configs[name]["build_config"]["max_seq_len"] else None
            }
            config = configs[name]["pretrained_config"] | {
                "runtime_defaults": {} if name else given,
                "enginehouse": None,
                "max_attention_window": None,
            }
            (stack / "config.json").write_text(json.dumps(config))
            for engine in Path(source).glob("*.engine"):
                (stack / f"{engine.stem}.safetensors").symlink_to(engine.absolute())
        build = (configs.get("") or configs["decoder"])["build_config"]
        lora = build["lora_config"]["max_lora_rank"] if build["plugin_config"]["lora_plugin"] else 0
        length = max(config["build_config"]["max_seq_len"] for config in configs.values())
        limits = Limits(max_batch_size=1, max_input_len=length, max_output_len=length, max_seq_len=build["max_seq_len"])
        limits = replace(limits, max_lora_rank=lora, max_virtual_tokens=length)
        options = LoadOptions(device="cpu", kv_cache_tokens=4 * length + 256, lora_slots=1 if lora else None)
        self._executor = open_executor("native", self._folder, limits, options)
        # An engine scales a table's rows like any embedding.
        self._scale = read_spec(self._folder / "checkpoint").decoder.embedding_scale
        self._ids = itertools.count()
        self._loras = {}

    def logits(self, tokens, every_position, source, rows, lora):
        decoding = Decoding(max_tokens=1, context_logits=every_position, generation_logits=not every_position)
        table = (
            None
            if rows is None
            else Rows(self._file(write_table, PromptTable(rows.float().numpy() * self._scale)), len(rows))
        )
        if lora and id(lora) not in self._loras:
            self._loras[id(lora)] = lora, self._file(write_lora, lora)
        file = self._loras[id(lora)][1] if lora else None
        self._executor.submit(
            [Request(id=0, prompt=tokens, decoding=decoding, source=source, lora=file, prompt_table=table)]
        )
        parts, outputs = [], []
        while not (outputs and outputs[-1].final):
            outputs += self._executor.poll(0.001)
        for details in filter(None, (output.details for output in outputs)):
            assert not details.failure, details.failure
            if path := details.context_logits or details.generation_logits:
                parts.append(torch.from_numpy(np.load(path)))
                Path(path).unlink()
        # The library has context logits for virtual tokens too.
        return torch.nn.functional.pad(torch.cat(parts), (0, 0, len(rows) if table and every_position else 0, 0))

    def close(self):
        self._executor.close()
        self._scratch.cleanup()

    def _file(self, write, content):
        write(path := self._folder / f"{next(self._ids)}.safetensors", content)
        return TensorFile(digest_file(path), str(path))


class _Transformers:
    """For what the double's own converter wrote."""

    def __init__(self, config, weights):
        import transformers
        from safetensors.torch import load_file

        self._model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).eval()
        self._model.load_state_dict(load_file(weights))

    @torch.no_grad()
    def logits(self, tokens, every_position, *_):
        logits = self._model(torch.tensor([tokens])).logits[0].float()
        return logits if every_position else logits[-1:]

    def close(self):
        pass
