"""FlashAttention for tiles of consecutive tokens.

Keys of earlier steps come from the cache. Keys of this step come straight from the projection's output, where
they are contiguous and already in the type that the tensor cores take.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model_executors.native.kernels.batch import AHEAD, OFFSET_COLUMNS, Batch
from model_executors.native.kernels.protocol import TILE_SIZE, Heads, Pages
from model_executors.native.kernels.triton.attention_scores import (
    NO_SCORE,
    block_keys,
    head_constants,
    in_window,
    null_key,
    position_bias,
    skipped_keys,
    softmax_step,
    to_scores,
)
from model_executors.native.kernels.triton.launch import await_inputs, inverse, is_hopper, narrow, overlap

_AHEAD, _OFFSET_COLUMNS = tl.constexpr(AHEAD), tl.constexpr(OFFSET_COLUMNS)


class Tuning(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Past(NamedTuple):
    """Attention to each token's first keys, where that has been computed elsewhere."""

    keys: Tensor  # [tokens]: how many, in whole blocks. Where it is 0, the other two are not read
    result: Tensor  # [tokens, heads, size] in float32
    log_sums: Tensor  # [tokens, heads]: the log-sum-exp of the scores


def tuning(size: int, item_bytes: int) -> Tuning:
    if size > 256:
        return Tuning(16, 16, 4, 1) if item_bytes == 4 else Tuning(32, 16, 4, 2)
    if item_bytes == 4:
        return Tuning(32, 32, 4, 1)
    return Tuning(64, 64, 4, 3) if size in (64, 128) else Tuning(64, 32, 4, 3 if size < 128 else 2)


def attend_tiles(
    x: Tensor,
    out: Tensor,
    batch: Batch,
    heads: Heads,
    pages: Pages | None,
    run_starts: Tensor | None,
    fp8_scale: float | None,
    past: Past | None = None,
) -> None:
    """Causal with `run_starts`; otherwise over the whole source, in `pages` or else in `x`.

    `run_starts` gives, for each token, the first token of the unbroken run of its sequence in `x`.
    """
    causal = run_starts is not None
    constants = head_constants(heads)
    tuned = tuning(constants["SIZE_BLOCK"], x.element_size())
    kv_scale = pages.scale if pages else 1.0
    blocks = None
    keys_in_x = (causal or pages is None) and not heads.shared_kv
    if is_hopper(x.device) and heads.size == 128 and heads.window is None and keys_in_x:
        blocks = TensorDescriptor.from_tensor(x, [tuned.keys, heads.size])
    _attend_tiles[(len(batch.tiles) * (TILE_SIZE // tuned.queries) * heads.queries,)](
        x, blocks, pages.data if pages else None, out, position_bias(heads), heads.null_logits,
        batch.tiles, batch.rows, batch.positions, pages.table if pages else None,
        run_starts if causal else batch.source_lens, batch.offsets if causal and heads.sees_ahead else None,
        pages.table.stride(0) if pages else 0, pages.data.shape[1] if pages else 0,
        heads.scale * kv_scale, kv_scale, inverse(fp8_scale),
        STRIDE=x.stride(0), PAGE=pages.data.shape[2] if pages else 1, PAGE_STRIDE=pages.page_stride if pages else 1,
        CAUSAL=causal, SHARED_KV=heads.shared_kv, PARTS=TILE_SIZE // tuned.queries, ROWS=tuned.queries,
        BLOCK=tuned.keys, num_warps=tuned.warps, num_stages=tuned.stages, **constants, **overlap(x.device),
        past_keys_ptr=past and past.keys, past_ptr=past and past.result, log_sums_ptr=past and past.log_sums,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=[
        "tiles_ptr",
        "rows_ptr",
        "positions_ptr",
        "table_ptr",
        "extent_ptr",
        "table_stride",
        "page_count",
    ]
)
def _attend_tiles(
    x_ptr, x_blocks, cache_ptr, out_ptr, bias_ptr, null_ptr, tiles_ptr, rows_ptr, positions_ptr, table_ptr, extent_ptr,
    offsets_ptr, table_stride, page_count, scale, value_scale, inverse_scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr, CHUNK: tl.constexpr, REACH: tl.constexpr,
    STRIDE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, CAUSAL: tl.constexpr,
    SHARED_KV: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
    past_keys_ptr, past_ptr, log_sums_ptr,
):  # fmt: skip
    # Last tiles first: they have the most keys, and the short ones then fill the gaps.
    part = (tl.num_programs(0) - 1 - tl.program_id(0)) // QUERIES
    head = tl.program_id(0) % QUERIES
    key_head = head // (QUERIES // KEYS)
    await_inputs(OVERLAP)
    first = tl.load(tiles_ptr + part // PARTS * 2) + part % PARTS * ROWS
    count = tl.minimum(tl.load(tiles_ptr + part // PARTS * 2 + 1) - part % PARTS * ROWS, ROWS)
    if count <= 0:
        return
    row = tl.load(rows_ptr + first)
    position = tl.load(positions_ptr + first)
    if SHARED_KV:
        cached, end = position + count, position + count
    elif CAUSAL:
        cached, end = position - (first - tl.load(extent_ptr + first)), position + count
    else:
        end = tl.load(extent_ptr + row)
        cached = 0 if cache_ptr is None else end

    steps = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, SIZE_BLOCK)[None, :]
    inside = (steps < count) & (columns < SIZE)
    queries = position + steps
    last_seen = queries
    if offsets_ptr is not None:
        last_seen += tl.load(offsets_ptr + (first + steps) * _OFFSET_COLUMNS + _AHEAD, steps < count, 0)
        end += tl.load(offsets_ptr + (first + count - 1) * _OFFSET_COLUMNS + _AHEAD)
        if SHARED_KV:
            cached = end
    q = tl.load(x_ptr + first.to(tl.int64) * STRIDE + head * SIZE + (steps * STRIDE + columns), inside, 0.0)
    top = tl.full([ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if null_ptr is not None:
        top, total = null_key(null_ptr, head, tl.arange(0, ROWS) < count, top, total)
    acc = tl.zeros([ROWS, SIZE_BLOCK], tl.float32)
    if past_ptr is not None:
        past_keys = tl.load(past_keys_ptr + first)
        places = (first + tl.arange(0, ROWS)).to(tl.int64) * QUERIES + head
        begun = tl.arange(0, ROWS) < tl.where(past_keys > 0, count, 0)
        log_sums = tl.load(log_sums_ptr + places, begun, -float("inf"))
        # The whole past counts as one key, with that score and its result as the value.
        weights, _, top, total = softmax_step(log_sums[:, None], 1.0, top, total)
        acc = weights * tl.load(past_ptr + places[:, None] * SIZE + columns, inside & begun[:, None], 0.0)

    # Each loop has a guard of its own: where a loop may run no times, the assembler serializes its products.
    if cache_ptr is not None:
        head_stride = page_count.to(tl.int64) * (PAGE_STRIDE * SIZE)
        skipped = skipped_keys(tl.minimum(position, cached), WINDOW, SINKS, BLOCK, CHUNK)
        if past_ptr is not None:
            skipped += past_keys
        if cached - skipped > 0:
            for block in range(0, cached - skipped, BLOCK):
                keys = block_keys(block, skipped, SINKS, BLOCK)
                live = in_window(keys < cached, keys, position, WINDOW, SINKS, CHUNK)
                slots = tl.load(table_ptr + row * table_stride + keys // PAGE, live, 0) * PAGE_STRIDE + keys % PAGE
                k_ptr = cache_ptr + key_head * head_stride + slots.to(tl.int64)[:, None] * SIZE + columns
                visible = keys[None, :] <= last_seen if SHARED_KV else keys[None, :] < cached
                visible = in_window(visible, keys[None, :], queries, WINDOW, SINKS, CHUNK)
                k, v = _load_pair(k_ptr, KEYS * head_stride, live[:, None] & (columns < SIZE))
                acc, top, total = _absorb(
                    acc, top, total, q, k, v, visible, scale, keys[None, :] - queries, head, bias_ptr, SOFT_CAP, REACH
                )

    if (CAUSAL and not SHARED_KV) or cache_ptr is None:
        start = cached
        if WINDOW is not None and SINKS == 0:
            start = tl.maximum(start, position + 1 - WINDOW)
        x_ptr += (first - position).to(tl.int64) * STRIDE + (QUERIES + key_head) * SIZE
        block_offsets = tl.arange(0, BLOCK)[:, None] * STRIDE + columns
        if WINDOW is None:
            # Blocks that every query sees whole need no mask, so Hopper's TMA can fetch them.
            whole = start + ((position if CAUSAL else end) - start) // BLOCK * BLOCK
            if start < whole:
                for block in range(start, whole, BLOCK):
                    if x_blocks is None:
                        k_ptr = x_ptr + tl.cast(block, tl.int64) * STRIDE + block_offsets
                        k, v = _load_pair(k_ptr, KEYS * SIZE, columns < SIZE)
                    else:
                        k = x_blocks.load([first - position + block, (QUERIES + key_head) * SIZE])
                        v = x_blocks.load([first - position + block, (QUERIES + KEYS + key_head) * SIZE])
                    acc, top, total = _absorb(
                        acc, top, total, q, k, v, None,
                        scale, block + tl.arange(0, BLOCK)[None, :] - queries, head, bias_ptr, SOFT_CAP, REACH,
                    )  # fmt: skip
            start = whole
        if start < end:
            for block in range(start, end, BLOCK):
                keys = block + tl.arange(0, BLOCK)
                k_ptr = x_ptr + tl.cast(block, tl.int64) * STRIDE + block_offsets
                visible = keys[None, :] <= last_seen if CAUSAL else keys[None, :] < end
                visible = in_window(visible, keys[None, :], queries, WINDOW, SINKS, CHUNK)
                k, v = _load_pair(k_ptr, KEYS * SIZE, (keys[:, None] < end) & (columns < SIZE))
                acc, top, total = _absorb(
                    acc, top, total, q, k, v, visible, scale, keys[None, :] - queries, head, bias_ptr, SOFT_CAP, REACH
                )

    result = narrow(acc * (value_scale / tl.maximum(total, 1e-30))[:, None], out_ptr, inverse_scale)
    out_ptr += (first.to(tl.int64) * QUERIES + head) * SIZE
    tl.store(out_ptr + (steps * (QUERIES * SIZE) + columns), result, inside)


@triton.jit
def _absorb(
    acc, top, total, q, k, v, visible, scale, offsets, head, bias_ptr, SOFT_CAP: tl.constexpr, REACH: tl.constexpr
):
    products = tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision="ieee")
    scores = to_scores(products, scale, offsets, head, bias_ptr, SOFT_CAP, REACH)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    weights, factor, top, total = softmax_step(scores, scale, top, total)
    return tl.dot(weights.to(q.dtype), widen(v, q.dtype), acc * factor, input_precision="ieee"), top, total


@triton.jit
def _load_pair(k_ptr, values_offset, readable):
    return tl.load(k_ptr, readable, 0.0), tl.load(k_ptr + values_offset, readable, 0.0)


@triton.jit
def widen(values, dtype: tl.constexpr):
    if values.dtype != dtype and dtype == tl.bfloat16:
        # The direct cast from FP8 goes through the slow conversion unit.
        values = values.to(tl.float16).to(tl.float32)
    return values.to(dtype)
