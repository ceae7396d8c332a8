"""A LoRA adapter as TensorRT-LLM's executor takes it: two arrays with one row for each module of each layer.

A row of the config is module id, layer, rank and perhaps a DoRA flag. A row of the weights is A, then B with the scale
folded in, then zeros.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from model_formats.adapters.files import PACKED_CONFIG, PACKED_WEIGHTS
from model_formats.adapters.lora import LoraModule
from model_formats.adapters.modules import FUSED, ModuleKey, Target, lora_targets
from model_formats.spec.stack import ModelSpec
from service_core.errors import InvalidArgument

# The modules whose outputs a row holds, in order.
_MODULES = {
    0: FUSED["attn_qkv"],
    1: ("attn_q",),
    2: ("attn_k",),
    3: ("attn_v",),
    4: ("attn_dense",),
    5: ("mlp_h_to_4h",),
    6: ("mlp_4h_to_h",),
    7: ("mlp_gate",),
    18: ("mlp_gate", "mlp_h_to_4h"),
}


def detect(path: Path) -> bool:
    return path.is_dir() and (path / PACKED_WEIGHTS).exists()


def read_lora(folder: Path, spec: ModelSpec) -> dict[ModuleKey, LoraModule]:
    if spec.decoder.cross_attention:
        raise _invalid("are supported on decoder-only models")
    weights, config = _read_rows(folder / PACKED_WEIGHTS), _read_rows(folder / PACKED_CONFIG)
    if weights.dtype.kind != "f" or config.dtype.kind not in "iu":
        raise _invalid(f"must hold floating-point and whole numbers, not {weights.dtype} and {config.dtype}")
    if len(weights) != len(config) or config.shape[1] not in (3, 4):
        raise _invalid(f"must be [rows, width] and [rows, 3 or 4], not {list(weights.shape)} and {list(config.shape)}")
    if config[:, 3:].any():
        raise _invalid("describe DoRA, whose packed form fits only one set of base weights. Put the PEFT folder")
    targets, lora = lora_targets(spec), {}
    for values, (module_id, layer, rank) in zip(weights, config[:, :3].tolist(), strict=True):
        names = _MODULES.get(module_id, ())
        if names and not 0 <= layer < spec.decoder.num_layers:
            raise InvalidArgument(
                "ADAPTER_DOES_NOT_FIT",
                f"The model has no {ModuleKey('decoder', layer, names[0])}. "
                "Was the adapter trained on another base model?",
            )
        parts = {name: targets[key] for name in names if (key := ModuleKey("decoder", layer, name)) in targets}
        if not names or len(parts) < len(names):
            raise _invalid(f"name the module id {module_id}, which takes no adapter in this model")
        row = torch.from_numpy(np.array(values, np.float32))
        for name, module in _unpack(row, rank, parts):
            if (key := ModuleKey("decoder", layer, name)) in lora:
                raise _invalid(f"hold {key} twice")
            lora[key] = module
    return lora


def _unpack(row: torch.Tensor, rank: int, parts: dict[str, Target]) -> Iterator[tuple[str, LoraModule]]:
    """A row has no shape of its own, so its length is all that can show that it belongs to another model."""
    if rank < 1:
        raise _invalid(f"give the rank {rank}; a rank must be at least 1")
    sizes = [rank * next(iter(parts.values())).inputs, *(rank * part.outputs for part in parts.values())]
    if len(row) < sum(sizes) or row[sum(sizes) :].any():
        raise InvalidArgument(
            "ADAPTER_DOES_NOT_FIT",
            f"At rank {rank}, a row of lora_weights for {' and '.join(parts)} needs {sum(sizes)} values and then only "
            "zeros. Was the adapter trained on another base model?",
        )
    a, *bs = row[: sum(sizes)].split(sizes)
    for name, b in zip(parts, bs, strict=True):
        yield name, LoraModule(a.view(rank, -1), b.view(-1, rank))


def _read_rows(path: Path) -> NDArray[Any]:
    """Upstream's converter puts a batch axis of one in front."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception:  # numpy parses the header as Python, which can raise anything.
        raise _invalid(f"need {path.name} as a whole .npy array") from None
    if array.ndim < 2 or array.shape[:-2] not in ((), (1,)):
        raise _invalid(f"must each be one table, but {path.name} has the shape {list(array.shape)}")
    return array.reshape(array.shape[-2:])


def _invalid(problem: str) -> InvalidArgument:
    return InvalidArgument("INVALID_ADAPTER", f"lora_weights and lora_config {problem}.")
