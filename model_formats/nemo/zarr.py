"""Zarr 2 as Megatron writes it: a folder for each tensor, with uncompressed chunks named by grid position."""

import itertools
import math
from typing import Literal

import msgspec
import torch

from model_formats.nemo.archive import Archive
from model_formats.nemo.chunks import Chunk, ChunkedTensor, is_weight
from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.buffers import check_shape, damaged, flat_tensor, truncated
from service_core.errors import InvalidArgument
from service_core.options.build import Positive

_DTYPES = {"bfloat16": torch.bfloat16, "<f2": torch.float16, "<f4": torch.float32, "<f8": torch.float64}


class _Header(msgspec.Struct):
    shape: tuple[Positive, ...]
    chunks: tuple[Positive, ...]
    dtype: Literal["bfloat16", "<f2", "<f4", "<f8"]
    order: Literal["C"] = "C"
    compressor: None = None
    filters: tuple[()] | None = None
    dimension_separator: Literal[".", "/"] = "."

    def __post_init__(self) -> None:
        check_shape(self.shape)
        check_shape(self.chunks)


def read_zarr(folder: Archive) -> dict[str, ChunkedTensor]:
    keys = sorted(name.removesuffix("/.zarray") for name in folder.names if name.endswith("/.zarray"))
    return {key: _tensor(folder, key) for key in keys if is_weight(key)}


def _tensor(folder: Archive, key: str) -> ChunkedTensor:
    label = folder.describe(f"{key}/.zarray")
    try:
        header = msgspec.convert(folder.json(f"{key}/.zarray"), _Header)
    except msgspec.ValidationError as error:
        raise InvalidArgument(
            "UNSUPPORTED_ZARR", f"{label}: {error}. Only uncompressed floating-point arrays in C order are read."
        ) from None
    if len(header.shape) != len(header.chunks):
        raise damaged(label, "its shape and its chunks have different numbers of axes")
    grid = [-(-size // step) for size, step in zip(header.shape, header.chunks, strict=True)]
    if math.prod(grid) > len(folder.names):
        raise damaged(label, "it describes more chunks than there are files")
    chunks = [_chunk(folder, key, header, cell) for cell in itertools.product(*map(range, grid))]
    return ChunkedTensor(header.shape, _DTYPES[header.dtype], chunks)


def _chunk(folder: Archive, key: str, header: _Header, cell: tuple[int, ...]) -> Chunk:
    name = f"{key}/{header.dimension_separator.join(map(str, cell)) or 0}"
    dtype = _DTYPES[header.dtype]
    size, needed = len(folder.data(name)), math.prod(header.chunks) * dtype.itemsize
    if size != needed:
        raise (truncated if size < needed else damaged)(folder.describe(name), f"it has {size} of {needed} bytes")
    stored = LazyTensor(header.chunks, dtype, lambda: flat_tensor(folder.data(name), dtype).view(header.chunks))
    offsets = tuple(index * step for index, step in zip(cell, header.chunks, strict=True))
    # A chunk at the edge is stored whole, and reaches past the tensor.
    return Chunk(offsets, stored[tuple(slice(size - start) for size, start in zip(header.shape, offsets, strict=True))])
