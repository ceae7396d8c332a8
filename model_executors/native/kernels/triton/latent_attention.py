"""MLA over the cached latents: all heads have the same key, and its start is the value, so one read serves them all."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import TILE_SIZE, Heads, Norm, Pages
from model_executors.native.kernels.triton.attention_scores import (
    NO_SCORE,
    block_keys,
    in_window,
    skipped_keys,
    softmax_step,
)
from model_executors.native.kernels.triton.flash_attention import widen
from model_executors.native.kernels.triton.launch import await_inputs, narrow, overlap
from model_executors.native.kernels.triton.split_kv import WHOLE, Split, SplitKv, combine, read_piece


class Tuning(NamedTuple):
    rows: int  # each is one head of one token
    keys: int
    warps: int
    stages: int


def tuning(tiles: bool, item_bytes: int) -> Tuning:
    """Latents of 512 + 64 channels fit 99 KB of shared memory."""
    if item_bytes == 4:
        return Tuning(16, 16, 4, 1)
    return Tuning(32, 32, 8, 2) if tiles else Tuning(16, 32, 4, 2)


def write_latents(q_rotary: Tensor, kv: Tensor, norm: Norm, batch: Batch, heads: Heads, pages: Pages) -> None:
    """Stores each token's key, and turns `q_rotary` in place."""
    assert heads.rotary
    rank, pairs = len(norm.weight), heads.rotary.table.shape[2]
    _write_latents[(len(kv),)](
        q_rotary, kv, pages.data, norm.weight, heads.rotary.table, batch.rows, batch.positions, pages.table,
        pages.table.stride(0), norm.epsilon, 1 / pages.scale,
        QUERIES=heads.queries, RANK=rank, PAIRS=pairs, INTERLEAVED=heads.rotary.interleaved,
        Q_STRIDE=q_rotary.stride(1), PAGE=pages.data.shape[2], PAGE_STRIDE=pages.page_stride,
        HEAD_BLOCK=_block(heads.queries), RANK_BLOCK=_block(rank), PAIR_BLOCK=_block(pairs), **overlap(kv.device),
    )  # fmt: skip


def attend_latents(
    q: Tensor, q_rotary: Tensor, out: Tensor, batch: Batch, splits: SplitKv, heads: Heads, pages: Pages
) -> None:
    rank, turned = q.shape[2], q_rotary.shape[2]
    for tiles, count in ((False, len(batch.decode_lens)), (True, len(batch.tiles))):
        if not count:
            continue
        tuned = tuning(tiles, q.element_size())
        abreast = triton.cdiv(heads.queries * (TILE_SIZE if tiles else 1), tuned.rows)
        split = Split(batch.tiles) if tiles else splits.split(heads, pages, False, tuned.keys, abreast, rank)
        _attend_latents[(len(split.pieces) * abreast,)](
            q, q_rotary, pages.data, out, split.parts, split.tops, split.pieces, batch.rows, batch.positions,
            pages.table, pages.table.stride(0), q.stride(0), q.stride(1), heads.scale * pages.scale, pages.scale,
            QUERIES=heads.queries, RANK=rank, TURNED=turned, RANK_BLOCK=_block(rank), TURNED_BLOCK=_block(turned),
            WINDOW=heads.window, SINKS=heads.sinks, ROTARY_STRIDE=q_rotary.stride(1),
            PAGE=pages.data.shape[2], PAGE_STRIDE=pages.page_stride, TILES=tiles, ABREAST=abreast, ROWS=tuned.rows,
            BLOCK=tuned.keys, num_warps=tuned.warps, num_stages=tuned.stages, **overlap(q.device),
        )  # fmt: skip
        combine(split, out)


def _block(size: int) -> int:
    return int(max(triton.next_power_of_2(size), 32))


@triton.jit(do_not_specialize=["rows_ptr", "positions_ptr", "table_ptr", "table_stride"])
def _write_latents(
    q_ptr, kv_ptr, cache_ptr, norm_ptr, rotary_ptr, rows_ptr, positions_ptr, table_ptr,
    table_stride, epsilon, inverse_scale,
    QUERIES: tl.constexpr, RANK: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    Q_STRIDE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, RANK_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns, pair, head = tl.arange(0, RANK_BLOCK), tl.arange(0, PAIR_BLOCK)[None, :], tl.arange(0, HEAD_BLOCK)[:, None]
    left = 2 * pair if INTERLEAVED else pair
    right = left + (1 if INTERLEAVED else PAIRS)
    await_inputs(OVERLAP)
    position = tl.load(positions_ptr + token)
    page = tl.load(table_ptr + tl.load(rows_ptr + token) * table_stride + position // PAGE)
    kv_ptr += token * (RANK + 2 * PAIRS)
    cache_ptr += (page.to(tl.int64) * PAGE_STRIDE + position % PAGE) * (RANK + 2 * PAIRS)

    latent = tl.load(kv_ptr + columns, columns < RANK, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + epsilon) * tl.load(norm_ptr + columns, columns < RANK, 0.0)
    tl.store(cache_ptr + columns, narrow(latent, cache_ptr, inverse_scale), columns < RANK)

    rotary_ptr += position.to(tl.int64) * (2 * PAIRS) + pair
    cos, sin = tl.load(rotary_ptr, pair < PAIRS, 0.0), tl.load(rotary_ptr + PAIRS, pair < PAIRS, 0.0)
    _turn(kv_ptr + RANK, cache_ptr + RANK, left, right, pair < PAIRS, cos, sin, inverse_scale)
    q_ptr += (token * QUERIES + head) * Q_STRIDE
    _turn(q_ptr, q_ptr, left, right, (head < QUERIES) & (pair < PAIRS), cos, sin, 1.0)


@triton.jit
def _turn(in_ptr, out_ptr, left, right, inside, cos, sin, inverse_scale):
    a, b = tl.load(in_ptr + left, inside, 0.0).to(tl.float32), tl.load(in_ptr + right, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + left, narrow(a * cos - b * sin, out_ptr, inverse_scale), inside)
    tl.store(out_ptr + right, narrow(b * cos + a * sin, out_ptr, inverse_scale), inside)


@triton.jit(do_not_specialize=["work_ptr", "rows_ptr", "positions_ptr", "table_ptr", "table_stride"])
def _attend_latents(
    q_ptr, q_rotary_ptr, cache_ptr, out_ptr, parts_ptr, tops_ptr, work_ptr, rows_ptr, positions_ptr,
    table_ptr, table_stride, token_stride, head_stride, scale, value_scale,
    QUERIES: tl.constexpr, RANK: tl.constexpr, TURNED: tl.constexpr, RANK_BLOCK: tl.constexpr,
    TURNED_BLOCK: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr, ROTARY_STRIDE: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TILES: tl.constexpr, ABREAST: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`work_ptr` is the batch's tiles, or else the pieces of its decoding tokens: such a token is a tile of one."""
    # Last tiles first: they have the most keys, and the short ones then fill the gaps.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if TILES else tl.program_id(0)
    work, first_row = program // ABREAST, program % ABREAST * ROWS
    await_inputs(OVERLAP)
    if TILES:
        first, tokens = tl.load(work_ptr + 2 * work), tl.load(work_ptr + 2 * work + 1)
        row, position, part = tl.load(rows_ptr + first), tl.load(positions_ptr + first), WHOLE
    else:
        first, row, length, start, stop, part = read_piece(work_ptr, work)
        position, tokens = length - 1, 1
    earliest = position + first_row // QUERIES
    end = position + tl.minimum((first_row + ROWS - 1) // QUERIES + 1, tokens)
    skipped = skipped_keys(earliest, WINDOW, SINKS, BLOCK)
    if TILES:
        start, stop = 0, tl.where(first_row < tokens * QUERIES, end - skipped, 0)
    if start >= stop:
        return

    own = first_row + tl.arange(0, ROWS)[:, None]
    real, queries, at = own < tokens * QUERIES, position + own // QUERIES, first.to(tl.int64) * QUERIES + own
    columns, turned = tl.arange(0, RANK_BLOCK)[None, :], tl.arange(0, TURNED_BLOCK)[None, :]
    inside = real & (columns < RANK)
    q = tl.load(q_ptr + at // QUERIES * token_stride + at % QUERIES * head_stride + columns, inside, 0.0)
    q_rotary = tl.load(q_rotary_ptr + at * ROTARY_STRIDE + turned, real & (turned < TURNED), 0.0)
    table_ptr += row * table_stride

    top = tl.full([ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, RANK_BLOCK], tl.float32)
    for block in range(start, stop, BLOCK):
        keys = block_keys(block, skipped, SINKS, BLOCK)
        live = in_window(keys < end, keys, earliest, WINDOW, SINKS)
        slots = tl.load(table_ptr + keys // PAGE, live, 0) * PAGE_STRIDE + keys % PAGE
        key_ptr = cache_ptr + slots.to(tl.int64)[:, None] * (RANK + TURNED)
        latent = widen(tl.load(key_ptr + columns, live[:, None] & (columns < RANK), 0.0), q.dtype)
        rotary = widen(tl.load(key_ptr + RANK + turned, live[:, None] & (turned < TURNED), 0.0), q.dtype)
        scores = tl.dot(q_rotary, tl.trans(rotary), input_precision="ieee")
        scores = tl.dot(q, tl.trans(latent), scores, input_precision="ieee")
        visible = in_window(keys[None, :] <= queries, keys[None, :], queries, WINDOW, SINKS)
        weights, factor, top, total = softmax_step(tl.where(visible, scores, -float("inf")), scale, top, total)
        acc = tl.dot(weights.to(q.dtype), latent, acc * factor, input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    result = acc * (value_scale / total)[:, None]
    if part == WHOLE:
        tl.store(out_ptr + at * RANK + columns, result.to(out_ptr.dtype.element_ty), inside)
    elif parts_ptr is not None:
        place = part * QUERIES + own
        tl.store(tops_ptr + place, (top + tl.log2(total))[:, None], real)
        tl.store(parts_ptr + place * RANK + columns, result, inside)
