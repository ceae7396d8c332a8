"""Inputs rounded to FP8 or int8 with their own scales, for each token or for each group of its columns.

The scales lie behind the codes in the same allocation. So the norm or the activation before a product can do the
rounding, and still hand on one tensor.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.inputs import LARGEST, Inputs, for_rows
from model_executors.native.kernels.triton.launch import await_inputs, narrow_to, overlap, warps_for
from model_executors.native.kernels.weight import FP8, Weight

# cuBLAS takes block scales only for a multiple of 4 rows, so both codes and scales have room for that many.
_ROW_MULTIPLE = 4
_ROWS = tl.constexpr(_ROW_MULTIPLE)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_GROUPS_AT_ONCE = 16


def round_inputs(x: Tensor, weight: Weight, experts: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The codes of `x` and their scales, if the weight's `Inputs` ask for rounding. `x` may be those codes already."""
    inputs = weight.inputs
    if inputs is None or inputs.rounding is None:
        return x, None
    if x.element_size() == 1:
        return x, scales_behind(x, inputs)
    rows, columns = x.shape
    codes = new_codes(x, columns, inputs)
    block = _GROUPS_AT_ONCE * inputs.group if inputs.group else triton.next_power_of_2(columns)
    arguments = rounding_arguments(codes, inputs, block)
    _round_inputs[(rows, triton.cdiv(columns, block))](
        x, None if inputs.scale is None else for_rows(inputs.scale, experts), codes,
        COLUMNS=columns, BLOCK=block, STATIC_STRIDE=int(inputs.scale is not None and inputs.scale.ndim > 1),
        num_warps=warps_for(block), **arguments, **overlap(x.device),
    )  # fmt: skip
    return codes, arguments["scales_ptr"]


def new_codes(like: Tensor, columns: int, inputs: Inputs) -> Tensor:
    """[rows of `like`, columns], with room for `scales_behind`."""
    _, end = _scale_bytes(len(like), columns, inputs)
    memory = like.new_empty(end, dtype=FP8 if inputs.rounding == "fp8" else torch.int8)
    return memory.as_strided((len(like), columns), (columns, 1))


def scales_behind(codes: Tensor, inputs: Inputs) -> Tensor:
    """Float32 [groups, padded rows]. A copy of the codes has none behind it, and makes this raise."""
    rows, columns = codes.shape
    start, end = _scale_bytes(rows, columns, inputs)
    return codes.as_strided((end - start,), (1,), start).view(torch.float32).view(_groups(columns, inputs), -1)


def with_padding(codes: Tensor) -> Tensor:
    """As many rows as `scales_behind` has. The added ones hold anything."""
    return codes.as_strided((_padded(len(codes)), codes.shape[1]), codes.stride())


def rounding_arguments(out: Tensor, inputs: Inputs | None, block: int) -> dict[str, Any]:
    """What a kernel passes on to `to_codes`, if each of its programs takes `block` columns of a row."""
    if inputs is None or inputs.rounding is None:
        return {"scales_ptr": None, "GROUP": None, "LARGEST": None}
    scales = scales_behind(out, inputs)
    return {"scales_ptr": scales, "GROUP": inputs.group or block, "LARGEST": LARGEST[inputs.rounding]}


def _scale_bytes(rows: int, columns: int, inputs: Inputs) -> tuple[int, int]:
    start = -(-_padded(rows) * columns // 16) * 16
    return start, start + 4 * _groups(columns, inputs) * _padded(rows)


def _groups(columns: int, inputs: Inputs) -> int:
    return -(-columns // (inputs.group or columns))


def _padded(rows: int) -> int:
    return rows + -rows % _ROW_MULTIPLE


@triton.jit
def padded_rows(rows):
    return (rows + _ROWS - 1) // _ROWS * _ROWS


@triton.jit
def to_codes(
    x, static, codes_ptr, scales_ptr, row, rows, first,
    COLUMNS: tl.constexpr, GROUP: tl.constexpr, LARGEST: tl.constexpr,
):  # fmt: skip
    """Returns the codes and stores the scales. `x` is a row's columns from `first` on, and zeros past its end."""
    GROUPS: tl.constexpr = x.shape[0] // GROUP
    x = x.to(tl.float32).reshape(GROUPS, GROUP)
    scales = tl.max(tl.abs(x), 1) / LARGEST if static is None else static + tl.zeros([GROUPS], tl.float32)
    groups = first // GROUP + tl.arange(0, GROUPS)
    tl.store(scales_ptr + groups * padded_rows(rows) + row, scales, groups * GROUP < COLUMNS)
    x = (x / tl.maximum(scales, _TINY)[:, None]).reshape(GROUPS * GROUP)
    if codes_ptr.dtype.element_ty == tl.int8:
        # Added into a float's low bits, a number is rounded to the nearest whole one.
        codes = (tl.clamp(x, -128.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        codes = narrow_to(x, codes_ptr.dtype.element_ty, 1.0)
    return codes


@triton.jit
def _round_inputs(
    x_ptr, static_ptr, codes_ptr, scales_ptr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr, STATIC_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, LARGEST: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0), tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    at = row.to(tl.int64) * COLUMNS + columns
    await_inputs(OVERLAP)
    x = tl.load(x_ptr + at, columns < COLUMNS, 0.0)
    static = None if static_ptr is None else tl.load(static_ptr + row * STATIC_STRIDE)
    codes = to_codes(x, static, codes_ptr, scales_ptr, row, tl.num_programs(0), first, COLUMNS, GROUP, LARGEST)
    tl.store(codes_ptr + at, codes, columns < COLUMNS)
