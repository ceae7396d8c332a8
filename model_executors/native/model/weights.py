"""Turns stored matrices of each `WeightFormat` into the `Weight` that the kernels read."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from model_executors.native.kernels.four_bit import BLOCK
from model_executors.native.kernels.transfer import copy_weights
from model_executors.native.kernels.weight import (
    FP8,
    Weight,
    dense_weight,
    fp8_weight,
    int4_weight,
    int8_weight,
    mxfp4_weight,
    to_fp8,
)
from model_executors.native.model.packed_weights import load_packed, sharing_inputs
from model_executors.native.model.shard import ShardReader
from model_formats.spec.weight_formats import Float, Fp8, Int4, Int8, Mxfp4, Packed, WeightFormat


def joinable(reader: ShardReader, format: WeightFormat, matrices: Sequence[str]) -> list[list[str]]:
    """Neighbours of one format, in the runs that can each be one weight."""
    return list(sharing_inputs(reader, format, matrices)) if isinstance(format, Packed) else [list(matrices)]


def load_weight(reader: ShardReader, format: WeightFormat, matrices: Sequence[str], bias: Tensor | None) -> Weight:
    """This rank's part of some matrices of one format, joined by rows."""
    if isinstance(format, Packed):
        return load_packed(reader, format, matrices, bias)
    return _LOADERS[type(format)](reader, matrices, bias)


def margin(reader: ShardReader, format: WeightFormat, matrix: str) -> int:
    """How far before this rank's inputs the weight begins."""
    if (inputs := reader.shard.inputs(matrix)) is None or not isinstance(format, Int4 | Mxfp4):
        return 0
    return (inputs.start if isinstance(format, Int4) else _mxfp4_inputs(reader, matrix)[0]) % BLOCK


def _float(reader: ShardReader, matrices: Sequence[str], bias: Tensor | None) -> Weight:
    return dense_weight(_join([reader.read(f"{name}.weight") for name in matrices], reader.device), bias)


def _rounded(
    pack: Callable[[Tensor, Tensor | None], Weight], reader: ShardReader, matrices: Sequence[str], bias: Tensor | None
) -> Weight:
    if (inputs := reader.shard.inputs(matrices[0])) is None:
        return pack(_float(reader, matrices, None).values, bias)
    # Scales come from whole rows, so that the values are the same for any number of ranks.
    whole = pack(_join([reader.read_whole(f"{name}.weight") for name in matrices], reader.device), bias)
    return whole.narrowed(inputs.start, inputs.start + inputs.length)


def _fp8(reader: ShardReader, matrices: Sequence[str], bias: Tensor | None) -> Weight:
    """One product takes one scale, so matrices with a smaller one are rounded again, as TensorRT-LLM does."""
    scales = [reader.tensor(f"{name}.weight_scale") for name in matrices]
    common = torch.stack(scales).amax(0)
    parts = [reader.read(f"{name}.weight") for name in matrices]
    for index, scale in enumerate(scales):
        if not torch.equal(scale, common):
            parts[index] = to_fp8(parts[index].to(reader.device).float() * (scale / common)[..., None], 1.0)
    values = _join([part.view(torch.uint8) for part in parts], reader.device).view(FP8)
    input_scale = max(reader.scale(f"{name}.input_scale") for name in matrices)
    return fp8_weight(values, common, input_scale, reader.dtype, bias)


def _mxfp4(reader: ShardReader, matrices: Sequence[str], bias: Tensor | None) -> Weight:
    cut = reader.shard.inputs(matrices[0]) is not None
    read = reader.read_whole if cut else reader.read
    pairs, exponents = (
        _join([read(f"{name}.{suffix}") for name in matrices], reader.device)
        for suffix in ("weight", "weight_exponents")
    )
    weight = mxfp4_weight(torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2), exponents, reader.dtype, bias)
    return weight.narrowed(*_mxfp4_inputs(reader, matrices[0])) if cut else weight


def _mxfp4_inputs(reader: ShardReader, matrix: str) -> tuple[int, int]:
    """Where this rank's inputs start and end. The stored columns are pairs."""
    group = reader.shard.group
    length = 2 * reader.shard.infos[f"{matrix}.weight"].shape[-1] // group.size
    return group.rank * length, (group.rank + 1) * length


_LOADERS: dict[type, Callable[[ShardReader, Sequence[str], Tensor | None], Weight]] = {
    Float: _float,
    Int8: partial(_rounded, int8_weight),
    Int4: partial(_rounded, int4_weight),
    Fp8: _fp8,
    Mxfp4: _mxfp4,
}


def _join(parts: list[Tensor], device: torch.device) -> Tensor:
    rows = [part.shape[-2] for part in parts]
    *experts, _, columns = parts[0].shape
    joined = torch.empty(*experts, sum(rows), columns, dtype=parts[0].dtype, device=device)
    for target, part in zip(joined.split(rows, -2), parts, strict=True):
        copy_weights(target, part)
    return joined
