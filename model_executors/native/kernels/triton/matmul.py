"""The matrix products that cuBLAS lacks: int8 and int4 weights, and all experts in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.triton.int4 import GROUP, GROUP_WORDS, nibbles, step_and_offset
from model_executors.native.kernels.triton.launch import await_inputs, overlap
from model_executors.native.kernels.weight import Weight

_EXPAND_ROWS = 32
_SUM_BLOCK = 512
_LEAST_SPLIT_COLUMNS = 512


class Tuning(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    programs: int = 1  # columns are split until there are about this many


def tuning(tokens: int, weight: Weight) -> Tuning:
    if weight.dtype == torch.float32:
        return Tuning(16, 32, 32, 4, 2)
    if tokens <= 16:
        return Tuning(16, 64, 128, 4, 4, 512)
    return Tuning(64, 64, 128, 4, 3, 256) if tokens <= 128 else Tuning(128, 128, 64, 8, 3)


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
    blocks = triton.cdiv(weight.rows, tuned.rows)
    splits = max(min(tuned.programs // (tiles * blocks), weight.columns // _LEAST_SPLIT_COLUMNS), 1)
    parts = x.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else out
    _matmul[(tiles, blocks, splits)](
        x, weight.values, weight.scale, weight.bias, order, bounds, parts, products,
        HEIGHT=weight.rows, COLUMNS=weight.columns, ITEMS=weight.values.shape[-1], CHOICES=products // len(x),
        EXPERTS=count, EXPERT_BLOCK=triton.next_power_of_2(count),
        TOKENS=tuned.tokens, ROWS=tuned.rows, DEPTH=tuned.depth,
        num_warps=tuned.warps, num_stages=tuned.stages, **overlap(x.device),
    )  # fmt: skip
    if splits > 1:
        grid = (triton.cdiv(out.numel(), _SUM_BLOCK),)
        _sum_parts[grid](parts, out, out.numel(), splits, BLOCK=_SUM_BLOCK, **overlap(x.device))
    return out


def expand(weight: Weight) -> Tensor:
    """An int8 or int4 matrix in its float type, for batches so large that cuBLAS repays the extra pass."""
    out = weight.values.new_empty(weight.rows, weight.columns, dtype=weight.dtype)
    _expand[(triton.cdiv(weight.columns, GROUP.value), triton.cdiv(weight.rows, _EXPAND_ROWS))](
        weight.values, weight.scale, out,
        HEIGHT=weight.rows, COLUMNS=weight.columns, ITEMS=weight.values.shape[-1], ROWS=_EXPAND_ROWS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["products"])
def _matmul(
    x_ptr, w_ptr, scale_ptr, bias_ptr, order_ptr, bounds_ptr, out_ptr, products,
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
    if w_ptr.dtype.element_ty == tl.int32:
        words = tl.arange(0, GROUP_WORDS)
        for group in range(_split_start(0, ITEMS // GROUP_WORDS), _split_start(1, ITEMS // GROUP_WORDS)):
            packed = tl.load(w_ptr + group * GROUP_WORDS + words[None, :])
            step, offset = step_and_offset(scale_ptr, rows, group, ITEMS)
            for nibble in tl.static_range(8):
                columns = group * GROUP + nibble * GROUP_WORDS + words[:, None]
                x = tl.load(x_ptr + columns, real & (columns < COLUMNS), 0.0)
                w = nibbles(packed, 4 * nibble) * step + offset
                acc = tl.dot(w.to(x.dtype), x, acc, input_precision="ieee")
    else:
        STEPS: tl.constexpr = (COLUMNS + DEPTH - 1) // DEPTH
        for index in range(_split_start(0, STEPS), _split_start(1, STEPS)):
            columns = index * DEPTH + tl.arange(0, DEPTH)
            w = tl.load(w_ptr + columns[None, :], columns[None, :] < COLUMNS, 0.0)
            x = tl.load(x_ptr + columns[:, None], real & (columns[:, None] < COLUMNS), 0.0)
            acc = tl.dot(w.to(x.dtype), x, acc, input_precision="ieee")
        if scale_ptr is not None:
            acc *= tl.load(scale_ptr + rows)
    if bias_ptr is not None:
        acc += tl.where(tl.program_id(2) == 0, tl.load(bias_ptr + rows).to(tl.float32), 0.0)
    tl.store(out_ptr + (tl.program_id(2) * products + targets) * HEIGHT + outputs, acc, real & (outputs < HEIGHT))


@triton.jit
def _split_start(ahead, steps):
    return (tl.program_id(2) + ahead) * steps // tl.num_programs(2)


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


@triton.jit(do_not_specialize=["splits"])
def _sum_parts(parts_ptr, out_ptr, size, splits, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    await_inputs(OVERLAP)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts_ptr + split * size + at, at < size, 0.0)
    tl.store(out_ptr + at, total, at < size)


@triton.jit
def _expand(
    w_ptr, scale_ptr, out_ptr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr, ITEMS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0)
    rows = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], HEIGHT - 1).to(tl.int64)
    within = tl.arange(0, GROUP)[None, :]
    columns = group * GROUP + within
    if w_ptr.dtype.element_ty == tl.int32:
        packed = tl.load(w_ptr + rows * ITEMS + group * GROUP_WORDS + within % GROUP_WORDS)
        step, offset = step_and_offset(scale_ptr, rows, group, ITEMS)
        w = nibbles(packed, within // GROUP_WORDS * 4) * step + offset
    else:
        w = tl.load(w_ptr + rows * ITEMS + columns, columns < COLUMNS).to(tl.float32) * tl.load(scale_ptr + rows)
    tl.store(out_ptr + rows * COLUMNS + columns, w, columns < COLUMNS)
