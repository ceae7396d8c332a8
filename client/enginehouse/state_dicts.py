"""The tensors of a model in memory, as the folder that a build reads. torch is used, but never imported."""

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enginehouse.errors import invalid

_DTYPES = {"float64": ("F64", 8), "float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2)}


def write_state_dict(state_dict: Mapping[str, Any], folder: Path) -> None:
    """Takes torch tensors on any device, or numpy arrays. Only one is in host memory at a time."""
    if not isinstance(state_dict, Mapping):
        raise invalid("INVALID_STATE_DICT", "A state dict maps names to tensors; pass `model.state_dict()`.")
    # Megatron's state dicts also hold serialized FP8 statistics, and None for a tied head.
    tensors = {name: value for name, value in state_dict.items() if value is not None and "_extra_state" not in name}
    index, size = {}, 0
    for name, tensor in tensors.items():
        dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
        if dtype not in _DTYPES or getattr(tensor, "is_meta", False):
            raise invalid("INVALID_STATE_DICT", f"{name} ({dtype}) is not a tensor that holds floating-point values.")
        start, size = size, size + math.prod(tensor.shape) * _DTYPES[dtype][1]
        index[name] = {"dtype": _DTYPES[dtype][0], "shape": list(tensor.shape), "data_offsets": [start, size]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **index}).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            file.write(_bytes(tensor))


def _bytes(tensor: Any) -> Any:
    if not hasattr(tensor, "detach"):
        return tensor.tobytes()
    # A DTensor holds only this rank's shard.
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8).numpy().data
