"""Weights for benchmarks, drawn on the device and scaled so that activations stay near 1, as trained ones do."""

import math
import zlib

import torch
from torch import Tensor

from model_executors.native.kernels.weight import FP8, to_fp8
from model_formats.spec.attention import AttentionBlock
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import split_layer, stack_tensors
from model_formats.spec.weight_formats import FP8_MAX
from model_formats.trtllm.tensor_names import with_matrix_names

# FP8 ranges, in standard deviations.
_WEIGHT_RANGE = 5.0
_ACTIVATION_RANGE = 24.0
_LOGIT_SPREAD = 2.0
# Of the numbers that a code can stand for.
_MXFP4_SPREAD = 2.93
_INT4_SPREAD = 4.64
_INT8_SPREAD = 73.9


class RandomWeights:
    def __init__(self, spec: StackSpec, device: torch.device) -> None:
        self._spec, self._device, self._infos = spec, device, stack_tensors(spec)

    def __call__(self, name: str) -> Tensor:
        shape, dtype = self._infos[name].shape, getattr(torch, self._infos[name].dtype)
        owner, kind = name.rsplit(".", 1)
        if kind == "weight_scale":
            return torch.full(shape, self._weight_scale(owner), dtype=dtype)
        if kind == "weight_scales":
            return torch.full(shape, self._packed_scale(owner), dtype=dtype)
        if kind == "weight_zeros":
            return torch.full(shape, 8, dtype=dtype)
        if kind.endswith("_scale"):
            return torch.full(shape, _ACTIVATION_RANGE / FP8_MAX, dtype=dtype)
        if kind == "weight_exponents":
            return torch.full(shape, 127 + round(math.log2(self._spread(owner) / 2**0.5 / _MXFP4_SPREAD)), dtype=dtype)
        generator = torch.Generator(self._device).manual_seed(self._seed(name))
        values = torch.empty(shape, dtype=torch.bfloat16 if dtype == FP8 else dtype, device=self._device)
        if dtype == torch.uint8:
            return values.random_(generator=generator)
        if len(shape) == 1 or kind == "bias":
            values.normal_(float(kind in ("weight", "gains")), 0.02, generator=generator)
            return values.bfloat16().float() if name.endswith(".router.bias") else values
        values.normal_(0, self._spread(owner), generator=generator)
        if owner.endswith(".router"):
            return values.bfloat16().float()  # stored in float32, but trained in 16 bits
        return to_fp8(values, self._weight_scale(owner)) if dtype == FP8 else values

    def _seed(self, name: str) -> int:
        """From the names that release 0.1 had, so that its artifacts keep their weights."""
        layer = split_layer(name)[0]
        name = name if layer is None else with_matrix_names(self._spec.layers[layer], name)
        return zlib.crc32(f"{self._spec.causal} {name}".encode())

    def _spread(self, owner: str) -> float:
        spread = 1 / math.sqrt(self._infos[f"{owner}.weight"].shape[-1])
        layer, rest = split_layer(owner)
        for block in () if layer is None else self._spec.layers[layer].blocks:
            if isinstance(block, AttentionBlock) and rest == f"{block.name}.q_proj":
                return spread / (block.scale * math.sqrt(block.head_size))
        return spread * _LOGIT_SPREAD if owner in ("head", "embedding") else spread

    def _packed_scale(self, owner: str) -> float:
        """Of FP8 numbers, of int8 codes, or of int4 codes, of which a byte holds two and which have zero points."""
        if self._infos[f"{owner}.weight"].dtype != "uint8":
            return self._weight_scale(owner)
        if f"{owner}.weight_zeros" not in self._infos:
            return self._spread(owner) / _INT8_SPREAD
        return self._spread(owner) / 2**0.5 / _INT4_SPREAD

    def _weight_scale(self, owner: str) -> float:
        return _WEIGHT_RANGE / math.sqrt(self._infos[f"{owner}.weight"].shape[-1]) / FP8_MAX
