"""The tensors of a model in memory, as the files that a build or a put reads. torch and PEFT are never imported."""

import base64
import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from enginehouse import cuda_ipc
from enginehouse.errors import invalid

_DTYPES = {"float64": ("F64", 8), "float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2)}
# Of buffers that hold indices, as Swin's do. The server refuses them for a weight.
_DTYPES["int64"] = ("I64", 8)


def write_state_dict(state_dict: Mapping[str, Any], folder: Path) -> None:
    """Takes torch tensors on any device, or numpy arrays. Only one is in host memory at a time."""
    with (folder / "model.safetensors").open("wb") as file:
        file.writelines(safetensors(state_dict))


def lora_files(source: Any, config: Any) -> dict[str, bytes]:
    """What PEFT would save: of a PEFT model's active adapter, or of a state dict with its `config`."""
    if hasattr(source, "peft_config"):
        if len(active := source.active_adapters) != 1:
            raise invalid("INVALID_ADAPTER", f"The model has {len(active)} active adapters, and a put takes one.")
        config, tensors_of = source.peft_config[active[0]], sys.modules["peft"].get_peft_model_state_dict
        # To decide on the embeddings, PEFT would ask the hub for the base model's config.
        source = tensors_of(source, adapter_name=active[0], save_embedding_layers=_trains_tables(source))
    if not isinstance(source, Mapping):
        raise invalid("INVALID_ADAPTER", "A LoRA adapter's source is a location, a PEFT model or a state dict.")
    values = config.to_dict() if hasattr(config, "to_dict") else config
    # A guess at the scale would be wrong without a sign.
    if not isinstance(values, Mapping) or "lora_alpha" not in values:
        raise invalid("INVALID_ADAPTER", "A state dict needs config=: a LoraConfig, or a dict with lora_alpha.")
    try:
        text = json.dumps(dict(values), default=sorted)
    except TypeError as error:
        raise invalid("INVALID_ADAPTER", f"The adapter's config cannot be written as JSON: {error}") from None
    return {"adapter_config.json": text.encode(), "adapter_model.safetensors": b"".join(safetensors(source))}


def _trains_tables(model: Any) -> bool:
    tables = (getattr(model, f"get_{side}_embeddings", lambda: None)() for side in ("input", "output"))
    return any(table is not None and table.weight.requires_grad for table in tables)


def safetensors(state_dict: Mapping[str, Any]) -> Iterator[Any]:
    """The file's bytes, in parts."""
    tensors, index, size = _checked(state_dict), {}, 0
    for name, tensor in tensors.items():
        code, itemsize = _DTYPES[_dtype(tensor)]
        start, size = size, size + math.prod(tensor.shape) * itemsize
        index[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, size]}
    yield _header({"__metadata__": {"format": "pt"}, **index})
    yield from map(_bytes, tensors.values())


def lent_safetensors(state_dict: Mapping[str, Any]) -> list[bytes] | None:
    """A file that holds CUDA IPC handles in place of values. None unless every tensor can be lent as it lies."""
    tensors, loans = _checked(state_dict), {}
    for name, tensor in tensors.items():
        if not getattr(tensor, "is_cuda", False) or hasattr(tensor, "full_tensor"):
            return None
        if not (tensor.is_contiguous() and tensor.numel()):
            return None
        cuda = sys.modules["torch"].cuda
        with cuda.device(tensor.device):
            # The optimizer's step must have ended. This also makes the device's context current in this thread.
            cuda.synchronize()
            try:
                handle, offset = cuda_ipc.lend(tensor.data_ptr())
            except OSError:
                return None  # Such as memory of expandable segments.
        loans[name] = {"dtype": _DTYPES[_dtype(tensor)][0], "shape": list(tensor.shape), "offset": offset}
        loans[name]["handle"] = base64.b64encode(handle).decode()
    return [_header({"__metadata__": {cuda_ipc.METADATA_KEY: json.dumps(loans)}})] if loans else None


def _checked(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state_dict, Mapping):
        raise invalid("INVALID_STATE_DICT", "A state dict maps names to tensors; pass `model.state_dict()`.")
    # Megatron's state dicts also hold serialized FP8 statistics, and None for a tied head.
    tensors = {name: value for name, value in state_dict.items() if value is not None and "_extra_state" not in name}
    for name, tensor in tensors.items():
        if (dtype := _dtype(tensor)) not in _DTYPES or getattr(tensor, "is_meta", False):
            raise invalid("INVALID_STATE_DICT", f"{name} ({dtype}) is not a tensor that holds floating-point values.")
    return tensors


def _dtype(tensor: Any) -> str:
    return str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")


def _header(index: Mapping[str, Any]) -> bytes:
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def _bytes(tensor: Any) -> Any:
    if not hasattr(tensor, "detach"):
        return tensor.tobytes()
    # A DTensor holds only this rank's shard.
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8).numpy().data
