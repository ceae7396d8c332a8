"""Head norms, rotary embedding and the write to the cache, in one pass over a projection's output."""

import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.batch import OFFSET_COLUMNS, Batch
from model_executors.native.kernels.protocol import Heads, Pages
from model_executors.native.kernels.triton.launch import await_inputs, narrow, overlap

_HEAD_BLOCK = 16
_OFFSET_COLUMNS = tl.constexpr(OFFSET_COLUMNS)


def write_cache(x: Tensor, batch: Batch, heads: Heads, pages: Pages) -> None:
    """`x` is q, k and v, or lacks q, or k and v. Afterwards it holds the final q, and k and v as they are stored."""
    count, keys = x.shape[1] // heads.size, 0 if heads.shared_kv else heads.keys
    rotary = heads.rotary
    q_norm, k_norm = heads.qk_norms or (None, None)
    axes = rotary.axes if rotary and batch.offsets is not None else None
    _write_cache[(len(x) * triton.cdiv(count, _HEAD_BLOCK),)](
        x, pages.data, batch.rows, batch.positions, pages.table,
        rotary.table if rotary else None, q_norm.weight if q_norm else None, k_norm.weight if k_norm else None,
        axes, None if axes is None else batch.offsets,
        pages.table.stride(0), pages.data.shape[1], q_norm.epsilon if q_norm else 0.0, 1 / pages.scale,
        QUERIES=count - 2 * keys, KEYS=keys, SIZE=heads.size, V_NORM=heads.v_norm,
        PAGE=pages.data.shape[2], PAGE_STRIDE=pages.page_stride,
        PAIRS=rotary.table.shape[2] if rotary else 0, INTERLEAVED=bool(rotary and rotary.interleaved),
        HEAD_BLOCK=_HEAD_BLOCK, HALF_BLOCK=triton.next_power_of_2(triton.cdiv(heads.size, 2)),
        **overlap(x.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows_ptr", "positions_ptr", "table_ptr", "table_stride", "page_count"])
def _write_cache(
    x_ptr, cache_ptr, rows_ptr, positions_ptr, table_ptr, rotary_ptr, q_norm_ptr, k_norm_ptr, axes_ptr, offsets_ptr,
    table_stride, page_count, epsilon, inverse_scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
    V_NORM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = QUERIES + 2 * KEYS
    BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    token = tl.program_id(0) // BLOCKS
    head = (tl.program_id(0) % BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    pair = tl.arange(0, HALF_BLOCK)[None, :]
    left, right = _pair_columns(pair, SIZE, PAIRS, INTERLEAVED)
    has_left = (head < HEADS) & (pair < (SIZE + 1) // 2)
    has_right = (head < HEADS) & (pair < SIZE // 2)
    is_value = head >= QUERIES + KEYS
    x_ptr += (token.to(tl.int64) * HEADS + head) * SIZE

    await_inputs(OVERLAP)
    position = tl.load(positions_ptr + token)
    row = tl.load(rows_ptr + token)
    a = tl.load(x_ptr + left, has_left, 0.0).to(tl.float32)
    b = tl.load(x_ptr + right, has_right, 0.0).to(tl.float32)
    page = tl.load(table_ptr + row * table_stride + position // PAGE)
    if q_norm_ptr is not None:
        factor = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + epsilon)
        a = tl.where(is_value, a, a * factor * _norm_weight(q_norm_ptr, k_norm_ptr, left, head < QUERIES, SIZE))
        b = tl.where(is_value, b, b * factor * _norm_weight(q_norm_ptr, k_norm_ptr, right, head < QUERIES, SIZE))
        if V_NORM:
            a, b = tl.where(is_value, a * factor, a), tl.where(is_value, b * factor, b)
    if PAIRS > 0:
        rotary_ptr += position.to(tl.int64) * (2 * PAIRS) + pair + 0 * head
        if axes_ptr is not None:
            offset = tl.load(offsets_ptr + token * _OFFSET_COLUMNS + tl.load(axes_ptr + pair, pair < PAIRS, 0))
            rotary_ptr += offset.to(tl.int64) * (2 * PAIRS)
        turns = (pair < PAIRS) & ~is_value
        cos, sin = tl.load(rotary_ptr, turns, 1.0), tl.load(rotary_ptr + PAIRS, turns, 0.0)
        a, b = a * cos - b * sin, b * cos + a * sin

    cache_ptr += (((head - QUERIES).to(tl.int64) * page_count + page) * PAGE_STRIDE + position % PAGE) * SIZE
    CHANGED: tl.constexpr = PAIRS > 0 or q_norm_ptr is not None
    as_given = head < 0 if V_NORM else is_value
    _put(x_ptr + left, cache_ptr + left, a, has_left, head >= QUERIES, as_given, inverse_scale, CHANGED)
    _put(x_ptr + right, cache_ptr + right, b, has_right, head >= QUERIES, as_given, inverse_scale, CHANGED)


@triton.jit
def _pair_columns(pair, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """A head as two halves that line up its rotating pairs. Columns that do not rotate come last."""
    if INTERLEAVED:
        left, right = 2 * pair, 2 * pair + 1
    elif PAIRS == 0 or 2 * PAIRS == SIZE:
        left, right = pair, pair + (SIZE + 1) // 2
    else:
        left = tl.where(pair < PAIRS, pair, pair + PAIRS)
        right = tl.where(pair < PAIRS, pair + PAIRS, pair + (SIZE + 1) // 2)
    return left, right


@triton.jit
def _norm_weight(q_norm_ptr, k_norm_ptr, columns, is_query, SIZE: tl.constexpr):
    q, k = tl.load(q_norm_ptr + columns, columns < SIZE, 0.0), tl.load(k_norm_ptr + columns, columns < SIZE, 0.0)
    return tl.where(is_query, q, k).to(tl.float32)


@triton.jit
def _put(x_ptr, cache_ptr, value, inside, is_cached, as_given, inverse_scale, CHANGED: tl.constexpr):
    stored = narrow(value, cache_ptr, inverse_scale)
    tl.store(cache_ptr, stored, inside & is_cached)
    if cache_ptr.dtype.element_ty == tl.float8e4nv:
        value = tl.where(is_cached, stored.to(tl.float32), value)
        tl.store(x_ptr, value.to(x_ptr.dtype.element_ty), inside & (is_cached | CHANGED))
    elif CHANGED:
        tl.store(x_ptr, stored, inside & ~as_given)
