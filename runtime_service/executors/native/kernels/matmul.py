"""The matrix products that cuBLAS lacks: int8 and int4 weights, and all experts in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime_service.executors.native.kernels.launch import await_inputs, overlap
from runtime_service.executors.native.kernels.weight import GROUP, GROUP_WORDS, Weight

_GROUP = tl.constexpr(GROUP)
_GROUP_WORDS = tl.constexpr(GROUP_WORDS)
_EXPAND_ROWS = 32


class Tuning(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


def tuning(tokens: int, weight: Weight) -> Tuning:
    if weight.dtype == torch.float32:
        return Tuning(16, 32, 32, 4, 2)
    if tokens <= 16:
        return Tuning(16, 32, 256, 2, 4)
    return Tuning(64, 64, 128, 4, 3) if tokens <= 128 else Tuning(128, 128, 64, 8, 3)


def matmul(x: Tensor, weight: Weight, experts: Tensor | None = None) -> Tensor:
    products, count = (len(x), 1) if experts is None else (experts.numel(), len(weight.values))
    tuned = tuning(triton.cdiv(products, count), weight)
    order = bounds = None
    if experts is not None:
        chosen, order = experts.flatten().sort()
        bounds = torch.searchsorted(chosen, torch.arange(count + 1, device=x.device), out_int32=True)
    # Each expert may end in a part-filled tile.
    tiles = min(triton.cdiv(products, tuned.tokens) + count - 1, products)
    out = x.new_empty(products, weight.rows, dtype=weight.dtype)
    _matmul[(tiles, triton.cdiv(weight.rows, tuned.rows))](
        x, weight.values, weight.scale, weight.offset, weight.bias, order, bounds, out, products,
        HEIGHT=weight.rows, COLUMNS=weight.columns, ITEMS=weight.values.shape[-1], CHOICES=products // len(x),
        EXPERTS=count, EXPERT_BLOCK=triton.next_power_of_2(count),
        TOKENS=tuned.tokens, ROWS=tuned.rows, DEPTH=tuned.depth,
        num_warps=tuned.warps, num_stages=tuned.stages, **overlap(x.device),
    )  # fmt: skip
    return out


def expand(weight: Weight) -> Tensor:
    """An int8 or int4 matrix in its float type, for batches so large that cuBLAS repays the extra pass."""
    out = weight.values.new_empty(weight.rows, weight.columns, dtype=weight.dtype)
    _expand[(triton.cdiv(weight.columns, GROUP), triton.cdiv(weight.rows, _EXPAND_ROWS))](
        weight.values, weight.scale, weight.offset, out,
        HEIGHT=weight.rows, COLUMNS=weight.columns, ITEMS=weight.values.shape[-1], ROWS=_EXPAND_ROWS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["products"])
def _matmul(
    x_ptr, w_ptr, scale_ptr, offset_ptr, bias_ptr, order_ptr, bounds_ptr, out_ptr, products,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, ITEMS: tl.constexpr, CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes the transpose, since only the left operand may be unpacked in registers."""
    outputs = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    rows = tl.minimum(outputs, HEIGHT - 1).to(tl.int64)
    await_inputs(OVERLAP)
    if order_ptr is None:
        targets = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
        real = targets < products
    else:
        expert, first, end = _find_tile(bounds_ptr, EXPERTS, EXPERT_BLOCK, TOKENS)
        if first >= end:
            return
        places = first + tl.arange(0, TOKENS)[None, :]
        real = places < end
        targets = tl.load(order_ptr + places, real, 0)
        rows += expert * HEIGHT
    x_ptr += targets // CHOICES * COLUMNS
    w_ptr += rows * ITEMS

    acc = tl.zeros([ROWS, TOKENS], tl.float32)
    if offset_ptr is not None:
        words = tl.arange(0, _GROUP_WORDS)
        for group in range(ITEMS // _GROUP_WORDS):
            packed = tl.load(w_ptr + group * _GROUP_WORDS + words[None, :])
            scale, offset = _group_range(scale_ptr, offset_ptr, rows, group, ITEMS)
            for nibble in tl.static_range(8):
                columns = group * _GROUP + nibble * _GROUP_WORDS + words[:, None]
                x = tl.load(x_ptr + columns, real & (columns < COLUMNS), 0.0)
                w = _nibbles(packed, 4 * nibble) * scale + offset
                acc = tl.dot(w.to(x.dtype), x, acc, input_precision="ieee")
    else:
        for start in range(0, COLUMNS, DEPTH):
            columns = start + tl.arange(0, DEPTH)
            w = tl.load(w_ptr + columns[None, :], columns[None, :] < COLUMNS, 0.0)
            x = tl.load(x_ptr + columns[:, None], real & (columns[:, None] < COLUMNS), 0.0)
            acc = tl.dot(w.to(x.dtype), x, acc, input_precision="ieee")
        if scale_ptr is not None:
            acc *= tl.load(scale_ptr + rows)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + rows).to(tl.float32)
    tl.store(out_ptr + targets * HEIGHT + outputs, acc, real & (outputs < HEIGHT))


@triton.jit
def _find_tile(bounds_ptr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, TOKENS: tl.constexpr):
    """This program's expert, and its range of the products sorted by expert; empty past the last tile."""
    experts = tl.arange(0, EXPERT_BLOCK)
    starts = tl.load(bounds_ptr + experts, experts < EXPERTS, 0)
    ends = tl.load(bounds_ptr + experts + 1, experts < EXPERTS, 0)
    tiles = tl.cdiv(ends - starts, TOKENS)
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)
    mine = (tile >= 0) & (tile < tiles)
    return tl.sum(experts * mine), tl.sum((starts + tile * TOKENS) * mine), tl.sum(ends * mine)


@triton.jit
def _group_range(scale_ptr, offset_ptr, rows, group, ITEMS: tl.constexpr):
    at = rows * (ITEMS // _GROUP_WORDS) + group
    return tl.load(scale_ptr + at).to(tl.float32), tl.load(offset_ptr + at).to(tl.float32)


@triton.jit
def _nibbles(packed, shift):
    # Placed in the low bits of 2 ** 23, which is faster than the conversion unit.
    return ((packed >> shift) & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _expand(
    w_ptr, scale_ptr, offset_ptr, out_ptr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, ITEMS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0)
    rows = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], HEIGHT - 1).to(tl.int64)
    within = tl.arange(0, _GROUP)[None, :]
    columns = group * _GROUP + within
    if offset_ptr is not None:
        packed = tl.load(w_ptr + rows * ITEMS + group * _GROUP_WORDS + within % _GROUP_WORDS)
        scale, offset = _group_range(scale_ptr, offset_ptr, rows, group, ITEMS)
        w = _nibbles(packed, within // _GROUP_WORDS * 4) * scale + offset
    else:
        w = tl.load(w_ptr + rows * ITEMS + columns, columns < COLUMNS).to(tl.float32) * tl.load(scale_ptr + rows)
    tl.store(out_ptr + rows * COLUMNS + columns, w, columns < COLUMNS)
