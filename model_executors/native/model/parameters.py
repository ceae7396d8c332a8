"""Brings a stack's tensors to the device, and joins and packs them for the kernels."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from model_executors.native.kernels.protocol import Kernels, Norm
from model_executors.native.kernels.weight import (
    FP8,
    GROUP,
    GROUP_WORDS,
    Weight,
    dense_weight,
    fp8_weight,
    int4_weight,
    int8_weight,
    to_fp8,
)
from model_executors.native.model.random_weights import RandomWeights
from model_executors.native.model.shard import Shard
from model_formats.checkpoint.reader import open_stack
from model_formats.spec.tensors import stack_tensors

_PACKERS = {None: dense_weight, "int8": int8_weight, "int4": int4_weight}


class Parameters:
    """Names are those of `model_formats.spec.tensors`. `spec` and all tensors are of one rank's shard."""

    def __init__(self, folder: Path, shard: Shard, device: torch.device, kernels: Kernels) -> None:
        self.shard, self.spec, self.device, self._kernels = shard, shard.spec, device, kernels
        self._names = stack_tensors(shard.whole).keys()
        self._read_whole: Callable[[str], Tensor]
        if self.spec.random_weights:
            self._read_whole = RandomWeights(shard.whole, device)
        else:
            tensors = open_stack(folder)
            self._read_whole = lambda name: tensors[name].read()

    def tensor(self, name: str) -> Tensor:
        # Always a copy: a mapped file may be deleted or paged out while the model runs.
        return self._read(name).to(self.device, memory_format=torch.contiguous_format, copy=True)

    def optional(self, name: str) -> Tensor | None:
        return self.tensor(name) if name in self._names else None

    def scale(self, name: str) -> float:
        return float(self._read(name)) if name in self._names else 1.0

    def norm(self, name: str) -> Norm:
        bias = self.optional(f"{name}.bias")
        return Norm(self.tensor(f"{name}.weight"), bias, self.spec.norm_epsilon, centered=bias is not None)

    def optional_norm(self, name: str) -> Norm | None:
        return self.norm(name) if f"{name}.weight" in self._names else None

    def weight(self, *maps: str) -> Weight:
        """Linear maps that read the same input, as one."""
        bias, inputs = None, self.shard.inputs(maps[0])
        # Where the ranks' outputs are summed, only one may add the bias.
        if f"{maps[0]}.bias" in self._names and (inputs is None or self.shard.group.leads):
            bias = torch.cat([self.tensor(f"{name}.bias") for name in maps], -1)
        kind = self.spec.quantization.weights
        if kind == "fp8":
            weight = self._fp8(maps, bias)
        elif kind and inputs:
            # Scales come from whole rows, so that the values are the same for any number of ranks.
            whole = _PACKERS[kind](self._join([self._read_whole(f"{name}.weight") for name in maps]), bias)
            weight = _columns(whole, inputs.start - self.margin(maps[0]), inputs.start + inputs.length)
        else:
            weight = _PACKERS[kind](self._join([self._read(f"{name}.weight") for name in maps]), bias)
        return self._kernels.prepare(weight)

    def margin(self, linear: str) -> int:
        """How far before this rank's inputs the map's `weight` begins."""
        inputs = self.shard.inputs(linear)
        return inputs.start % GROUP if inputs and self.spec.quantization.weights == "int4" else 0

    def _read(self, name: str) -> Tensor:
        return self.shard.cut(name, self._read_whole(name))

    def _fp8(self, maps: tuple[str, ...], bias: Tensor | None) -> Weight:
        """One product takes one scale, so maps with a smaller one are rounded again, as TensorRT-LLM does."""
        scales = [self.tensor(f"{name}.weight_scale") for name in maps]
        common = torch.stack(scales).amax(0)
        parts = [self._read(f"{name}.weight") for name in maps]
        for index, scale in enumerate(scales):
            if not torch.equal(scale, common):
                parts[index] = to_fp8(parts[index].to(self.device).float() * (scale / common)[..., None], 1.0)
        values = self._join([part.view(torch.uint8) for part in parts]).view(FP8)
        input_scale = max(self.scale(f"{name}.input_scale") for name in maps)
        return fp8_weight(values, common, input_scale, getattr(torch, self.spec.dtype), bias)

    def _join(self, parts: list[Tensor]) -> Tensor:
        rows = [part.shape[-2] for part in parts]
        *experts, _, columns = parts[0].shape
        joined = torch.empty(*experts, sum(rows), columns, dtype=parts[0].dtype, device=self.device)
        for target, part in zip(joined.split(rows, -2), parts, strict=True):
            target.copy_(part)
        return joined


def _columns(weight: Weight, start: int, end: int) -> Weight:
    """Some columns of an int8 weight; or of an int4 one, where `start` begins a group."""
    values, scale = weight.values[..., start:end], weight.scale
    if values.dtype == torch.int32 and scale is not None:
        first, last = start // GROUP, -(-end // GROUP)
        values = weight.values[..., first * GROUP_WORDS : last * GROUP_WORDS]
        scale = _compact(scale[..., first:last, :])
    return replace(weight, values=_compact(values), scale=scale, columns=end - start)


def _compact(part: Tensor) -> Tensor:
    return part.clone(memory_format=torch.contiguous_format)
