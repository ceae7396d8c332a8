"""Split-KV, as in Stream-K: the keys of all decoding tokens lie end to end, and each program takes an equal share.

So one long sequence holds up no batch, and all programs end together. A plan, made once for all layers of a kind, gives
each program a chain of pieces. One more kernel combines the pieces of the tokens that were cut.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import Heads, Pages
from model_executors.native.kernels.triton.attention_scores import NO_SCORE, skipped_keys
from model_executors.native.kernels.triton.launch import await_inputs, inverse, narrow, overlap, resident_programs

# So many programs that none of them can be long are better left whole, which saves the combining.
_MANY_PROGRAMS, _LONG_CONTEXT = 1024, 4096
_MOST_SHARES_FOR_EACH = 64
# A piece is its token, row and length, its first and its end key, its place among the parts, and the next piece.
_FIELDS = tl.constexpr(8)
NONE = tl.constexpr(-1)
_PLANNED_AT_ONCE, _COMBINED_AT_ONCE = 1024, 32


class Split(NamedTuple):
    shares: int
    # Each share's first piece, then each token's first.
    pieces: Tensor
    # The number of tokens that are cut, then for each its index, its first share and how many it lies in.
    cuts: Tensor | None = None
    parts: Tensor | None = None  # [2 * shares, heads, size]: the result of a share's first and last piece
    tops: Tensor | None = None  # [2 * shares, heads]: the base-2 logarithm of its softmax's sum


class Kind(NamedTuple):
    """All that a plan depends on, beside the batch."""

    cross: bool
    block: int
    # How many programs take one share, each for some of the heads.
    abreast: int
    heads: int
    size: int
    window: int | None
    sinks: int
    chunk: int | None
    longest: int

    @classmethod
    def of(cls, heads: Heads, pages: Pages, cross: bool, block: int, abreast: int, size: int) -> "Kind":
        sinks, longest = heads.sinks if heads.window else 0, pages.table.shape[1] * pages.data.shape[2]
        return cls(cross, block, abreast, heads.queries, size, heads.window, sinks, heads.chunk, longest)


class SplitKv:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._splits: dict[Kind, Split] = {}

    def attend(self, launch: Callable[[Split], Any], kind: Kind, out: Tensor, fp8_scale: float | None = None) -> None:
        """`launch` starts the kernel that walks the pieces, and returns it."""
        if kind not in self._splits:
            self._splits[kind] = self._plan(launch, kind)
        launch(split := self._splits[kind])
        if split.cuts is not None:
            _combine[(min(len(self._batch.decode_lens), split.shares) * kind.heads,)](
                split.cuts, split.parts, split.tops, out, inverse(fp8_scale),
                QUERIES=kind.heads, SIZE=kind.size, SIZE_BLOCK=max(triton.next_power_of_2(kind.size), 32),
                AT_ONCE=_COMBINED_AT_ONCE, num_warps=2 if kind.size <= 256 else 8, **overlap(out.device),
            )  # fmt: skip

    def _plan(self, launch: Callable[[Split], Any], kind: Kind) -> Split:
        batch, lens = self._batch, self._batch.decode_lens
        tokens, reach = len(lens), min(kind.longest, (kind.window or kind.longest) + kind.sinks)

        def new_split(shares: int) -> Split:
            pieces, cuts = lens.new_empty(shares + tokens, _FIELDS.value), lens.new_empty(1 + 3 * shares)
            parts = lens.new_empty(2 * shares, kind.heads, kind.size, dtype=torch.float32)
            return Split(shares, pieces, cuts, parts, parts.new_empty(2 * shares, kind.heads))

        if tokens * kind.abreast > _MANY_PROGRAMS and reach < _LONG_CONTEXT:
            split, unit, gap = Split(tokens, lens.new_empty(2 * tokens, _FIELDS.value)), kind.longest, 0
        else:
            # Without a share the kernel is only compiled. To begin a piece takes it about as long as a block does.
            unit, gap, room = kind.block, 1, resident_programs(launch(new_split(0)), lens.device)
            for_each = min(triton.cdiv(reach, unit) + gap, _MOST_SHARES_FOR_EACH)
            split = new_split(max(1, min(room // kind.abreast, tokens * for_each)))
        _plan[(1,)](
            lens, batch.rows, batch.source_lens if kind.cross else None, torch.empty_like(lens), split.pieces,
            split.cuts, tokens, split.shares, unit, gap, WINDOW=kind.window, SINKS=kind.sinks, CHUNK=kind.chunk,
            BLOCK=kind.block, AT_ONCE=_PLANNED_AT_ONCE, num_warps=16, **overlap(lens.device),
        )  # fmt: skip
        return split


@triton.jit
def read_piece(pieces_ptr, piece):
    """Its keys are counted without the skipped ones, and it may have none. A whole token's part is `NONE`."""
    own_ptr = pieces_ptr + piece * _FIELDS
    token, row, length = tl.load(own_ptr).to(tl.int64), tl.load(own_ptr + 1), tl.load(own_ptr + 2)
    return token, row, length, tl.load(own_ptr + 3), tl.load(own_ptr + 4), tl.load(own_ptr + 5), tl.load(own_ptr + 6)


@triton.jit(do_not_specialize=["lens_ptr", "rows_ptr", "source_lens_ptr", "tokens", "shares", "unit", "gap"])
def _plan(
    lens_ptr, rows_ptr, source_lens_ptr, ends_ptr, pieces_ptr, cuts_ptr, tokens, shares, unit, gap,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Places along the line count in units of `unit` keys, and before each token's keys lie `gap` idle ones."""
    await_inputs(OVERLAP)
    total = 0
    for first in range(0, tokens, AT_ONCE):
        token = first + tl.arange(0, AT_ONCE)
        _, _, count = _context(lens_ptr, rows_ptr, source_lens_ptr, token, tokens, WINDOW, SINKS, BLOCK, CHUNK)
        units = tl.where(count > 0, tl.cdiv(count, unit) + gap, 0)
        tl.store(ends_ptr + token, total + tl.cumsum(units, 0), token < tokens)
        total += tl.sum(units)
    tl.debug_barrier()

    size, cuts = tl.maximum(tl.cdiv(total, shares), 1), 0
    for first in range(0, shares + tokens, AT_ONCE):
        piece = first + tl.arange(0, AT_ONCE)
        opens_share = piece < shares
        token = piece - shares
        if first < shares:
            token = tl.where(opens_share, _token_at(ends_ptr, piece * size, tokens), token)
        row, length, count = _context(lens_ptr, rows_ptr, source_lens_ptr, token, tokens, WINDOW, SINKS, BLOCK, CHUNK)
        end = tl.load(ends_ptr + token, token < tokens, total)
        begin = end - tl.cdiv(count, unit)
        share = tl.where(opens_share, piece, (begin - tl.where(count > 0, gap, 0)) // size)
        low = tl.minimum(tl.maximum(share * size, begin), end)
        high = tl.minimum(share * size + size, total)
        first_share, spanned = begin // size, (end - 1) // size - begin // size + 1
        is_cut = (count > 0) & (spanned > 1)
        own_ptr, exists = pieces_ptr + piece * _FIELDS, piece < shares + tokens
        tl.store(own_ptr, token, exists)
        tl.store(own_ptr + 1, row, exists)
        tl.store(own_ptr + 2, length, exists)
        tl.store(own_ptr + 3, (low - begin) * unit, exists)
        tl.store(own_ptr + 4, tl.minimum((tl.minimum(high, end) - begin) * unit, count), exists)
        tl.store(own_ptr + 5, tl.where(is_cut, _part(share, first_share), NONE), exists)
        tl.store(own_ptr + 6, tl.where(end < high, shares + token + 1, NONE), exists)
        if cuts_ptr is not None:
            listed = is_cut & ~opens_share
            cut_ptr = cuts_ptr + 3 * (cuts + tl.cumsum(listed.to(tl.int32), 0)) - 2
            tl.store(cut_ptr, token, listed)
            tl.store(cut_ptr + 1, first_share, listed)
            tl.store(cut_ptr + 2, spanned, listed)
            cuts += tl.sum(listed.to(tl.int32))
    if cuts_ptr is not None:
        tl.store(cuts_ptr, cuts)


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
def _token_at(ends_ptr, place, tokens):
    """A binary search for the first token that ends after `place`, or else `tokens`."""
    token, left = tl.zeros_like(place), tokens
    while left > 0:
        step = (left + 1) // 2
        ended = tl.load(ends_ptr + token + step - 1) <= place
        token, left = tl.where(ended, token + step, token), left - step
    return token


@triton.jit
def _part(share, first_share):
    """Only a share's first and last piece can be cut, and the last is then where its token begins."""
    return 2 * share + (share == first_share).to(tl.int32)


@triton.jit
def _combine(
    cuts_ptr, parts_ptr, tops_ptr, out_ptr, inverse_scale,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    cut, head, columns = tl.program_id(0) // QUERIES, tl.program_id(0) % QUERIES, tl.arange(0, SIZE_BLOCK)
    await_inputs(OVERLAP)
    cut_ptr = cuts_ptr + 1 + 3 * cut
    token, first_share, spanned = tl.load(cut_ptr), tl.load(cut_ptr + 1), tl.load(cut_ptr + 2)
    top, total, result = tl.full([], NO_SCORE, tl.float32), 0.0, tl.zeros([SIZE_BLOCK], tl.float32)
    if cut < tl.load(cuts_ptr):
        for done in tl.range(0, spanned, AT_ONCE, num_stages=1):
            step = done + tl.arange(0, AT_ONCE)[:, None]
            at = _part(first_share + step, first_share) * QUERIES + head
            tops = tl.load(tops_ptr + at, step < spanned, -float("inf"))
            parts = tl.load(parts_ptr + at * SIZE + columns, (step < spanned) & (columns < SIZE), 0.0)
            new_top = tl.maximum(top, tl.max(tops))
            weights, factor = tl.exp2(tops - new_top), tl.exp2(top - new_top)
            result, total, top = result * factor + tl.sum(parts * weights, 0), total * factor + tl.sum(weights), new_top
        out_ptr += (token.to(tl.int64) * QUERIES + head) * SIZE
        tl.store(out_ptr + columns, narrow(result / total, out_ptr, inverse_scale), columns < SIZE)
