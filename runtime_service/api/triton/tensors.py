"""Tensors between the wire and numpy."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_service.api.triton import kserve_pb2 as pb
from runtime_service.requests.outputs import Logits
from service_core.errors import InvalidArgument, ResourceExhausted

Array = NDArray[Any]

# Each datatype's numpy type, and the field of `Contents` that holds it when it is not sent raw.
_TYPES = {
    "BOOL": ("?", "booleans"),
    **{f"INT{8 * size}": (f"<i{size}", "int64s" if size == 8 else "int32s") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": (f"<u{size}", "uint64s" if size == 8 else "uint32s") for size in (1, 2, 4, 8)},
    "FP16": ("<f2", "floats"),
    "BF16": ("<f4", "floats"),
    "FP32": ("<f4", "floats"),
    "FP64": ("<f8", "doubles"),
    "BYTES": ("O", "strings"),
}
_DATATYPES = {np.dtype(_TYPES[name][0]): name for name in ("INT32", "FP32", "BYTES")}
_LENGTH = struct.Struct("<I")
MAX_STRINGS = 1 << 18
MAX_OUTPUT_BYTES = 1 << 30
# Converting a list of numbers holds the GIL.
_NUMBERS_AT_ONCE = 1 << 16


def bad_tensor(name: str, problem: str) -> InvalidArgument:
    return InvalidArgument("INVALID_TENSOR", f"The tensor `{name}` {problem}.")


def read_inputs(request: pb.InferRequest) -> dict[str, Array]:
    if request.raw_inputs and len(request.raw_inputs) != len(request.inputs):
        raise InvalidArgument("INVALID_TENSOR", "raw_input_contents needs one entry for each input.")
    arrays: dict[str, Array] = {}
    for index, tensor in enumerate(request.inputs):
        if tensor.name in arrays:
            raise bad_tensor(tensor.name, "is given twice")
        if tensor.parameters:
            raise bad_tensor(tensor.name, f"has the unsupported parameter `{min(tensor.parameters)}`")
        if tensor.datatype not in _TYPES:
            raise bad_tensor(tensor.name, f"has the unknown datatype {tensor.datatype!r}")
        try:
            values = _values(tensor, request.raw_inputs[index] if request.raw_inputs else None)
            if min(tensor.shape, default=0) < 0 or values.size != math.prod(tensor.shape):
                raise ValueError(f"{values.size} values do not fill the shape {list(tensor.shape)}")
            arrays[tensor.name] = values.reshape(tuple(tensor.shape))
        except (ValueError, OverflowError, struct.error) as error:
            raise bad_tensor(tensor.name, f"cannot be read: {error}") from None
    return arrays


def add_output(response: pb.InferResponse, name: str, array: Array) -> None:
    response.outputs.add(name=name, datatype=_DATATYPES[array.dtype], shape=array.shape)
    if array.dtype == object:
        response.raw_outputs.append(b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, array.flat)))
    else:
        response.raw_outputs.append(array.tobytes())


def padded(*shape: int) -> Array:
    """Zeros, for rows of unequal length."""
    if 4 * math.prod(shape) > MAX_OUTPUT_BYTES:
        raise ResourceExhausted("RESPONSE_TOO_LARGE", "An output passes 1 GiB. Send fewer prompts, or use Generate.")
    return np.zeros(shape, np.float32)


def stack_logits(sequences: Sequence[list[Logits]]) -> Array:
    """`[sequences, positions, vocabulary]`, with zeros after the shorter ones."""
    shapes = [[file.rows().shape for file in files] for files in sequences]
    length = max(sum(rows for rows, _ in own) for own in shapes)
    width = max((width for own in shapes for _, width in own), default=0)
    stacked = padded(len(sequences), length, width)
    for target, files in zip(stacked, sequences, strict=True):
        start = 0
        for rows in map(Logits.rows, files):
            target[start : start + len(rows)] = rows
            start += len(rows)
    return stacked


def _values(tensor: pb.Tensor, raw: bytes | None) -> Array:
    dtype, field = _TYPES[tensor.datatype]
    if tensor.datatype == "BYTES":
        strings = tensor.contents.strings if raw is None else _split(raw)
        # numpy pads fixed-width strings with zeros, which some clients pass on.
        return np.array([data.rstrip(b"\0").decode() for data in strings], object)
    if raw is None:
        numbers = getattr(tensor.contents, field)
        starts = range(0, len(numbers) or 1, _NUMBERS_AT_ONCE)
        return np.concatenate([np.array(numbers[start : start + _NUMBERS_AT_ONCE], dtype) for start in starts])
    if tensor.datatype == "BF16":
        return (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(raw, dtype)


def _split(raw: bytes) -> Iterator[bytes]:
    end = 0
    for _ in range(MAX_STRINGS + 1):
        if end == len(raw):
            return
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        if end > len(raw):
            raise ValueError("a string runs past the end of the data")
        yield raw[start:end]
    raise ValueError(f"it holds more than {MAX_STRINGS} strings")
