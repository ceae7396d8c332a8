"""Weights of one byte with scales by rows or by groups: how kernels expand them, and how their inputs are rounded."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.inputs import LARGEST, for_rows
from model_executors.native.kernels.triton.launch import await_inputs, narrow, overlap
from model_executors.native.kernels.triton.matvec import widen
from model_executors.native.kernels.weight import FP8, Weight

_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_GROUPS_AT_ONCE = 16


def round_inputs(x: Tensor, weight: Weight, experts: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The codes of `x` and their float32 scales [groups, rows], if the weight's `Inputs` ask for rounding."""
    inputs = weight.inputs
    if inputs is None or inputs.rounding is None:
        return x, None
    rows, columns = x.shape
    size = inputs.group or triton.next_power_of_2(columns)
    groups, at_once = triton.cdiv(columns, size), _GROUPS_AT_ONCE if inputs.group else 1
    codes = torch.empty_like(x, dtype=FP8 if inputs.rounding == "fp8" else torch.int8)
    scales = x.new_empty(groups, rows, dtype=torch.float32)
    static = None if inputs.scale is None else for_rows(inputs.scale, experts)
    _round_inputs[(rows, triton.cdiv(groups, at_once))](
        x, static, codes, scales,
        COLUMNS=columns, SIZE=size, AT_ONCE=at_once, LARGEST=LARGEST[inputs.rounding],
        STATIC_STRIDE=int(inputs.scale is not None and inputs.scale.ndim > 1),
        num_warps=min(max(size * at_once // 512, 1), 16), **overlap(x.device),
    )  # fmt: skip
    return codes, scales


@triton.jit
def _round_inputs(
    x_ptr, static_ptr, codes_ptr, scales_ptr,
    COLUMNS: tl.constexpr, SIZE: tl.constexpr, AT_ONCE: tl.constexpr, LARGEST: tl.constexpr,
    STATIC_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, groups = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    columns = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    at = row.to(tl.int64) * COLUMNS + columns
    await_inputs(OVERLAP)
    x = tl.load(x_ptr + at, columns < COLUMNS, 0.0).to(tl.float32)
    if static_ptr is None:
        scales = tl.max(tl.abs(x), 1) / LARGEST
    else:
        scales = tl.load(static_ptr + row * STATIC_STRIDE + tl.zeros([AT_ONCE], tl.int32))
    x /= tl.maximum(scales, _TINY)[:, None]
    if codes_ptr.dtype.element_ty == tl.int8:
        # Added into a float's low bits, a number is rounded to the nearest whole one.
        codes = (tl.clamp(x, -128.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        codes = narrow(x, codes_ptr, 1.0)
    tl.store(codes_ptr + at, codes, columns < COLUMNS)
    tl.store(scales_ptr + groups * tl.num_programs(0) + row, scales, groups * SIZE < COLUMNS)


@triton.jit
def expand_bytes(w, scales_ptr, zeros_ptr, groups):
    """In float32. Unsigned bytes are E4M3 numbers, taken apart by hand since Ampere has no such type."""
    if w.dtype == tl.uint8:
        bits = w.to(tl.uint16)
        numbers = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        numbers = widen(w)
    if zeros_ptr is not None:
        numbers -= tl.load(zeros_ptr + groups).to(tl.float32)
    return numbers * tl.load(scales_ptr + groups)
