"""Norms and activations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.inputs import Cast, static_scale
from model_executors.native.kernels.protocol import Norm
from model_executors.native.kernels.weight import to_fp8
from model_formats.spec.feed_forward import Activation

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "squared_relu": lambda x: functional.relu(x).square_(),
}


def maybe_fp8(x: Tensor, fp8_scale: float | None) -> Tensor:
    return x if fp8_scale is None else to_fp8(x, fp8_scale)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.centered:
        return torch.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)
    normed = torch.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)
    return normed if norm.bias is None else normed.add_(norm.bias)


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, cast: Cast = None) -> tuple[Tensor, Tensor]:
    total = x if residual is None else residual.add_(x)
    return maybe_fp8(normalize(total, norm), static_scale(cast)), total


def activate(x: Tensor, activation: Activation, gated: bool, cast: Cast = None) -> Tensor:
    if not gated:
        return maybe_fp8(_ACTIVATIONS[activation](x), static_scale(cast))
    gate, up = x.chunk(2, dim=1)
    return maybe_fp8(_ACTIVATIONS[activation](gate).mul_(up), static_scale(cast))
