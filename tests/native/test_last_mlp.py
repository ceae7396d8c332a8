import pytest
import torch

from model_executors.protocol import Decoding, Request, TensorFile
from model_formats.adapters.lora import LoraModule, write_lora
from model_formats.adapters.modules import lora_targets
from model_formats.checkpoint.spec_file import read_spec
from tests.native.driving import Driver, convert


def test_a_prompt_skips_the_last_mlp_until_an_adapter_changes_one(tmp_path, source):
    start = convert(source("llama"), tmp_path, max_lora_rank=2, lora_targets=("all",))
    driver, rows = Driver(start(device="cpu", prefix_reuse=False, kv_cache_tokens=256)), {}
    driver.executor._model.observer = lambda stack, matrices, x: rows.update({matrices[0]: len(x)})
    spec = read_spec(tmp_path / "checkpoint")
    torch.manual_seed(0)
    for number, (prefix, expected_rows) in enumerate([("attn", 1), ("mlp", 20)]):
        modules = {
            key: LoraModule(torch.randn(2, inputs) / 4, torch.randn(outputs, 2) / 4)
            for key, (_, outputs, inputs) in lora_targets(spec).items()
            if key.module.startswith(prefix)
        }
        write_lora(tmp_path / prefix, modules)
        asked = {"prompt": list(range(10, 30)), "lora": TensorFile(prefix, str(tmp_path / prefix))}
        [short] = driver.run(Request(id=number, decoding=Decoding(max_tokens=1, logprobs=0), **asked))
        assert rows[f"layers.{spec.decoder.num_layers - 1}.mlp.down_proj"] == expected_rows
        # A prompt's scores need every token.
        [whole] = driver.run(Request(id=9, decoding=Decoding(max_tokens=1, logprobs=0, prompt_logprobs=0), **asked))
        assert (short.tokens, short.logprobs[0]) == (whole.tokens, pytest.approx(whole.logprobs[0], abs=1e-5))
