"""LoRA in two launches for each projection: `shrink` to the adapters' ranks, and `expand` into the output.

Sizes that vary with the batch are never specialised on, so nothing compiles while requests are served.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.lora import INDEX_FIELDS, TILE, LoraBank, Plan
from model_executors.native.kernels.triton.launch import await_inputs, overlap

RANK_BLOCK = 16
SHRINK_BLOCK = 256
EXPAND_BLOCK = 256
SHRINK_WARPS = 2
EXPAND_WARPS = 4
SHRINK_STAGES = 3
# A small batch splits the inputs among programs, to have about this many. `expand` adds the partial sums in a
# fixed order, so results are reproducible, as they would not be with atomics.
MAX_SPLITS = 8
WANTED_PROGRAMS = 1536
# A plan has room for the worst case, in which all slots are in use. Where few of its tiles are, each splits its inputs
# up to this many times further, among the programs of the idle ones.
MAX_SPREAD = 8
# A program of `expand` waits for three loads in turn before it can read a weight. From this many tiles on there are
# programs to spare, so each takes several blocks.
STREAMING_TILES = 64
EXPAND_STEPS = 4
_SIZES = ["tiles", "row", "parts", "splits", "room"]


@triton.jit
def _program(EXPERTS: tl.constexpr):
    """Its share of a tile's work, and the tile. Pairs can fill more tiles than a grid's second axis holds."""
    return tl.program_id(0 if EXPERTS == 1 else 1), tl.program_id(1 if EXPERTS == 1 else 0)


@triton.jit
def _spread(slots, tiles, room, DOUBLINGS: tl.constexpr):
    """The largest power of two, up to `room`, for which that many times the tiles in use fit into the plan."""
    spread = 1
    for power in tl.static_range(1, DOUBLINGS + 1):
        spread = tl.where(tl.load(slots + (tiles >> power), room >= 1 << power, 0) < 0, 1 << power, spread)
    return spread


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["plan"])
def shrink(
    x, partial, values, index, plan, x_stride, values_stride, index_stride, inputs, tiles, row, parts, splits, room,
    TILE: tl.constexpr, FIELDS: tl.constexpr, ALIGN: tl.constexpr, RANKS: tl.constexpr, EXPERTS: tl.constexpr,
    RANK_BLOCK: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, DOUBLINGS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    job, tile = _program(EXPERTS)
    spread = _spread(plan + tiles * TILE, tiles, room, DOUBLINGS)
    part, split = job % parts, job // parts * spread + tile % spread
    tile, splits = tile // spread, splits * spread
    slot = tl.load(plan + tiles * TILE + tile).to(tl.int64)
    if slot < 0:
        return
    slot, expert = slot // EXPERTS, slot % EXPERTS
    lanes = tl.arange(0, TILE)
    tokens = tl.load(plan + tile * TILE + lanes).to(tl.int64)
    x += tokens[:, None] // TOP_K * x_stride
    entry = index + slot * index_stride + (row + part) * FIELDS
    rank = tl.load(entry)
    down = values + tl.multiple_of(slot * values_stride + tl.load(entry + 1), ALIGN) + expert * inputs
    stride = EXPERTS * inputs
    span = tl.cdiv(tl.cdiv(inputs, splits), BLOCK)
    out = partial + ((tile * parts + part) * splits + split).to(tl.int64) * TILE * RANKS
    for first_rank in range(0, rank, RANK_BLOCK):
        ranks = first_rank + tl.arange(0, RANK_BLOCK)
        total = tl.zeros((TILE, RANK_BLOCK), tl.float32)
        for step in range(span):
            columns = (split * span + step) * BLOCK + tl.arange(0, BLOCK)
            inside = columns[None, :] < inputs
            states = tl.load(x + columns[None, :], (tokens[:, None] >= 0) & inside, 0.0)
            weights = tl.load(down + ranks[:, None] * stride + columns[None, :], (ranks[:, None] < rank) & inside, 0.0)
            total = tl.dot(states, tl.trans(weights), total, input_precision="ieee")
        tl.store(out + lanes[:, None] * RANKS + ranks[None, :], total, tokens[:, None] >= 0)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["plan"])
def expand(
    y, bias, partial, values, index, plan, y_stride, values_stride, index_stride, first_width, later_width,
    tiles, row, parts, splits, room,
    TILE: tl.constexpr, FIELDS: tl.constexpr, ALIGN: tl.constexpr, RANKS: tl.constexpr, EXPERTS: tl.constexpr,
    RANK_BLOCK: tl.constexpr, BLOCK: tl.constexpr, MAX_SPLITS: tl.constexpr, DOUBLINGS: tl.constexpr,
    STEPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    block, tile = _program(EXPERTS)
    splits *= _spread(plan + tiles * TILE, tiles, room, DOUBLINGS)
    slot = tl.load(plan + tiles * TILE + tile).to(tl.int64)
    if slot < 0:
        return
    slot, expert = slot // EXPERTS, slot % EXPERTS
    SPAN: tl.constexpr = STEPS * BLOCK
    part, width, start = 0, first_width, 0
    if block >= tl.cdiv(first_width, SPAN):
        block -= tl.cdiv(first_width, SPAN)
        part = 1 + block // tl.cdiv(later_width, SPAN)
        block %= tl.cdiv(later_width, SPAN)
        width, start = later_width, first_width + (part - 1) * later_width
    entry = index + slot * index_stride + (row + part) * FIELDS
    rank, gain = tl.load(entry), tl.load(entry + 3)
    up = values + tl.multiple_of(slot * values_stride + tl.load(entry + 2), ALIGN) + expert * width
    stride = EXPERTS * width
    lanes = tl.arange(0, TILE)
    tokens = tl.load(plan + tile * TILE + lanes).to(tl.int64)
    if rank == 0:
        return
    y += tokens[:, None] * y_stride + start
    sums = partial + (tile * parts + part).to(tl.int64) * splits * TILE * RANKS + lanes[:, None] * RANKS
    if STEPS > 1:  # noqa: SIM102
        if (rank <= RANK_BLOCK) & (gain < 0):
            # The usual adapter: its ranks are summed once, and its weights stream in ahead of their use.
            own = tl.arange(0, RANK_BLOCK)
            shrunk = _summed(sums, own, tokens, splits, TILE * RANKS, MAX_SPLITS).to(values.dtype.element_ty)
            for step in tl.range(STEPS, num_stages=3):
                at = ((block * STEPS + step) * BLOCK + tl.arange(0, BLOCK))[None, :]
                changed = (tokens[:, None] >= 0) & (at < width)
                ups = tl.load(up + own[:, None] * stride + at, (own[:, None] < rank) & (at < width), 0.0)
                before = tl.load(y + at, changed, 0.0)
                after = tl.dot(shrunk, ups, input_precision="ieee") + before.to(tl.float32)
                tl.store(y + at, after.to(before.dtype), changed)
            return
    for step in tl.range(STEPS, num_stages=1):
        columns = (block * STEPS + step) * BLOCK + tl.arange(0, BLOCK)
        inside, present = columns[None, :] < width, tokens[:, None] >= 0
        base = tl.load(y + columns[None, :], present & inside, 0.0)
        total = tl.zeros((TILE, BLOCK), tl.float32)
        for first_rank in tl.range(0, rank, RANK_BLOCK, num_stages=1):
            ranks = first_rank + tl.arange(0, RANK_BLOCK)
            weights = tl.load(up + ranks[:, None] * stride + columns[None, :], (ranks[:, None] < rank) & inside, 0.0)
            hidden = _summed(sums, ranks, tokens, splits, TILE * RANKS, MAX_SPLITS)
            total = tl.dot(hidden.to(weights.dtype), weights, total, input_precision="ieee")
        total += base.to(tl.float32)
        if gain >= 0:
            # DoRA rescales the product, but not the bias.
            gains = tl.load(values + slot * values_stride + gain + columns[None, :], inside, 0.0).to(tl.float32)
            total *= gains
            if bias is not None:
                total += (1 - gains) * tl.load(bias + start + columns[None, :], inside, 0.0).to(tl.float32)
        tl.store(y + columns[None, :], total.to(base.dtype), present & inside)


@triton.jit
def _summed(sums, ranks, tokens, splits, STRIDE: tl.constexpr, MAX_SPLITS: tl.constexpr):
    hidden = tl.zeros((tokens.shape[0], ranks.shape[0]), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        written = tl.where(split < splits, tokens, -1)[:, None] >= 0
        hidden += tl.load(sums + split * STRIDE + ranks[None, :], written, 0.0)
    return hidden


def add_lora(
    x: Tensor, y: Tensor, bias: Tensor | None, bank: LoraBank, plan: Plan, row: int, widths: Sequence[int]
) -> None:
    """The modules after the first must be equally wide, as k and v are."""
    tiles, parts, inputs = plan.tiles, len(widths), x.shape[1]
    ranks = -(-bank.max_rank // RANK_BLOCK) * RANK_BLOCK
    shrink_block = SHRINK_BLOCK * 2 // x.element_size()
    most_splits = max(1, min(MAX_SPLITS, inputs // shrink_block))
    splits = max(1, min(most_splits, WANTED_PROGRAMS // (tiles * parts)))
    splits = 1 << splits.bit_length() - 1
    partial = torch.empty(tiles * parts * splits * TILE * ranks, dtype=torch.float32, device=x.device)
    tensors = partial, bank.values, bank.index, plan.words
    strides = bank.values.stride(0), bank.index.stride(0)
    sizes = tiles, row, parts, splits, most_splits // splits
    doublings = 0 if plan.regrouped else MAX_SPREAD.bit_length() - 1
    constants = TILE, INDEX_FIELDS, bank.alignment, ranks, plan.experts, RANK_BLOCK
    order = 1 if plan.experts == 1 else -1
    shrink[(parts * splits, tiles)[::order]](
        x, *tensors, x.stride(0), *strides, inputs, *sizes, *constants, shrink_block, len(y) // len(x), doublings,
        num_warps=SHRINK_WARPS, num_stages=SHRINK_STAGES, **overlap(x.device),
    )  # fmt: skip
    steps = EXPAND_STEPS if tiles >= STREAMING_TILES and not plan.regrouped else 1
    blocks = sum(-(-width // (steps * EXPAND_BLOCK)) for width in widths)
    expand[(blocks, tiles)[::order]](
        y, bias, *tensors, y.stride(0), *strides, widths[0], widths[-1], *sizes, *constants, EXPAND_BLOCK,
        MAX_SPLITS, doublings, steps, num_warps=EXPAND_WARPS, **overlap(x.device),
    )  # fmt: skip
