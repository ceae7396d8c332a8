"""Loads matrices of the format `Packed`: this rank's part, with the columns of each group side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from model_executors.native.kernels.four_bit import GROUPS
from model_executors.native.kernels.inputs import Inputs
from model_executors.native.kernels.weight import Groups, Weight
from model_executors.native.model.shard import ShardReader
from model_formats.spec.weight_formats import NVFP4_GROUP, Packed


class _Source(NamedTuple):
    """What decides a matrix's input, for this rank's columns. Matrices that agree in it run as one product."""

    group_index: Tensor | None
    smoothing: Tensor | None
    scale: Tensor | None

    def equals(self, other: "_Source") -> bool:
        return all(ours is None or torch.equal(ours, theirs) for ours, theirs in zip(self, other, strict=True))  # type: ignore[arg-type]


def sharing_inputs(reader: ShardReader, format: Packed, matrices: Sequence[str]) -> Iterator[list[str]]:
    """Runs of neighbours that can be joined."""
    run = [matrices[0]]
    for name in matrices[1:]:
        if not _source(reader, format, name).equals(_source(reader, format, run[0])):
            yield run
            run = []
        run.append(name)
    yield run


def load_packed(reader: ShardReader, format: Packed, matrices: Sequence[str], bias: Tensor | None) -> Weight:
    """For one run of `sharing_inputs`."""
    read = reader.read_whole if reader.shard.inputs(matrices[0]) else reader.read

    def joined(suffix: str) -> Tensor:
        parts = [read(f"{name}.{suffix}").to(reader.device) for name in matrices]
        return torch.cat([part.view(torch.uint8) if suffix == "weight" else part.float() for part in parts], -2)

    values, scales = joined("weight"), joined("weight_scales")
    if format.bits == 4:
        values = torch.stack([values & 15, values >> 4], -1).flatten(-2)
    values = values[..., _columns(reader, format, matrices[0])]
    zeros = None
    if format.codes == "nvfp4":
        scales *= joined("weight_global_scales")
    elif format.codes != "fp8":
        middle = 1 << format.bits - 1
        values = (values - middle).view(torch.int8)
        zeros = (joined("weight_zeros") - middle).to(torch.int8) if format.zero_points else None
    group_index, smoothing, scale = (
        None if tensor is None else tensor.to(reader.device, copy=True)
        for tensor in _source(reader, format, matrices[0])
    )
    groups, order = Groups(format.codes, None, scales, zeros), None
    if group_index is not None:
        values, groups, order = _in_runs(values, groups, group_index)
    rounding = None if format.inputs is None or format.codes == "int4" else format.codes
    by_group = format.inputs == "group" or rounding == "nvfp4"
    inputs = Inputs(smoothing, order, rounding, scale, groups.size if by_group else None)
    plain = smoothing is None and order is None and rounding is None
    return Weight(
        values.contiguous(), reader.dtype, values.shape[-1], bias, groups=groups, inputs=None if plain else inputs
    )


def _columns(reader: ShardReader, format: Packed, matrix: str) -> slice:
    group, whole = reader.shard.group, reader.shard.infos[f"{matrix}.weight"].shape[-1] * 8 // format.bits
    if reader.shard.inputs(matrix) is None:
        return slice(0, whole)
    return slice(whole // group.size * group.rank, whole // group.size * (group.rank + 1))


def _source(reader: ShardReader, format: Packed, matrix: str) -> _Source:
    columns = _columns(reader, format, matrix)

    def stored(suffix: str, part: slice) -> Tensor | None:
        if (name := f"{matrix}.{suffix}") not in reader.shard.infos:
            return None
        tensor = reader.read_whole(name)[..., part]
        return tensor[0] if tensor.ndim > 1 and bool((tensor == tensor[0]).all()) else tensor

    group_index = stored("group_index", columns)
    if group_index is None and format.group:
        group_index = torch.arange(columns.start, columns.stop) // format.group
    return _Source(group_index, stored("smoothing_scale", columns), stored("input_scale", slice(None)))


def _in_runs(values: Tensor, groups: Groups, group_index: Tensor) -> tuple[Tensor, Groups, Tensor | None]:
    """Kernels take one scale for each run of columns. Where a cut or GPTQ's order breaks the runs, columns move."""
    sizes = (NVFP4_GROUP,) if groups.codes == "nvfp4" else GROUPS
    group_index, order, padding = group_index.long(), None, None
    if not _runs_of(group_index, sizes[0]):
        order, padding = _sorted_and_padded(group_index, sizes[0])
        group_index = group_index.gather(-1, order)
    size = max(size for size in sizes if _runs_of(group_index, size))

    def picked(tensor: Tensor, index: Tensor) -> Tensor:
        return tensor.gather(-1, index[..., None, :].expand(*tensor.shape[:-1], -1))

    scales = picked(groups.scales, group_index[..., ::size])
    zeros = None if groups.zeros is None else picked(groups.zeros, group_index[..., ::size])
    if order is not None and padding is not None:
        nothing = values.new_zeros(()) if groups.zeros is None else picked(groups.zeros, group_index)
        values = torch.where(padding[..., None, :], nothing, picked(values, order))
    return values, replace(groups, size=size, scales=scales, zeros=zeros), order


def _runs_of(group_index: Tensor, size: int) -> bool:
    firsts = torch.arange(group_index.shape[-1], device=group_index.device) // size * size
    return torch.equal(group_index, group_index[..., firsts])


def _sorted_and_padded(group_index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The columns by group, and which of them only fill their group up to a multiple of `size`, with a weight of 0."""
    lists = group_index.reshape(-1, group_index.shape[-1])
    counts = lists.new_zeros(len(lists), int(lists.max()) + 1).scatter_add_(1, lists, torch.ones_like(lists))
    room = counts + -counts % size
    ends, length = room.cumsum(1), int(room.sum(1).max())
    # An expert that needs fewer columns than the others fills up its last group.
    places = torch.minimum(torch.arange(length, device=lists.device), ends[:, -1:])
    group = torch.searchsorted(ends, torch.minimum(places, ends[:, -1:] - 1), right=True)
    within = places - (ends - room).gather(1, group)
    padding = within >= counts.gather(1, group)
    # Padding repeats a column of its own group, and so leaves the group's largest input as it is.
    order = lists.argsort(dim=1, stable=True).gather(
        1, (counts.cumsum(1) - counts).gather(1, group) + within * ~padding
    )
    return order.view(*group_index.shape[:-1], -1), padding.view(*group_index.shape[:-1], -1)
