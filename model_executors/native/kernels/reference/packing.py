"""Matrices laid out once for the CPU. BLAS does that on every call, which for a few tokens costs more than the sums."""

from dataclasses import replace

import torch
from torch import Tensor

from model_executors.native.kernels.weight import Weight

# The batch size for which oneDNN lays a matrix out; the layout serves every other size too.
_USUAL_TOKENS = 16
_SMALLEST_PACKED = 2**16
# A row is scaled to just under 2**15, which leaves float16 the most room for its small values.
_TOP_EXPONENT = 15
_CHECKED_ROWS = 256


def for_onednn(weight: Weight) -> Weight:
    matrix = weight.values
    if not (_worth_packing(matrix) and torch.backends.mkldnn.is_available()):
        return weight
    if matrix.dtype != torch.float32 and not has_own_arithmetic(matrix.dtype):
        return weight
    return replace(weight, values=torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_TOKENS))


def as_halves(weight: Weight) -> Weight | None:
    """The matrix in float16 for FBGEMM, which sums in float32, or None if that would change any value.

    It holds int8, FP8 and whatever was trained in 16 bits, and a product then reads half of float32's bytes.
    """
    values, scale = weight.values, weight.scale
    if not (_worth_packing(values) and _has_fbgemm()) or weight.four_bit:
        return None
    if weight.input_scale is None and has_own_arithmetic(weight.dtype):
        return None
    matrix = torch.empty(values.shape, dtype=torch.float32).copy_(values)
    if scale is None:
        largest = torch.maximum(matrix.amax(1), -matrix.amin(1))
        scale = torch.exp2(largest.frexp().exponent.float() - _TOP_EXPONENT)
        matrix /= scale[:, None]
    if not all(torch.equal(rows.half().float(), rows) for rows in matrix.split(_CHECKED_ROWS)):
        return None
    halves = torch.ops.quantized.linear_prepack_fp16(matrix, None)
    return replace(weight, values=values.to("meta"), scale=scale, halves=halves)


def _worth_packing(matrix: Tensor) -> bool:
    is_large = matrix.is_cpu and matrix.ndim == 2 and matrix.numel() >= _SMALLEST_PACKED
    return is_large and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def has_own_arithmetic(dtype: torch.dtype) -> bool:
    if dtype != torch.bfloat16 or not torch.backends.mkldnn.is_available():
        return False
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(torch.ops.quantized, "linear_prepack_fp16")
