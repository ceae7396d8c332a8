"""Brings a stack's tensors to the device, and joins and packs them for the kernels."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from runtime_service.executors.native.kernels.protocol import Kernels, Norm
from runtime_service.executors.native.kernels.weight import (
    FP8,
    Weight,
    dense_weight,
    fp8_weight,
    int4_weight,
    int8_weight,
    to_fp8,
)
from runtime_service.executors.native.model.random_weights import RandomWeights
from service_core.checkpoint.reader import open_stack
from service_core.checkpoint.spec import StackSpec
from service_core.checkpoint.tensors import stack_tensors

_PACKERS = {None: dense_weight, "int8": int8_weight, "int4": int4_weight}


class Parameters:
    """Names are those of `service_core.checkpoint.tensors`."""

    def __init__(self, folder: Path, spec: StackSpec, device: torch.device, kernels: Kernels) -> None:
        self.spec, self.device, self._kernels = spec, device, kernels
        self._names = stack_tensors(spec).keys()
        self._read: Callable[[str], Tensor]
        if spec.random_weights:
            self._read = RandomWeights(spec, device)
        else:
            tensors = open_stack(folder)
            self._read = lambda name: tensors[name].read()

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
        bias = None
        if f"{maps[0]}.bias" in self._names:
            bias = torch.cat([self.tensor(f"{name}.bias") for name in maps], -1)
        kind = self.spec.quantization.weights
        if kind == "fp8":
            return self._kernels.prepare(self._fp8(maps, bias))
        matrix = self._join([self._read(f"{name}.weight") for name in maps])
        return self._kernels.prepare(_PACKERS[kind](matrix, bias))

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
