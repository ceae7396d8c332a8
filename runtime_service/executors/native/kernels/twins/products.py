"""Matrix products."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from runtime_service.executors.native.kernels.weight import FP8, Weight, to_fp8


def prepare(weight: Weight) -> Weight:
    if weight.scale is None:
        return weight
    # FP8 products stay in float32, whose range holds the two scales multiplied together.
    dtype = weight.dtype if weight.input_scale is None else torch.float32
    return replace(weight, values=weight.dequantize().to(dtype).contiguous(), scale=None, offset=None)


def project(x: Tensor, weight: Weight) -> Tensor:
    weight = prepare(weight)
    return _linear(_operand(x, weight), weight.values, weight.bias).to(weight.dtype)


def project_experts(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    weight = prepare(weight)
    x = _operand(x, weight)
    chosen = experts.flatten()
    out = x.new_empty(len(chosen), weight.rows)
    for expert in chosen.unique().tolist():
        pairs = (chosen == expert).nonzero()[:, 0]
        bias = None if weight.bias is None else weight.bias[expert]
        out[pairs] = _linear(x[pairs // experts.shape[1]], weight.values[expert], bias)
    return out.to(weight.dtype)


def _operand(x: Tensor, weight: Weight) -> Tensor:
    if weight.input_scale is None:
        return x
    return (x if x.dtype == FP8 else to_fp8(x, weight.input_scale)).float()


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, matrix, None if bias is None else bias.to(x.dtype))
