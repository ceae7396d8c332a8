"""One token times a matrix. The time is that of reading the weights, so it needs no tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.triton.int4 import GROUP, GROUP_WORDS, step_and_offset
from model_executors.native.kernels.triton.launch import await_inputs, overlap
from model_executors.native.kernels.weight import Weight


class Tuning(NamedTuple):
    rows: int
    warps: int


def tuning(weight: Weight) -> Tuning:
    if weight.values.dtype == torch.int32:
        return Tuning(8, 4)
    row_bytes = weight.columns * weight.values.element_size()
    most_warps = 4 if weight.values.dtype == torch.int8 else 8
    return Tuning(4, min(triton.next_power_of_2(triton.cdiv(row_bytes, 512)), most_warps))


def matvec(x: Tensor, weight: Weight, experts: Tensor | None = None) -> Tensor:
    """`x` is one row; or, with `experts`, a few, each of which reads its experts by itself."""
    products = 1 if experts is None else experts.numel()
    out = x.new_empty(products, weight.rows, dtype=weight.dtype)
    tuned = tuning(weight)
    lane_items = 16 // weight.values.element_size()
    _matvec[(triton.cdiv(weight.rows, tuned.rows), products)](
        x, weight.values, weight.scale, weight.bias, experts, out,
        HEIGHT=weight.rows, COLUMNS=weight.columns, ITEMS=weight.values.shape[-1], CHOICES=products // len(x),
        ROWS=tuned.rows, LANES=32 * tuned.warps, LANE_ITEMS=lane_items,
        num_warps=tuned.warps, **overlap(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _matvec(
    x_ptr, w_ptr, scale_ptr, bias_ptr, experts_ptr, out_ptr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, ITEMS: tl.constexpr, CHOICES: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, LANE_ITEMS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each thread is a lane that takes 16 bytes of every row at a time, and lanes meet only at the end."""
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(outputs, HEIGHT - 1).to(tl.int64)
    lanes = tl.arange(0, LANES)[:, None, None] * LANE_ITEMS
    stripe = lanes + tl.arange(0, LANE_ITEMS)[None, None, :]
    await_inputs(OVERLAP)
    if experts_ptr is not None:
        rows += tl.load(experts_ptr + tl.program_id(1)) * HEIGHT
        x_ptr += tl.program_id(1) // CHOICES * COLUMNS

    row = rows[None, :, None]
    sums = tl.zeros([LANES, ROWS, 1], tl.float32)
    for start in range(0, ITEMS, LANES * LANE_ITEMS):
        first, items = start + lanes, start + stripe
        w = tl.load(w_ptr + row * ITEMS + items, items < ITEMS, 0.0, eviction_policy="evict_first")
        if w_ptr.dtype.element_ty == tl.int32:
            step, offset = step_and_offset(scale_ptr, row, first // GROUP_WORDS, ITEMS)
            products, x_sum = _nibble_products(w, x_ptr, items, COLUMNS)
            sums += products * step + x_sum * offset
        else:
            x = tl.load(x_ptr + items, items < ITEMS, 0.0).to(tl.float32)
            sums += tl.sum(_widen(w) * x, 2, keep_dims=True)

    result = tl.reshape(tl.sum(sums, 0), [ROWS])
    if scale_ptr is not None and w_ptr.dtype.element_ty != tl.int32:
        result *= tl.load(scale_ptr + rows)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + rows).to(tl.float32)
    tl.store(out_ptr + tl.program_id(1) * HEIGHT + outputs, result, outputs < HEIGHT)


@triton.jit
def _widen(w):
    if w.dtype == tl.int8:
        # The conversion unit is too slow for this rate; adding into a float's low bits is not.
        wide = (w.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        wide = w.to(tl.float32)
    return wide


@triton.jit
def _nibble_products(words, x_ptr, items, COLUMNS: tl.constexpr):
    """Each lane's sum of nibbles times x, and of x alone.

    A word with all but one nibble masked off, read as a float, is that nibble times 2 ** (shift - 149), so
    a weight costs one AND and one multiply-add. The power of two is moved onto x and the sum.
    """
    columns = items // GROUP_WORDS * GROUP + items % GROUP_WORDS
    products = tl.zeros(words.shape, tl.float32)
    x_sum = tl.zeros(items.shape, tl.float32)
    for nibble in tl.static_range(8):
        at = columns + nibble * GROUP_WORDS
        x = tl.load(x_ptr + at, at < COLUMNS, 0.0).to(tl.float32)
        x_sum += x
        bits = (words if nibble < 4 else words.to(tl.uint32) >> 16) & (15 << nibble % 4 * 4)
        products += bits.to(tl.float32, bitcast=True) * (x * 2.0 ** (80 - nibble % 4 * 4))
    return tl.sum(products, 2, keep_dims=True) * 2.0**69, tl.sum(x_sum, 2, keep_dims=True)
