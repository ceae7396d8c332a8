"""Files as mapped memory, so that a tensor in a file, or in a file inside an archive, is never copied."""

import io
import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from service_core.errors import InvalidArgument
from service_core.textfiles import refuse_lfs_pointer, unreadable

_MAX_AXES = 16


def map_file(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(file.read(64), path.name)
            if not file.tell():
                return memoryview(b"")
            # Copy-on-write, because torch has no read-only tensors.
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except OSError as error:
        raise unreadable(path, error) from None


def truncated(label: str, detail: str) -> InvalidArgument:
    return InvalidArgument("FILE_TRUNCATED", f"{label} is truncated: {detail}. Copy or download it again.")


def damaged(label: str, detail: object) -> InvalidArgument:
    return InvalidArgument("FILE_DAMAGED", f"{label} is damaged: {detail}. Copy or download it again.")


def check_shape(shape: Sequence[Any]) -> None:
    """Raises `ValueError` for a shape that torch cannot hold, which is possible even without elements."""
    whole = len(shape) <= _MAX_AXES and all(type(size) is int and 0 <= size < 2**48 for size in shape)
    if not whole or math.prod(filter(None, shape)) >= 2**48:
        raise ValueError("a tensor has an impossible size")


def flat_tensor(data: memoryview, dtype: torch.dtype) -> torch.Tensor:
    if not data.nbytes:
        return torch.empty(0, dtype=dtype)
    raw = torch.frombuffer(data, dtype=torch.uint8)
    # Kernels assume aligned elements, which older writers did not provide.
    return (raw.clone() if raw.data_ptr() % dtype.itemsize else raw).view(dtype)


class BufferFile(io.RawIOBase):
    """A file over a buffer. `io.BytesIO` would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self._data[self._position : None if size < 0 else self._position + size])
        self._position += len(chunk)
        return chunk

    def readinto(self, target: Any) -> int:
        chunk = self.read(len(target))
        target[: len(chunk)] = chunk
        return len(chunk)
