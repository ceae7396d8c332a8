"""Matrix products."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from runtime_service.executors.native.kernels.weight import FP8, Weight, to_fp8

# The batch size for which oneDNN lays a matrix out; the layout serves every other size too.
_USUAL_TOKENS = 16
_SMALLEST_PACKED = 2**16


def prepare(weight: Weight) -> Weight:
    weight = _expanded(weight)
    if not _suits_onednn(weight.values):
        return weight
    return replace(weight, values=torch.ops.mkldnn._reorder_linear_weight(weight.values, _USUAL_TOKENS))


def project(x: Tensor, weight: Weight) -> Tensor:
    weight = _expanded(weight)
    return _linear(_operand(x, weight), weight.values, weight.bias).to(weight.dtype)


def project_experts(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    weight = _expanded(weight)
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
    bias = None if bias is None else bias.to(x.dtype)
    if matrix.is_mkldnn:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
        return product
    return functional.linear(x, matrix, bias)


def _expanded(weight: Weight) -> Weight:
    if weight.scale is None:
        return weight
    # FP8 products stay in float32, whose range holds the two scales multiplied together.
    dtype = weight.dtype if weight.input_scale is None else torch.float32
    return replace(weight, values=weight.dequantize().to(dtype).contiguous(), scale=None)


def _suits_onednn(matrix: Tensor) -> bool:
    """BLAS repacks a matrix on every call, which for a few tokens costs more than the product."""
    if not (matrix.is_cpu and matrix.ndim == 2 and matrix.numel() >= _SMALLEST_PACKED):
        return False
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    if matrix.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return matrix.dtype == torch.float32
