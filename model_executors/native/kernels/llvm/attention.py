"""Attention in float32 that reads keys and values where they lie, a token at a time, with an online softmax.

One call also turns and stores the step's keys. What it has no code for is left to the reference kernel.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from model_executors.native.kernels.batch import PADDING_ROW, Batch
from model_executors.native.kernels.llvm import compiler
from model_executors.native.kernels.llvm.compiler import Kernel, Target, compile_kernel
from model_executors.native.kernels.llvm.language import F32, I32, I64, Pointer, Program, Value, Variable
from model_executors.native.kernels.llvm.pointwise import LANES, exp, is_plain
from model_executors.native.kernels.llvm.team import TeamProgram
from model_executors.native.kernels.protocol import Heads, Pages
from model_executors.native.kernels.reference.attention import ReferenceAttention, normalize_heads

# A prompt's tokens each read all their keys. Beyond this many, products of whole blocks are faster.
_LONGEST_PROMPT = 320
_Kind = Literal["causal", "cross", "bidirectional"]


class _Form(NamedTuple):
    """All that a kernel is compiled for."""

    target: Target
    kind: _Kind
    queries: int
    keys: int
    size: int
    scale: float
    window: int | None
    pairs: int  # of a head's channels that RoPE turns
    reach: int | None  # of the relative bias
    page_size: int

    @property
    def width(self) -> int:
        """Of a token's input."""
        return (self.queries + 2 * self.keys * (self.kind != "cross")) * self.size


class _Arguments(NamedTuple):
    qkv: Pointer
    out: Pointer
    turns: Pointer
    bias: Pointer
    data: Pointer
    table: Pointer
    positions: Pointer
    rows: Pointer
    source_lens: Pointer
    tokens: Value
    table_stride: Value
    head_stride: Value
    page_stride: Value


class LlvmAttention(ReferenceAttention):
    def __init__(self, batch: Batch, page_size: int, dtype: torch.dtype) -> None:
        super().__init__(batch, page_size, dtype)
        self._indexes = indexes = batch.positions, batch.rows, batch.source_lens
        self._tokens = len(batch.rows)
        self._suits = all(index.dtype is torch.int32 and index.is_contiguous() for index in indexes)
        self._suits &= batch.offsets is None or not batch.offsets.any()
        if len(prompts := batch.positions[len(batch.decode_lens) :]):
            self._suits &= max(int(prompts.max()), int(batch.source_lens[batch.rows].max())) <= _LONGEST_PROMPT

    def causal(self, qkv: Tensor, heads: Heads, pages: Pages, fp8_scale: float | None = None) -> Tensor:
        if not self._has_kernel(qkv, heads, pages, fp8_scale):
            return super().causal(qkv, heads, pages, fp8_scale)
        if heads.qk_norms:
            normalize_heads(qkv.unflatten(1, (-1, heads.size)), heads)
        return self._run("causal", qkv, heads, pages)

    def cross(self, q: Tensor, heads: Heads, pages: Pages, fp8_scale: float | None = None) -> Tensor:
        if not self._has_kernel(q, heads, pages, fp8_scale):
            return super().cross(q, heads, pages, fp8_scale)
        return self._run("cross", q, heads, pages)

    def bidirectional(self, qkv: Tensor, heads: Heads, fp8_scale: float | None = None) -> Tensor:
        if not self._has_kernel(qkv, heads, None, fp8_scale):
            return super().bidirectional(qkv, heads, fp8_scale)
        return self._run("bidirectional", qkv, heads, None)

    def _has_kernel(self, qkv: Tensor, heads: Heads, pages: Pages | None, fp8_scale: float | None) -> bool:
        return (
            self._suits
            and is_plain(qkv)
            and (pages is None or pages.data.dtype is torch.float32)
            and all(each is None for each in (fp8_scale, heads.soft_cap, heads.chunk, heads.slopes, heads.null_logits))
            and not (
                heads.size % LANES or heads.sinks or heads.shared_kv or (heads.rotary and heads.rotary.interleaved)
            )
        )

    def _run(self, kind: _Kind, qkv: Tensor, heads: Heads, pages: Pages | None) -> Tensor:
        turns, bias = heads.rotary.table if heads.rotary and kind == "causal" else None, heads.relative_bias
        kernel, width = _kernel(
            compiler.host(),
            kind,
            heads.queries,
            heads.keys,
            heads.size,
            heads.scale,
            heads.window if kind == "causal" else None,
            0 if turns is None else turns.shape[2],
            None if bias is None else bias.shape[1] // 2,
            self._page_size,
        )
        if qkv.shape != (self._tokens, width):
            raise ValueError(f"Attention's input is {tuple(qkv.shape)}, not {self._tokens} tokens of {width}")
        out = torch.empty(self._tokens, heads.queries * heads.size, dtype=torch.float32)
        kernel(
            torch.get_num_threads(),
            qkv,
            out,
            turns,
            bias,
            *((pages.data, pages.table) if pages else (None, None)),
            *self._indexes,
            self._tokens,
            *((pages.table.stride(0), *pages.data.stride()[:2]) if pages else (0, 0, 0)),
        )
        return out


@cache
def _kernel(*fields: object) -> tuple[Kernel, int]:
    """Takes a `_Form`'s fields, since making one for each call would cost as much as looking it up."""
    form = _Form._make(fields)

    def write(program: TeamProgram, *arguments: Pointer | Value) -> None:
        given = _Arguments._make(arguments)
        if form.kind == "causal":
            with program.share(given.tokens) as token:
                _turn_and_store(form, program, given, token)
        # A thread takes a head of all tokens before the next head, which evens out their lengths.
        with program.share(given.tokens * form.keys) as item:
            _attend(form, program, given, item % given.tokens, item // given.tokens)

    return compile_kernel(form.target, (*[F32] * 5, *[I32] * 4, *[int] * 4), write), form.width


def _slot(form: _Form, given: _Arguments, row: Value, position: Value) -> Value:
    page = given.table[row * given.table_stride + position // form.page_size].to(I64)
    return page * given.page_stride + position % form.page_size * form.size


def _turn_and_store(form: _Form, program: Program, given: _Arguments, token: Value) -> None:
    qkv, position = given.qkv + token * form.width, given.positions[token].to(I64)
    if form.pairs:
        lanes = math.gcd(form.pairs, LANES)
        with program.loop(0, form.queries + form.keys) as head, program.loop(0, form.pairs, lanes) as pair:
            angle, place = given.turns + position * (2 * form.pairs) + pair, qkv + head * form.size + pair
            cos, sin, first, second = (
                (start + offset).load(lanes) for start in (angle, place) for offset in (0, form.pairs)
            )
            place.store(first * cos - second * sin)
            (place + form.pairs).store(second * cos + first * sin)
    slot = given.data + _slot(form, given, given.rows[token].to(I64), position)
    with program.loop(0, 2 * form.keys) as head, program.loop(0, form.size, LANES) as channel:
        (slot + head * given.head_stride + channel).store(
            (qkv + (head + form.queries) * form.size + channel).load(LANES)
        )


def _attend(form: _Form, program: Program, given: _Arguments, token: Value, key_head: Value) -> None:
    """For the query heads that share one key head."""
    group, size = form.queries // form.keys, form.size
    row, position = given.rows[token].to(I64), given.positions[token].to(I64)
    end = position + 1 if form.kind == "causal" else given.source_lens[row].to(I64)
    end = end.replaced(row < PADDING_ROW + 1, 0)
    start = 0 if form.window is None else (end - form.window).at_least(0)
    place: Callable[[Value], Value]
    if form.kind == "bidirectional":
        keys = given.qkv + (token - position) * form.width + (key_head + form.queries) * size
        values, place = keys + form.keys * size, lambda key: key * form.width
    else:
        keys = given.data + key_head * given.head_stride
        values, place = keys + given.head_stride * form.keys, partial(_slot, form, given, row)
    queries = given.qkv + token * form.width + key_head * (group * size)
    out = given.out + (token * form.queries + key_head * group) * size
    tops, totals, shares = (program.array(F32, count) for count in (group, group, LANES))
    places = program.array(I64, LANES)
    with program.loop(0, group) as head:
        (tops + head).store(program.constant(-math.inf))
        (totals + head).store(program.constant(0))
    with program.loop(0, group * size, LANES) as channel:
        (out + channel).store(program.constant(0, F32, LANES))

    with program.loop(start, end, LANES) as first:
        # The last block repeats the last key, so that no stale page is ever read.
        with program.loop(0, LANES) as lane:
            (places + lane).store(here := place((first + lane).at_most(end - 1)))
            (values + here).prefetch(4 * size)
            (keys + place((first + lane + LANES).at_most(end - 1))).prefetch(4 * size)
        with program.loop(0, group) as head:
            scores = _dots(program, queries + head * size, [keys + places[lane] for lane in range(LANES)], size)
            scores *= form.scale
            if form.reach is not None:
                middle = given.bias + (key_head * group + head) * (2 * form.reach + 1) + form.reach
                with program.loop(0, LANES) as lane:
                    (shares + lane).store(middle[(first + lane - position).at_least(-form.reach).at_most(form.reach)])
                scores += shares.load(LANES)
            scores = scores.replaced(program.arange(LANES) > (end - 1 - first).to(I32), -math.inf)
            top = scores.max().at_least(tops[head])
            fading, weights = exp(tops[head] - top), exp(scores - top)
            shares.store(weights)
            (tops + head).store(top)
            (totals + head).store(totals[head].fma(fading, weights.sum()))
            parts = [out + head * size + channel for channel in range(0, size, LANES)]
            sums = [Variable(part.load(LANES) * fading) for part in parts]
            with program.loop(0, LANES) as lane:
                value, share = values + places[lane], shares[lane].broadcast(LANES)
                for index, total in enumerate(sums):
                    total.value = (value + index * LANES).load(LANES).fma(share, total.value)
            for part, total in zip(parts, sums, strict=True):
                part.store(total.value)

    with program.loop(0, group) as head, program.loop(0, size, LANES) as channel:
        # The best key's share is 1, so this changes only a token that has no keys.
        part = out + head * size + channel
        part.store(part.load(LANES) / totals[head].at_least(1))


def _dots(program: Program, query: Pointer, keys: Sequence[Pointer], size: int) -> Value:
    """A lane for each key."""
    sums = [Variable(program.constant(0, F32, LANES)) for _ in keys]
    with program.loop(0, size, LANES) as channel:
        part = (query + channel).load(LANES)
        for key, total in zip(keys, sums, strict=True):
            total.value = (key + channel).load(LANES).fma(part, total.value)
    # Each round adds neighbouring lanes, and so halves both the vectors and the lanes that a key takes.
    vectors, even, odd = [total.value for total in sums], range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
    while len(vectors) > 1:
        vectors = [a.shuffled(b, even) + a.shuffled(b, odd) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]
