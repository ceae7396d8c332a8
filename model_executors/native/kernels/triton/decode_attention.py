"""Attention of single tokens over paged keys. One program reads a key head once for all its query heads."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.protocol import Heads, Pages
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
from model_executors.native.kernels.triton.launch import await_inputs, inverse, narrow, overlap
from model_executors.native.kernels.triton.split_kv import WHOLE, SplitKv, combine, read_piece
from model_executors.native.kernels.weight import FP8

_GROUP_BLOCK = 16


class Tuning(NamedTuple):
    block: int
    warps: int
    stages: int
    # Where the assembler would take a few more, and so fit fewer programs.
    registers: int | None = None


def tuning(size: int, dtype: torch.dtype) -> Tuning:
    if size > 256:
        return Tuning(16, 4, 1 if dtype.itemsize == 4 else 3)
    if size * dtype.itemsize > 256:
        return Tuning(32, 4, 3, 128 if dtype.itemsize == 2 else None)
    if dtype == FP8:
        return Tuning(64, 2, 2)
    return Tuning(64, 2, 3, 128 if size == 64 and dtype.itemsize == 2 else None)


def attend_decodes(
    q: Tensor, out: Tensor, splits: SplitKv, heads: Heads, pages: Pages, cross: bool, fp8_scale: float | None
) -> None:
    _, page_count, page_size, _ = pages.data.shape
    constants = head_constants(heads)
    abreast = heads.keys * triton.cdiv(heads.queries // heads.keys, _GROUP_BLOCK)
    tuned = tuning(constants["SIZE_BLOCK"], pages.data.dtype)
    split = splits.split(heads, pages, cross, tuned.block, abreast, heads.size)
    _attend_decodes[(len(split.pieces) * abreast,)](
        q, pages.data, out, split.pieces, split.parts, split.tops, position_bias(heads), heads.null_logits,
        pages.table, pages.table.stride(0), page_count, heads.scale * pages.scale, pages.scale, inverse(fp8_scale),
        Q_STRIDE=q.stride(0), PAGE=page_size, PAGE_STRIDE=pages.page_stride, GROUP_BLOCK=_GROUP_BLOCK,
        BLOCK=tuned.block, PAIRED=pages.data.dtype == FP8 and heads.size % 2 == 0 and q.dtype != torch.float32,
        num_warps=tuned.warps, num_stages=tuned.stages, maxnreg=tuned.registers, **constants, **overlap(q.device),
    )  # fmt: skip
    combine(split, out, fp8_scale)


@triton.jit(do_not_specialize=["table_ptr", "table_stride", "page_count"])
def _attend_decodes(
    q_ptr, cache_ptr, out_ptr, pieces_ptr, parts_ptr, tops_ptr, bias_ptr, null_ptr, table_ptr,
    table_stride, page_count, scale, value_scale, inverse_scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr, CHUNK: tl.constexpr, REACH: tl.constexpr,
    Q_STRIDE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, GROUP_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr, PAIRED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = QUERIES // KEYS
    GROUP_BLOCKS: tl.constexpr = (GROUP + GROUP_BLOCK - 1) // GROUP_BLOCK
    key_head = tl.program_id(0) // GROUP_BLOCKS % KEYS
    member = tl.program_id(0) % GROUP_BLOCKS * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)
    head = key_head * GROUP + tl.minimum(member, GROUP - 1)
    columns = tl.arange(0, SIZE_BLOCK)[None, :]
    inside = (member < GROUP)[:, None] & (columns < SIZE)

    await_inputs(OVERLAP)
    token, row, length, start, end, part = read_piece(pieces_ptr, tl.program_id(0) // (KEYS * GROUP_BLOCKS))
    if start >= end:
        return
    skipped = skipped_keys(length - 1, WINDOW, SINKS, BLOCK, CHUNK)
    q = tl.load(q_ptr + token * Q_STRIDE + head[:, None] * SIZE + columns, inside, 0.0)
    if cache_ptr.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
        # The hardware widens FP8 to float16, but not to bfloat16.
        q = tl.clamp(q.to(tl.float32), -65504.0, 65504.0).to(tl.float16)

    head_stride = page_count.to(tl.int64) * (PAGE_STRIDE * SIZE)
    k_ptr = cache_ptr + key_head * head_stride
    v_ptr = k_ptr + KEYS * head_stride
    table_ptr += row * table_stride

    top = tl.full([GROUP_BLOCK], NO_SCORE, tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    if null_ptr is not None:
        top, total = null_key(null_ptr, head, start == 0, top, total)
    acc = tl.zeros([GROUP_BLOCK, SIZE_BLOCK // 2 if PAIRED else SIZE_BLOCK], tl.float32)
    odd_acc = acc
    for block in range(start, end, BLOCK):
        keys = block_keys(block, skipped, SINKS, BLOCK)
        visible = in_window(keys < length, keys, length - 1, WINDOW, SINKS, CHUNK)
        slots = (tl.load(table_ptr + keys // PAGE, visible, 0) * PAGE_STRIDE + keys % PAGE).to(tl.int64)[:, None]
        k = tl.load(k_ptr + slots * SIZE + columns, visible[:, None] & (columns < SIZE), 0.0)
        products = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        scores = to_scores(products, scale, keys[None, :] - (length - 1), head[:, None], bias_ptr, SOFT_CAP, REACH)
        scores = tl.where(visible[None, :], scores, -float("inf"))
        weights, factor, top, total = softmax_step(scores, scale, top, total)
        weights = weights.to(q.dtype)
        if PAIRED:
            even, odd = _load_pairs(v_ptr, slots, visible, SIZE, SIZE_BLOCK)
            acc = tl.dot(weights, even, acc * factor)
            odd_acc = tl.dot(weights, odd, odd_acc * factor)
        else:
            v = tl.load(v_ptr + slots * SIZE + columns, visible[:, None] & (columns < SIZE), 0.0)
            acc = tl.dot(weights, v.to(q.dtype), acc * factor, input_precision="ieee")
    if PAIRED:
        acc = tl.interleave(acc, odd_acc)

    result = acc * (value_scale / total)[:, None]
    if part == WHOLE:
        at = token * QUERIES + head
        tl.store(out_ptr + at[:, None] * SIZE + columns, narrow(result, out_ptr, inverse_scale), inside)
    elif parts_ptr is not None:
        place = part * QUERIES + head
        tl.store(tops_ptr + place, top + tl.log2(total), member < GROUP)
        tl.store(parts_ptr + place[:, None] * SIZE + columns, result, inside)


@triton.jit
def _load_pairs(v_ptr, slots, visible, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr):
    """The even and the odd columns of FP8 values. Shared memory can transpose 16-bit items, but not bytes."""
    columns = tl.arange(0, SIZE_BLOCK // 2)[None, :]
    pairs_ptr = v_ptr.to(tl.pointer_type(tl.int16)) + slots * (SIZE // 2) + columns
    pairs = tl.load(pairs_ptr, visible[:, None] & (columns < SIZE // 2), 0)
    even = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True)
    odd = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True)
    return even.to(tl.float16), odd.to(tl.float16)
