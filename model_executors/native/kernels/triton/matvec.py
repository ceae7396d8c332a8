"""One token times a matrix. The time is that of reading the weights, so it needs no tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.triton.launch import await_inputs, overlap
from model_executors.native.kernels.weight import Weight


class Tuning(NamedTuple):
    rows: int
    warps: int


def tuning(weight: Weight) -> Tuning:
    row_bytes = weight.columns * weight.values.element_size()
    most_warps = 4 if weight.values.dtype == torch.int8 else 8
    return Tuning(4, min(triton.next_power_of_2(triton.cdiv(row_bytes, 512)), most_warps))


def matvec(x: Tensor, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
    out = x.new_empty(1, weight.rows, dtype=dtype or weight.dtype)
    tuned = tuning(weight)
    lane_items = 16 // weight.values.element_size()
    _matvec[(triton.cdiv(weight.rows, tuned.rows),)](
        x, weight.values, weight.scale, weight.bias, out,
        HEIGHT=weight.rows, ITEMS=weight.columns, ROWS=tuned.rows, LANES=32 * tuned.warps, LANE_ITEMS=lane_items,
        num_warps=tuned.warps, **overlap(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _matvec(
    x_ptr, w_ptr, scale_ptr, bias_ptr, out_ptr, HEIGHT: tl.constexpr, ITEMS: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, LANE_ITEMS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each thread is a lane that takes 16 bytes of every row at a time, and lanes meet only at the end."""
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(outputs, HEIGHT - 1).to(tl.int64)
    lanes = tl.arange(0, LANES)[:, None, None] * LANE_ITEMS
    stripe = lanes + tl.arange(0, LANE_ITEMS)[None, None, :]
    await_inputs(OVERLAP)

    row = rows[None, :, None]
    sums = tl.zeros([LANES, ROWS, 1], tl.float32)
    for start in range(0, ITEMS, LANES * LANE_ITEMS):
        items = start + stripe
        w = tl.load(w_ptr + row * ITEMS + items, items < ITEMS, 0.0, eviction_policy="evict_first")
        x = tl.load(x_ptr + items, items < ITEMS, 0.0).to(tl.float32)
        sums += tl.sum(widen(w) * x, 2, keep_dims=True)

    result = tl.reshape(tl.sum(sums, 0), [ROWS])
    if scale_ptr is not None:
        result *= tl.load(scale_ptr + rows)
    if bias_ptr is not None:
        result += tl.load(bias_ptr + rows).to(tl.float32)
    tl.store(out_ptr + outputs, result, outputs < HEIGHT)


@triton.jit
def widen(w):
    if w.dtype == tl.int8:
        # The conversion unit is too slow for this rate; adding into a float's low bits is not.
        wide = (w.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        wide = w.to(tl.float32)
    return wide
