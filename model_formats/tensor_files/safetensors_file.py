"""The safetensors format, read from a buffer: a length, a JSON index, then raw bytes."""

import math
from typing import Annotated

import msgspec
import torch

from model_formats.tensor_files.buffers import check_shape, damaged, flat_tensor, truncated
from model_formats.tensor_files.lazy import LazyTensor
from service_core.errors import InvalidArgument

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MAX_INDEX_BYTES = 100_000_000
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]

    def __post_init__(self) -> None:
        check_shape(self.shape)


def read_safetensors(data: memoryview, label: str) -> dict[str, LazyTensor]:
    index_size = int.from_bytes(data[:8], "little")
    if index_size > _MAX_INDEX_BYTES:
        raise damaged(label, "it does not start like a safetensors file")
    if len(data) < 8 + index_size:
        raise truncated(label, f"it ends inside its index, after {len(data)} bytes")
    try:
        index = msgspec.json.decode(data[8 : 8 + index_size], type=dict[str, object])
        index.pop("__metadata__", None)
        entries = msgspec.convert(index, dict[str, _Entry])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise damaged(label, f"its index cannot be read ({error})") from None
    payload = data[8 + index_size :]
    needed = max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > len(payload):
        raise truncated(label, f"it has {len(data)} of {8 + index_size + needed} bytes")
    return {name: _tensor(name, entry, payload, label) for name, entry in entries.items()}


def _tensor(name: str, entry: _Entry, payload: memoryview, label: str) -> LazyTensor:
    dtype = DTYPES.get(entry.dtype)
    if dtype is None:
        raise InvalidArgument(
            "UNSUPPORTED_DTYPE", f"{label}: {name} has type {entry.dtype}; supported: {', '.join(DTYPES)}."
        )
    start, end = entry.data_offsets
    if end - start != math.prod(entry.shape) * dtype.itemsize:
        raise damaged(label, f"the bytes of {name} do not fit its shape {list(entry.shape)}")
    return LazyTensor(entry.shape, dtype, lambda: flat_tensor(payload[start:end], dtype).view(entry.shape))
