"""Matrix products."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.inputs import Cast
from model_executors.native.kernels.reference.packing import as_halves, for_onednn
from model_executors.native.kernels.reference.pointwise import activate
from model_executors.native.kernels.reference.rounding import rounded
from model_executors.native.kernels.weight import FP8, Weight, to_fp8
from model_formats.spec.feed_forward import Activation


def prepare(weight: Weight) -> Weight:
    if weight.groups is not None:
        weight = _by_rows(weight)
    return as_halves(weight) or for_onednn(_expanded(weight))


def project(x: Tensor, weight: Weight) -> Tensor:
    if weight.halves is None:
        weight = _expanded(weight)
        return _as(weight.dtype, _linear(_operand(x, weight), weight.values, weight.bias))
    product = torch.ops.quantized.linear_dynamic_fp16(_as(torch.float32, _operand(x, weight)), weight.halves)
    product.mul_(weight.scale)
    return _as(weight.dtype, product if weight.bias is None else product.add_(weight.bias))


def project_activated(x: Tensor, weight: Weight, activation: Activation, gated: bool, cast: Cast = None) -> Tensor:
    return activate(project(x, weight), activation, gated, cast)


def project_experts(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    """Row `i` of `x` through each expert in `experts[i]`, as [rows * choices, out]."""
    weight = _expanded(weight)
    x = _operand(x, weight, experts)
    chosen = experts.flatten()
    choices = 1 if len(x) == len(chosen) else experts.shape[1]
    out = x.new_empty(len(chosen), weight.rows)
    for expert in chosen.unique().tolist():
        pairs = (chosen == expert).nonzero()[:, 0]
        bias = None if weight.bias is None else weight.bias[expert]
        out[pairs] = _linear(x[pairs // choices], weight.values[expert], bias)
    return out.to(weight.dtype)


def _as(dtype: torch.dtype, x: Tensor) -> Tensor:
    # A cast that changes nothing still costs as much as a small sum.
    return x if x.dtype == dtype else x.to(dtype)


def _by_rows(weight: Weight) -> Weight:
    """With one scale for each row, the codes themselves can be held in 16 bits."""
    groups = weight.groups
    if groups is None or groups.size or groups.zeros is not None:
        return _expanded(weight)
    values = weight.values.view(FP8) if groups.codes == "fp8" else weight.values
    return replace(weight, values=values, scale=groups.scales[..., 0], groups=None)


def _operand(x: Tensor, weight: Weight, experts: Tensor | None = None) -> Tensor:
    if weight.inputs is not None:
        return rounded(weight.inputs.arranged(x, experts), weight.inputs, experts)
    if weight.input_scale is None:
        return x
    return (x if x.dtype == FP8 else to_fp8(x, weight.input_scale)).float()


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else _as(x.dtype, bias)
    if matrix.is_mkldnn:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
        return product
    return functional.linear(x, matrix, bias)


def _expanded(weight: Weight) -> Weight:
    if weight.scale is None and weight.groups is None:
        return weight
    # FP8 products stay in float32, whose range holds the two scales multiplied together.
    dtype = weight.dtype if weight.input_scale is None else torch.float32
    return replace(weight, values=weight.dequantize().to(dtype).contiguous(), scale=None, four_bit=None, groups=None)
