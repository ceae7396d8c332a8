import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download, model_info
from safetensors.torch import load_file, save_file

from builder_service.convert import plan_conversion
from builder_service.sources import wanted_files
from model_executors import open_executor
from model_executors.protocol import Decoding, Request, Rows, TensorFile
from service_core.errors import ServiceError
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions


def convert(source, artifact, **options):
    conversion = plan_conversion(source, BuildOptions(**options))
    conversion.write(artifact)
    return conversion


def refusal(source, **options):
    with pytest.raises(ServiceError) as caught:
        plan_conversion(source, BuildOptions(**options))
    return caught.value


def hub_folder(model):
    """File by file, since not every mirror lists trees."""
    names = wanted_files([file.rfilename for file in model_info(model).siblings])
    paths = {name: Path(hf_hub_download(model, name)) for name in names}
    return paths["config.json"].parent


def copy_of(folder, target):
    return Path(shutil.copytree(folder, target))


def edit_json(path, *removed, **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(values | changes))


def edit_weights(folder, edit):
    """`edit` changes the dictionary of tensors in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def files_of(artifact):
    """All but the copies of the source's configs."""
    paths = [path for path in artifact.rglob("*") if path.is_file() and path.parent != artifact / "source"]
    return {str(path.relative_to(artifact)): path.read_bytes() for path in paths}


def rows_file(path, rows):
    save_file({"rows": rows.contiguous()}, path)
    return Rows(TensorFile(path.name, str(path)), len(rows))


def run_native(artifact, limits, prompt, steps, **inputs):
    """Greedy tokens, and the logits after each position of the prompt and of all those tokens but the last."""
    executor = open_executor("native", artifact, limits, LoadOptions(device="cpu", kv_cache_tokens=8192))
    decoding = Decoding(max_tokens=steps, context_logits=True, generation_logits=True)
    outputs = []
    try:
        executor.submit([Request(id=1, prompt=prompt, decoding=decoding, **inputs)])
        while not (outputs and outputs[-1].final):
            outputs += executor.poll(1.0)
        details = [output.details for output in outputs if output.details]
        assert not any(detail.failure for detail in details), details
        context, generation = (
            np.concatenate([np.load(path) for detail in details if (path := getattr(detail, kind))])
            for kind in ("context_logits", "generation_logits")
        )
    finally:
        executor.close()
    tokens = [token for output in outputs for token in output.token_ids]
    return tokens, torch.from_numpy(np.concatenate([context, generation[1:]]))
