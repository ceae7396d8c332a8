"""A source's quantized matrices, in the layout in which an artifact stores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from model_executors.native.kernels.four_bit import e2m1_numbers
from model_formats.spec.base import TensorInfo
from model_formats.spec.block import Block
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import stack_tensors
from model_formats.spec.weight_formats import MXFP4_GROUP, Mxfp4, Packed, WeightFormat
from model_formats.tensor_files import LazyTensor


@dataclass(frozen=True)
class QuantizedMatrix:
    format: Packed | Mxfp4
    shape: tuple[int, int]
    # By the suffixes that the format names.
    parts: Mapping[str, LazyTensor]
    # [1], if the whole matrix has one scale.
    tensor_scale: LazyTensor | None = None

    def expanded(self) -> LazyTensor:
        """In float32, with any smoothing of its input multiplied in."""
        return LazyTensor(self.shape, torch.float32, self._expand)

    def _expand(self) -> Tensor:
        format, parts = self.format, {suffix: part.read() for suffix, part in self.parts.items()}
        columns = torch.arange(self.shape[1])
        if isinstance(format, Mxfp4):
            exponents = parts["weight_exponents"].float()[:, columns // MXFP4_GROUP]
            return e2m1_numbers(nibbles(parts["weight"])) * torch.exp2(exponents - 127)
        groups = parts.get("group_index", columns // (format.group or len(columns)))
        codes = nibbles(parts["weight"]) if format.bits == 4 else parts["weight"]
        values = e2m1_numbers(codes) if format.codes == "nvfp4" else codes.float()
        if format.codes in ("int4", "int8"):
            values -= parts["weight_zeros"][:, groups] if format.zero_points else 1 << format.bits - 1
        scales = parts["weight_scales"].float() * parts.get("weight_global_scales", 1)
        return values.mul_(scales[:, groups]).mul_(parts.get("smoothing_scale", 1))


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """What a source offers beside its tensors, among which each of these modules has its `weight` in floats."""

    method: str
    # By module.
    matrices: Mapping[str, QuantizedMatrix] = field(default_factory=dict)
    # The scalars of an FP8 cache, by their names in the source.
    cache_scales: Mapping[str, LazyTensor] = field(default_factory=dict)
    # Whether its config or its tensors speak of a quantized cache, of any kind.
    has_cache: bool = False
    # The source's weights are [in, out] in floats, as in GPT-2.
    transposed: bool = False
    # Tensors that change nothing, and that the model need not have.
    spare: Sequence[str] = ()


def nibbles(pairs: Tensor) -> Tensor:
    """Each byte's low half, then its high half."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def paired(codes: Tensor) -> Tensor:
    """The inverse of `nibbles`."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def with_formats(spec: StackSpec, formats: Mapping[str, WeightFormat]) -> StackSpec:
    """By the names of matrices in the stack."""

    def change(index: int, block: Block) -> Block:
        for name in block.matrices:
            if format := formats.get(f"layers.{index}.{block.name}.{name}"):
                block = block.with_matrices(name, format=format)
        return block

    return replace(spec, layers=tuple(layer.map(Block, partial(change, i)) for i, layer in enumerate(spec.layers)))


def matrix_infos(spec: StackSpec) -> dict[str, TensorInfo]:
    """The `weight` of each matrix that can have a format, by the matrix's name in the stack."""
    infos = stack_tensors(spec)
    blocks = ((index, block) for index, layer in enumerate(spec.layers) for block in layer.blocks)
    names = (f"layers.{index}.{block.name}.{name}" for index, block in blocks for name in block.matrices)
    return {name: info for name in names if (info := infos.get(f"{name}.weight"))}
