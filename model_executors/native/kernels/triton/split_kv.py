"""Split-KV: several programs share a decoding token's keys, and one more kernel combines their results.

A graph does not know its sequences' lengths, so the device plans the pieces, once for all layers of a kind. They are
small beside the step's whole work, so that one long sequence does not hold up a batch of short ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import Heads, Pages
from model_executors.native.kernels.triton.attention_scores import NO_SCORE, skipped_keys
from model_executors.native.kernels.triton.launch import await_inputs, inverse, narrow, overlap

# Contexts are cut until this many programs are busy, and into `_LONG_PIECE` keys until `_MOST_PROGRAMS` are.
_BUSY_PROGRAMS, _MOST_PROGRAMS, _LONG_PIECE = 512, 2048, 512
_MOST_PIECES = 64
# Where no context can be this long, a batch that keeps the device busy is left whole, and needs no combining.
_LONG_CONTEXT = 4096
# The part of a piece that is all of its token's keys.
WHOLE = tl.constexpr(-1)
_FIELDS = tl.constexpr(6)
_PLANNED_AT_ONCE, _COMBINED_AT_ONCE, _COMBINING_PROGRAMS = 1024, 32, 1024


class Split(NamedTuple):
    # [pieces, 6]: its token, row and length, its first and its end key without the skipped ones, and its part.
    # Those that are not needed come last, and have no keys.
    pieces: Tensor
    cuts: Tensor | None = None  # [cuts, 3]: a token, its first part and how many it has; then zeros
    parts: Tensor | None = None  # [parts, heads, size]: a piece's result
    tops: Tensor | None = None  # [parts, heads]: the base-2 logarithm of its softmax's sum


class SplitKv:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._splits: dict[tuple[int | None, ...], Split] = {}

    def split(self, heads: Heads, pages: Pages, cross: bool, block: int, abreast: int, size: int) -> Split:
        """For a kernel in which `abreast` programs take a piece, each for some of the heads."""
        longest = pages.table.shape[1] * pages.data.shape[2]
        kind = heads.queries, heads.window, heads.sinks, heads.chunk, longest, cross, block, abreast, size
        if kind in self._splits:
            return self._splits[kind]
        batch, lens = self._batch, self._batch.decode_lens
        tokens, reach = len(lens), min(longest, (heads.window or longest) + heads.sinks)
        most = min(triton.cdiv(reach, block), _MOST_PIECES)
        if 2 * tokens * abreast > _BUSY_PROGRAMS and reach < _LONG_CONTEXT:
            most = 1
        busy, spare = max(_BUSY_PROGRAMS // abreast, 1), max(_MOST_PROGRAMS // abreast, 1)
        split = Split(lens.new_empty(min(tokens * most, tokens + spare), _FIELDS.value))
        if most > 1:
            # Each cut takes a spare piece.
            cuts = lens.new_empty(min(tokens, spare), 3)
            parts = lens.new_empty(min(tokens * most, len(cuts) + spare), heads.queries, size, dtype=torch.float32)
            split = Split(split.pieces, cuts, parts, parts.new_empty(parts.shape[:2]))
        _plan[(1,)](
            lens, batch.rows, batch.source_lens if cross else None, split.pieces, split.cuts,
            tokens, len(split.pieces), most, busy, spare, WINDOW=heads.window, SINKS=heads.sinks, CHUNK=heads.chunk,
            BLOCK=block, LONG_PIECE=_LONG_PIECE // block, AT_ONCE=_PLANNED_AT_ONCE, num_warps=16,
            **overlap(lens.device),
        )  # fmt: skip
        self._splits[kind] = split
        return split


def combine(split: Split, out: Tensor, fp8_scale: float | None = None) -> None:
    if split.cuts is not None and split.parts is not None:
        _, heads, size = split.parts.shape
        _combine[(min(len(split.cuts) * heads, _COMBINING_PROGRAMS),)](
            split.cuts, split.parts, split.tops, out, len(split.cuts), inverse(fp8_scale),
            QUERIES=heads, SIZE=size, SIZE_BLOCK=max(triton.next_power_of_2(size), 32), AT_ONCE=_COMBINED_AT_ONCE,
            num_warps=2 if size <= 256 else 8, **overlap(out.device),
        )  # fmt: skip


@triton.jit
def read_piece(pieces_ptr, piece):
    own_ptr = pieces_ptr + piece * _FIELDS
    token, row, length = tl.load(own_ptr).to(tl.int64), tl.load(own_ptr + 1), tl.load(own_ptr + 2)
    return token, row, length, tl.load(own_ptr + 3), tl.load(own_ptr + 4), tl.load(own_ptr + 5)


@triton.jit(do_not_specialize=["lens_ptr", "rows_ptr", "source_lens_ptr", "tokens", "room", "most", "busy", "spare"])
def _plan(
    lens_ptr, rows_ptr, source_lens_ptr, pieces_ptr, cuts_ptr, tokens, room, most, busy, spare,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, LONG_PIECE: tl.constexpr,
    AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    steps, total = tl.arange(0, AT_ONCE), 0
    await_inputs(OVERLAP)
    for first in tl.range(0, tokens, AT_ONCE, num_stages=1):
        _, _, keys = _context(lens_ptr, rows_ptr, source_lens_ptr, first + steps, tokens, WINDOW, SINKS, BLOCK, CHUNK)
        total += tl.sum(tl.cdiv(keys, BLOCK))
    # In blocks. It is never below `total / spare`, so the spare pieces suffice.
    longest = tl.maximum(tl.minimum(tl.cdiv(total, busy), tl.maximum(tl.cdiv(total, spare), LONG_PIECE)), 1)

    pieces, parts, cuts = 0, 0, 0
    for first in tl.range(0, tokens, AT_ONCE, num_stages=1):
        token = first + steps
        row, length, keys = _context(lens_ptr, rows_ptr, source_lens_ptr, token, tokens, WINDOW, SINKS, BLOCK, CHUNK)
        blocks = tl.maximum(tl.cdiv(keys, BLOCK), 1)
        each = tl.cdiv(blocks, tl.minimum(tl.cdiv(blocks, longest), most)) * BLOCK
        count = tl.cdiv(keys, each)
        is_cut = count > 1
        own_parts = tl.where(is_cut, count, 0)
        first_piece, first_part = pieces + tl.cumsum(count, 0) - count, parts + tl.cumsum(own_parts, 0) - own_parts
        for index in range(tl.max(count)):
            own_ptr, exists = pieces_ptr + (first_piece + index) * _FIELDS, index < count
            tl.store(own_ptr, token, exists)
            tl.store(own_ptr + 1, row, exists)
            tl.store(own_ptr + 2, length, exists)
            tl.store(own_ptr + 3, index * each, exists)
            tl.store(own_ptr + 4, tl.minimum(index * each + each, keys), exists)
            tl.store(own_ptr + 5, tl.where(is_cut, first_part + index, WHOLE), exists)
        pieces += tl.sum(count)
        if cuts_ptr is not None:
            cut_ptr = cuts_ptr + 3 * (cuts + tl.cumsum(is_cut.to(tl.int32), 0) - 1)
            tl.store(cut_ptr, token, is_cut)
            tl.store(cut_ptr + 1, first_part, is_cut)
            tl.store(cut_ptr + 2, count, is_cut)
            parts, cuts = parts + tl.sum(own_parts), cuts + tl.sum(is_cut.to(tl.int32))
    _clear(pieces_ptr, pieces * _FIELDS, room * _FIELDS, steps)
    if cuts_ptr is not None:
        _clear(cuts_ptr, 3 * cuts, 3 * tl.minimum(tokens, spare), steps)


@triton.jit
def _context(
    lens_ptr, rows_ptr, source_lens_ptr, token, tokens,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A token's row, its length, and how many keys it reads. Padding has none."""
    row, length = tl.load(rows_ptr + token, token < tokens, 0), tl.load(lens_ptr + token, token < tokens, 0)
    if source_lens_ptr is not None:
        length = tl.load(source_lens_ptr + row, length > 0, 0)
    return row, length, length - skipped_keys(length - 1, WINDOW, SINKS, BLOCK, CHUNK)


@triton.jit
def _clear(pointer, start, end, steps):
    for first in range(start, end, steps.shape[0]):
        tl.store(pointer + first + steps, 0, first + steps < end)


@triton.jit(do_not_specialize=["room"])
def _combine(
    cuts_ptr, parts_ptr, tops_ptr, out_ptr, room, inverse_scale,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes heads until the cuts end. Most large batches have few, and even idle programs take time."""
    work, columns = tl.program_id(0), tl.arange(0, SIZE_BLOCK)
    await_inputs(OVERLAP)
    while work < room * QUERIES:
        cut_ptr, head = cuts_ptr + work // QUERIES * 3, work % QUERIES
        token, first, count = tl.load(cut_ptr).to(tl.int64), tl.load(cut_ptr + 1), tl.load(cut_ptr + 2)
        work = tl.where(count > 0, work + tl.num_programs(0), room * QUERIES)
        if count > 0:
            top, total, result = tl.full([], NO_SCORE, tl.float32), 0.0, tl.zeros([SIZE_BLOCK], tl.float32)
            for done in tl.range(0, count, AT_ONCE, num_stages=1):
                part = done + tl.arange(0, AT_ONCE)[:, None]
                at = (first + part) * QUERIES + head
                tops = tl.load(tops_ptr + at, part < count, -float("inf"))
                parts = tl.load(parts_ptr + at * SIZE + columns, (part < count) & (columns < SIZE), 0.0)
                new_top = tl.maximum(top, tl.max(tops))
                weights, factor, top = tl.exp2(tops - new_top), tl.exp2(top - new_top), new_top
                result, total = result * factor + tl.sum(parts * weights, 0), total * factor + tl.sum(weights)
            own_ptr = out_ptr + (token * QUERIES + head) * SIZE
            tl.store(own_ptr + columns, narrow(result / total, out_ptr, inverse_scale), columns < SIZE)
