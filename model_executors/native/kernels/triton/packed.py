"""Packed matrices on a GPU: the form that each takes at load, and the products of those that stay in `Groups`."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.four_bit import e2m1_numbers
from model_executors.native.kernels.triton.expand import expand
from model_executors.native.kernels.triton.launch import is_hopper
from model_executors.native.kernels.triton.matmul import matmul
from model_executors.native.kernels.triton.rounding import round_inputs, with_padding
from model_executors.native.kernels.triton.tiling import expands
from model_executors.native.kernels.weight import FP8, Groups, Weight, has_fp8, nvfp4_weight, zero_point_weight

# The side of a block that cuBLAS can scale. It wants a multiple of 4 of them along a row.
_BLOCK = 128
_ALIGNMENT = 4
# An earlier build of torch refuses such blocks.
_HAS_BLOCK_SCALES = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
# Up to this many tokens, the time is that of reading the weight, and split-K does that best.
_FEW_TOKENS = 16


def repack(weight: Weight) -> Weight:
    """Wherever a format has kernels of its own, the form that those read."""
    if not has_fp8(weight.values.device) and weight.input_scale is not None and weight.scale is not None:
        by_rows = Groups("fp8", None, (weight.scale / weight.input_scale)[..., None])
        return Weight(weight.values.view(torch.uint8), weight.dtype, weight.columns, weight.bias, groups=by_rows)
    if (groups := weight.groups) is None:
        return weight
    if groups.codes == "nvfp4" or (groups.codes == "fp8" and not has_fp8(weight.values.device)):
        weight = _weight_only(weight)
    if groups.codes in ("int4", "nvfp4"):
        return _four_bit(weight, groups)
    if groups.codes == "int8" and groups.size is None and groups.zeros is None and weight.inputs is None:
        return replace(weight, scale=groups.scales[..., 0].contiguous(), groups=None)
    return _with_static_fp8(weight, groups) or _with_blocks(weight, groups)


def project_groups(x: Tensor, weight: Weight) -> Tensor:
    """`x` is the weight's `operand`."""
    groups, tokens = weight.groups, len(x)
    assert groups is not None
    if not weight.rounds_inputs:
        return functional.linear(x, expand(weight), weight.bias) if expands(tokens, weight) else matmul(x, weight)
    if tokens <= _FEW_TOKENS or not _suits_cublas(weight, groups):
        return matmul(x, weight)
    x, scales = round_inputs(x, weight)
    values = weight.values.view(FP8).T
    if groups.blocks is not None and scales is not None:
        product = torch._scaled_mm(with_padding(x), values, scales.T, groups.blocks.T, out_dtype=weight.dtype)[:tokens]
        return product if weight.bias is None else product.add_(weight.bias)
    by_token = x.new_ones(tokens, 1, dtype=torch.float32) if scales is None else scales.view(-1, 1)[:tokens]
    return torch._scaled_mm(
        x, values, by_token, groups.scales.view(1, -1), weight.bias, out_dtype=weight.dtype, use_fast_accum=True
    )


def _suits_cublas(weight: Weight, groups: Groups) -> bool:
    if groups.codes != "fp8" or weight.dtype != torch.bfloat16 or not is_hopper(weight.values.device):
        return False
    if groups.size is None:
        return weight.rows % 16 == weight.columns % 16 == 0
    return _HAS_BLOCK_SCALES and groups.blocks is not None


def _weight_only(weight: Weight) -> Weight:
    inputs = weight.inputs
    if inputs is None or (inputs.smoothing is None and inputs.order is None):
        return replace(weight, inputs=None)
    return replace(weight, inputs=replace(inputs, rounding=None, scale=None, group=None))


def _four_bit(weight: Weight, groups: Groups) -> Weight:
    """The 4-bit kernels hold scales in float16, which is as fine as a 16-bit product, but not as a float32 one."""
    values, scales = weight.values, groups.scales
    if weight.dtype == torch.float32:
        if groups.codes == "int4":
            return weight
        numbers = e2m1_numbers(values).to(FP8).view(torch.uint8)
        return replace(weight, values=numbers, groups=replace(groups, codes="fp8"))
    if groups.codes == "nvfp4":
        packed = nvfp4_weight(values, scales, weight.dtype, weight.bias)
    else:
        zeros = torch.full_like(scales, 8) if groups.zeros is None else groups.zeros + 8
        size = groups.size or weight.columns
        packed = zero_point_weight((values + 8).view(torch.uint8), scales, zeros, size, weight.dtype, weight.bias)
    return replace(packed, inputs=weight.inputs)


def _with_static_fp8(weight: Weight, groups: Groups) -> Weight | None:
    """With one static scale, the kernel before can cast the input."""
    inputs = weight.inputs
    if inputs is None or inputs.rounding != "fp8" or inputs.scale is None or inputs.by_expert:
        return None
    if inputs.smoothing is not None or inputs.order is not None:
        return None
    scales = groups.scales * inputs.scale
    static = replace(weight, input_scale=float(inputs.scale), inputs=None, groups=replace(groups, scales=scales))
    # The kernels for experts take a scale for each row, and cuBLAS is fastest with one for all.
    if groups.size is None and (scales.ndim > 2 or bool((scales == scales[0]).all())):
        return replace(static, values=weight.values.view(FP8), scale=scales[..., 0].contiguous(), groups=None)
    return static


def _with_blocks(weight: Weight, groups: Groups) -> Weight:
    if weight.inputs is None or weight.inputs.group != _BLOCK or groups.scales.ndim > 2:
        return weight
    if weight.rows % _BLOCK or weight.columns % (_ALIGNMENT * _BLOCK):
        return weight
    by_block = groups.scales.unflatten(0, (-1, _BLOCK))
    if not bool((by_block == by_block[:, :1]).all()):
        return weight
    return replace(weight, groups=replace(groups, blocks=by_block[:, 0].contiguous()))
