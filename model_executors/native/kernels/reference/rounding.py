"""Inputs rounded as a packed matrix asks, and held as floats again."""

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.inputs import LARGEST, Inputs, for_rows
from model_executors.native.kernels.weight import FP8, to_fp8

_TINY = torch.finfo(torch.float32).tiny


def rounded(x: Tensor, inputs: Inputs, experts: Tensor | None = None) -> Tensor:
    if inputs.rounding is None:
        return x
    size = inputs.group or x.shape[1]
    groups: Tensor = functional.pad(x.float(), (0, -x.shape[1] % size)).unflatten(1, (-1, size))
    scale = groups.abs().amax(2, keepdim=True) / LARGEST[inputs.rounding]
    if inputs.scale is not None:
        static = for_rows(inputs.scale, experts)[..., None]
        scale = to_fp8(scale / static, 1.0).float() * static if inputs.rounding == "nvfp4" else static
    codes: Tensor = _ROUND[inputs.rounding](groups / scale.clamp(min=_TINY))
    return (codes * scale).flatten(1)[:, : x.shape[1]].to(x.dtype)


def _to_e2m1(x: Tensor) -> Tensor:
    x = x.clamp(-6, 6)
    spacing = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / spacing).round_() * spacing


_ROUND = {
    "fp8": lambda x: x.clamp(-LARGEST["fp8"], LARGEST["fp8"]).to(FP8).float(),
    "int8": lambda x: x.round().clamp_(-128, 127),
    "nvfp4": _to_e2m1,
}
