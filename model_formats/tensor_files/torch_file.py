"""Files of `torch.save`, zipped or in the older flat form, read from a buffer.

`torch.load` can map neither the flat form nor a file inside an archive, and cannot skip objects it does not trust.
"""

import math
import struct
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from model_formats.tensor_files.buffers import BufferFile, check_shape, damaged, flat_tensor, truncated
from model_formats.tensor_files.lazy import LazyTensor
from model_formats.tensor_files.pickles import read_pickle
from service_core.errors import InvalidArgument
from service_core.textfiles import refuse_lfs_pointer

_FLAT_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
# A broadcast view may have more elements than its storage, but not so many that a copy exhausts memory.
_MAX_BROADCAST_ELEMENTS = 2**26
_MAX_PREFIX = 1000


@dataclass
class _Storage:
    dtype: torch.dtype
    nbytes: int
    data: memoryview = field(default_factory=lambda: memoryview(b""))


def _tensor(
    storage: _Storage, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> LazyTensor:
    check_shape(shape)
    if not isinstance(storage, _Storage) or not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor has no storage")
    if not all(type(number) is int and 0 <= number < 2**48 for number in (offset, *strides)):
        raise ValueError("a tensor has impossible strides")
    stored, count = storage.nbytes // dtype.itemsize, math.prod(shape)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (count and last >= stored) or count > max(stored, _MAX_BROADCAST_ELEMENTS):
        raise ValueError("a tensor is larger than its storage")
    shape, strides = tuple(shape), tuple(strides)

    def load() -> torch.Tensor:
        span = storage.data[offset * dtype.itemsize : (last + 1) * dtype.itemsize if count else 0]
        return flat_tensor(span, dtype).as_strided(shape, strides)

    return LazyTensor(shape, dtype, load)


_KNOWN: dict[str, Any] = {
    "torch._utils._rebuild_tensor": lambda data, *layout: _tensor(data, data.dtype, *layout),
    "torch._utils._rebuild_tensor_v2": lambda data, *layout: _tensor(data, data.dtype, *layout[:3]),
    "torch._utils._rebuild_tensor_v3": lambda data, *layout: _tensor(data, layout[5], *layout[:3]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
    "torch.storage.UntypedStorage": torch.uint8,
    **{f"torch.{kind}Storage": dtype for kind, dtype in _STORAGE_TYPES.items()},
    **{f"torch.cuda.{kind}Storage": dtype for kind, dtype in _STORAGE_TYPES.items()},
}
# Transformer Engine keeps its `_extra_state` in a BytesIO, and protocol 2 spells bytes with `_codecs.encode`.
_ALWAYS_INERT = ("torch.Tensor", "torch.device", "_io.BytesIO", "_codecs.encode")


def read_torch_file(data: memoryview, label: str, inert: Sequence[str] = ()) -> Any:
    """The saved object, with a `LazyTensor` for each tensor. `inert` is as for `read_pickle`."""
    refuse_lfs_pointer(bytes(data[:64]), label)
    if bytes(data[:4]) == b"PK\x03\x04":
        return _read_zipped(data, label, inert)
    if _FLAT_MAGIC in bytes(data[:32]):
        return _read_flat(data, label, inert)
    if len(data) < 32:
        raise truncated(label, f"it has only {len(data)} bytes")
    if data[0] == 0x80:
        # A bare pickle holds no usable tensors, but if it names code, that is the more useful thing to say.
        _read_object(BufferFile(data), label, inert)
    raise damaged(label, "it was not written by torch.save")


def read_tensor_pickle(data: memoryview, label: str, inert: Sequence[str] = ()) -> Any:
    """The same for a plain pickle, in which each storage is a file of `torch.save`."""

    def storage(saved: bytes) -> Any:
        return _read_flat(memoryview(saved), label, ())

    known = {**_KNOWN, "torch.storage._load_from_bytes": storage}
    return read_pickle(BufferFile(data), label, (*_ALWAYS_INERT, *inert), known)


def named_tensors(state: Any, label: str) -> dict[str, LazyTensor]:
    """The tensors of a state dict. Keys of nested dicts are joined with dots."""
    found: dict[str, LazyTensor] = {}
    pending = [("", state)] if isinstance(state, dict) else []
    visited = {id(state)}
    for prefix, mapping in pending:
        if len(prefix) > _MAX_PREFIX:
            raise damaged(label, f"it has a key of over {_MAX_PREFIX} characters")
        for key, value in mapping.items():
            if isinstance(value, LazyTensor):
                found[f"{prefix}{key}"] = value
            elif isinstance(value, dict) and id(value) not in visited:
                visited.add(id(value))
                pending.append((f"{prefix}{key}.", value))
    if not found:
        raise InvalidArgument("NO_TENSORS", f"{label} holds no named tensors. Save a state dict.")
    return found


def _read_object(file: BufferFile, label: str, inert: Sequence[str]) -> tuple[Any, dict[str, _Storage]]:
    storages: dict[str, _Storage] = {}

    def storage(identity: tuple[Any, ...]) -> _Storage:
        _, dtype, key, _, count, *view = identity
        if not isinstance(dtype, torch.dtype) or type(count) is not int or count < 0 or any(view):
            raise ValueError("a storage is described wrongly")
        return storages.setdefault(str(key), _Storage(dtype, count * dtype.itemsize))

    return read_pickle(file, label, (*_ALWAYS_INERT, *inert), _KNOWN, storage), storages


def _read_zipped(data: memoryview, label: str, inert: Sequence[str]) -> Any:
    members = _zip_members(data, label)
    if "data.pkl" not in members:
        raise damaged(label, "it is a zip file, but not one written by torch.save")
    if members.get("byteorder", b"little") != b"little":
        raise damaged(label, "its tensors are not little-endian")
    state, storages = _read_object(BufferFile(members["data.pkl"]), label, inert)
    for key, storage in storages.items():
        storage.data = members.get(f"data/{key}", storage.data)
        if len(storage.data) != storage.nbytes:
            raise damaged(label, f"storage {key} has {len(storage.data)} of {storage.nbytes} bytes")
    return state


def _zip_members(data: memoryview, label: str) -> dict[str, memoryview]:
    if b"PK\x05\x06" not in bytes(data[-(2**16) :]):
        raise truncated(label, "its zip directory is missing")
    members = {}
    try:
        for member in zipfile.ZipFile(BufferFile(data)).infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{member.filename} is compressed, which torch.save never does")
            signature, name_size, extra_size = struct.unpack_from("<4s22xHH", data, member.header_offset)
            if signature != b"PK\x03\x04":
                raise ValueError(f"{member.filename} is not where the directory says")
            start = member.header_offset + 30 + name_size + extra_size
            members[member.filename.partition("/")[2]] = data[start : start + member.file_size]
    except (zipfile.BadZipFile, struct.error, ValueError, OverflowError, NotImplementedError) as error:
        raise damaged(label, error) from None
    return members


def _read_flat(data: memoryview, label: str, inert: Sequence[str]) -> Any:
    file = BufferFile(data)
    for _ in ("magic number", "protocol", "platform"):
        read_pickle(file, label)
    state, storages = _read_object(file, label, inert)
    keys = read_pickle(file, label)
    if not isinstance(keys, list) or sorted(map(str, keys)) != sorted(storages):
        raise damaged(label, "its list of storages does not match its tensors")
    end = file.tell()
    for storage in (storages[str(key)] for key in keys):
        start = end + 8
        end = start + storage.nbytes
        if end > len(data):
            raise truncated(label, f"it has {len(data)} of at least {end} bytes")
        if int.from_bytes(data[start - 8 : start], "little") * storage.dtype.itemsize != storage.nbytes:
            raise damaged(label, "a storage has the wrong length")
        storage.data = data[start:end]
    return state
