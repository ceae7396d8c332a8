"""Write a stack's rank files as a stream: memory holds one matrix per rank at most, and often only a view."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import torch

from model_formats.checkpoint import layout
from model_formats.checkpoint.spec_file import write_stack_spec
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import stack_tensors
from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.safetensors_file import DTYPES
from model_formats.trtllm.config import exportable
from model_formats.trtllm.keys import Config
from model_formats.trtllm.tensor_names import stage_tensors
from service_core.errors import InvalidArgument

_CHUNK_ELEMENTS = 2**22
_MAX_THREADS = 8
_DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


def write_stack(
    folder: Path,
    spec: StackSpec,
    tensors: Mapping[str, LazyTensor],
    extra_config: Config | None = None,
    on_written: Callable[[int], None] = lambda size: None,
) -> None:
    """Shard `tensors`, cast them to the spec's types, and write them with the spec.

    Files are replaced at the end, so `tensors` may be read from the folder that is being written.
    `on_written` hears the size of each piece, from several threads.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not spec.random_weights:
        writer = _Writer(spec, tensors, _naming(spec, extra_config or {}), on_written)
        ranks = [(stage, tp_rank) for stage in range(spec.sharding.pp) for tp_rank in range(spec.sharding.tp)]
        partial = [folder / f"{layout.rank_file(spec, *rank)}.partial" for rank in ranks]
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            list(pool.map(writer.write_rank, partial, ranks))
        for path in partial:
            path.replace(path.with_suffix(""))
    write_stack_spec(folder, spec, extra_config)


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """As they are, one at a time."""
    with path.open("wb") as file:
        for name in _write_index(file, {name: (each.shape, each.dtype) for name, each in tensors.items()}):
            file.write(_bytes_of(tensors[name].read().to(tensors[name].dtype).contiguous()))


def stack_bytes(spec: StackSpec) -> int:
    """The size of the tensors in all rank files together."""
    infos = stack_tensors(spec)
    return spec.sharding.tp * sum(
        math.prod(layout.stored_shape(spec, parts, infos)) * int(getattr(torch, infos[parts[0]].dtype).itemsize)
        for stage in range(spec.sharding.pp)
        for parts in _naming(spec, {})(spec, stage).values()
    )


def _naming(spec: StackSpec, config: Config) -> layout.Naming:
    """Rank files have TensorRT-LLM's names wherever its config lies beside them."""
    if not exportable(spec):
        return layout.own_names
    return lambda spec, stage: stage_tensors(spec, stage, bool(config.get("use_implicit_relative_attention")))


class _Writer:
    def __init__(
        self,
        spec: StackSpec,
        tensors: Mapping[str, LazyTensor],
        naming: layout.Naming,
        on_written: Callable[[int], None],
    ) -> None:
        self._spec, self._tensors, self._naming, self._on_written = spec, tensors, naming, on_written
        self._infos = stack_tensors(spec)
        for name, info in self._infos.items():
            if tensors[name].shape != info.shape:
                raise ValueError(f"{name} has the shape {tensors[name].shape}, not {info.shape}")

    def write_rank(self, path: Path, rank: tuple[int, int]) -> None:
        stage, tp_rank = rank
        stored = self._naming(self._spec, stage)
        kinds = {
            name: (layout.stored_shape(self._spec, parts, self._infos), self._dtype(parts[0]))
            for name, parts in stored.items()
        }
        with path.open("wb") as file:
            # Rows of padding are never written: they stay zero.
            for name, position in _write_index(file, kinds).items():
                self._write_stored(file, position, stored[name], tp_rank)

    def _dtype(self, name: str) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self._infos[name].dtype)
        return dtype

    def _write_stored(self, file: BinaryIO, position: int, parts: list[str], tp_rank: int) -> None:
        if layout.is_scale(parts[0]):
            first, *others = (self._tensors[name].read() for name in parts)
            if not all(torch.equal(first, other) for other in others):
                raise ValueError(f"{', '.join(parts)} are stored once, so they must be equal")
            parts = parts[:1]
        shape, itemsize = layout.stored_shape(self._spec, parts, self._infos), self._dtype(parts[0]).itemsize
        for name in parts:
            axis, start, length = layout.rank_slice(self._infos[name], self._spec.sharding.tp, tp_rank)
            tensor, cut = self._tensors[name], (*[slice(None)] * axis, slice(start, start + length))
            by_expert = axis and (len(parts) > 1 or tensor.ndim > 2)
            blocks = (one[cut[1:]] for one in tensor.slices()) if by_expert else [tensor.read()[cut]]
            # Joined experts alternate: each one's rows of the first part, then its rows of the second.
            for expert, block in enumerate(blocks):
                if axis == tensor.ndim - 1 > 0 and block.shape[-1] < length:
                    # Padding within a row has to be written.
                    block = torch.cat([block, block.new_zeros(*block.shape[:-1], length - block.shape[-1])], -1)
                file.seek(position + expert * math.prod(shape[1:]) * itemsize)
                self._write_values(file, name, block)
            position += length * math.prod(shape[axis + 1 :]) * itemsize

    def _write_values(self, file: BinaryIO, name: str, values: torch.Tensor) -> None:
        for chunk in _chunks(values):
            cast = chunk.to(self._dtype(name)).contiguous()
            if cast.dtype == torch.float16 != chunk.dtype:
                _check_range(name, chunk, cast)
            self._on_written(file.write(_bytes_of(cast)))


def _write_index(file: BinaryIO, kinds: Mapping[str, tuple[Sequence[int], torch.dtype]]) -> dict[str, int]:
    """Begin a safetensors file that is full of zeros. Gives each tensor's position, in the file's order."""
    index, size = {}, 0
    starts: dict[str, int] = {}
    # Wide types go first, which keeps every tensor aligned.
    for name, (shape, dtype) in sorted(kinds.items(), key=lambda item: -item[1][1].itemsize):
        starts[name], size = size, size + math.prod(shape) * dtype.itemsize
        index[name] = {"dtype": _DTYPE_CODES[dtype], "shape": shape, "data_offsets": [starts[name], size]}
    header = json.dumps(index, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 64 + 56)
    file.write(len(header).to_bytes(8, "little") + header)
    file.truncate(8 + len(header) + size)
    return {name: 8 + len(header) + start for name, start in starts.items()}


def _bytes_of(values: torch.Tensor) -> memoryview:
    return values.reshape(-1).view(torch.uint8).numpy().data


def _chunks(values: torch.Tensor) -> Iterator[torch.Tensor]:
    if values.ndim > 2:
        for matrix in values:
            yield from _chunks(matrix)
    elif values.numel():
        yield from values.split(max(1, _CHUNK_ELEMENTS // values[0].numel()))


def _check_range(name: str, source: torch.Tensor, cast: torch.Tensor) -> None:
    if any(bound.isinf() for bound in torch.aminmax(cast)):
        raise InvalidArgument(
            "FLOAT16_OVERFLOW",
            f"{name} holds the magnitude {source.abs().max().item():.6g}, and float16 ends at 65504. "
            'Build with dtype="bfloat16".',
        )
