"""Lays a step out as integer arrays, on the host."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from model_executors.native.kernels.batch import OFFSET_COLUMNS, Site, TokenRun
from model_executors.native.scheduling.job import NO_LORA, Job, Sequence
from model_executors.native.scheduling.step import Chunk, PageRun, Step, Transfers
from model_formats.spec.stack import Stack

# In place of a token id: the token that was last drawn for this row, which is still on the device.
LAST_DRAWN = -1
# The tokens of a chunk this short attend one by one, as decoded ones do; a tile would be mostly padding.
_SHORT_CHUNK = 8

Ints = NDArray[np.int32]


class Shape(NamedTuple):
    tokens: int
    decodes: int
    tiles: int

    def holds(self, other: Shape) -> bool:
        return self.tokens >= other.tokens and self.decodes >= other.decodes and self.tiles >= other.tiles


@dataclass(slots=True)
class Inputs:
    token_ids: Ints
    positions: Ints
    rows: Ints
    decodes: int
    tiles: list[tuple[int, int]]
    # The rows of prompt tables and pictures that the step embeds, which its token ids number as one table.
    virtual: list[Tensor]
    lora_slots: Ints | None
    # The tokens whose hidden states are read, where they are few.
    wanted: list[int] | None = None
    # As in `Batch`; None for zeros.
    offsets: Ints | None = None

    @property
    def shape(self) -> Shape:
        return Shape(len(self.token_ids), self.decodes, len(self.tiles))

    @property
    def runs(self) -> tuple[TokenRun, ...]:
        by_row = ((int(row), list(tiles)) for row, tiles in groupby(self.tiles, lambda tile: self.rows[tile[0]]))
        return tuple(
            TokenRun(tiles[0][0], sum(count for _, count in tiles), row, int(self.positions[tiles[0][0]]))
            for row, tiles in by_row
        )


class Pass(NamedTuple):
    """All that a rank needs for one forward pass. Tensors are on the host."""

    stack: Stack
    inputs: Inputs
    at_least: Shape
    lora_sites: frozenset[Site]
    features: Tensor | None = None


class PageChanges(NamedTuple):
    """What a step does to the cache's blocks and tables before its forward passes."""

    copies: list[tuple[int, int]]
    runs: list[PageRun]
    transfers: Transfers | None = None


class _Run(NamedTuple):
    job: Job
    row: int
    start: int
    token_ids: Ints


def decoder_inputs(step: Step, tile_size: int, vocab_size: int) -> tuple[Inputs, list[tuple[Chunk, int]]]:
    """The decodes come first, in order. Also gives the index of each chunk's first token."""
    chunks = sorted(step.chunks, key=lambda chunk: not _is_short(chunk))
    runs = [
        _Run(chunk.sequence.job, chunk.sequence.row, chunk.start, np.array(chunk.tokens, dtype=np.int32))
        for chunk in chunks
    ]
    short = sum(map(_is_short, chunks))
    inputs, firsts = _lay_out(step.decodes, runs, short, tile_size, vocab_size)
    placed = list(zip(chunks, firsts, strict=True))
    inputs.wanted = _wanted(inputs, len(step.decodes), placed)
    return inputs, placed


def picture_offsets(inputs: Inputs, step: Step, chunks: list[tuple[Chunk, int]]) -> Ints:
    offsets = np.zeros((len(inputs.positions), OFFSET_COLUMNS), np.int32)
    runs = [(sequence, index, 1) for index, sequence in enumerate(step.decodes) if sequence.job.spans]
    for sequence, first, count in runs + [(chunk.sequence, first, len(chunk.tokens)) for chunk, first in chunks]:
        if spans := sequence.job.spans:
            offsets[first : first + count] = spans.offsets(inputs.positions[first : first + count])
    return offsets


def encoder_inputs(jobs: list[Job], tile_size: int, vocab_size: int) -> Inputs:
    runs = [_Run(job, job.rows[0], 0, np.array(job.source or [0] * job.source_len, dtype=np.int32)) for job in jobs]
    return _lay_out([], runs, 0, tile_size, vocab_size)[0]


def _is_short(chunk: Chunk) -> bool:
    """Attention that reads a text or a picture both ways takes only tiles, and only a step with tiles embeds one."""
    if (spans := chunk.sequence.job.spans) and spans.within(chunk.start, chunk.start + len(chunk.tokens)):
        return False
    short = len(chunk.tokens) <= _SHORT_CHUNK or chunk.drafts is not None
    return short and chunk.sequence.job.request.pooling is None


def _wanted(inputs: Inputs, decodes: int, chunks: list[tuple[Chunk, int]]) -> list[int] | None:
    # A prompt's scores, its mean and a draft head need them all.
    needs_all = (
        job.scores_prompt or job.request.pooling or job.drafting for job in (c.sequence.job for c, _ in chunks)
    )
    if not inputs.tiles or any(needs_all):
        return None
    drawn = [*range(decodes), *sorted({first + index for chunk, first in chunks for _, index in chunk.draws})]
    # No kernel takes an empty batch.
    return (drawn or [0]) if 2 * len(drawn) < len(inputs.token_ids) else None


def _lay_out(
    decodes: list[Sequence], runs: list[_Run], short_runs: int, tile_size: int, vocab_size: int
) -> tuple[Inputs, list[int]]:
    count = len(decodes)
    total = count + sum(len(run.token_ids) for run in runs)
    token_ids, positions, rows, slots = np.empty((4, total), dtype=np.int32)
    # A decode's own draw is already counted as unread, so more than one means that its input is too.
    token_ids[:count] = [LAST_DRAWN if sequence.unread > 1 else sequence.tokens[-1] for sequence in decodes]
    positions[:count] = [sequence.computed - 1 for sequence in decodes]
    rows[:count] = [sequence.row for sequence in decodes]
    slots[:count] = [sequence.job.lora_slot for sequence in decodes]

    inputs = Inputs(token_ids, positions, rows, count, [], [], None)
    firsts, virtual_rows = [], 0
    for index, (job, row, start, ids) in enumerate(runs):
        first, count = count, count + len(ids)
        firsts.append(first)
        token_ids[first:count], rows[first:count], slots[first:count] = ids, row, job.lora_slot
        positions[first:count] = np.arange(start, start + len(ids))
        if job.table is not None and (virtual := int((ids >= vocab_size).sum())):
            token_ids[first : first + virtual] += virtual_rows - start
            inputs.virtual.append(job.table[start : start + virtual])
            virtual_rows += virtual
        for span in job.spans.within(start, start + len(ids)) if job.spans else ():
            low, high = max(span.start, start), min(span.stop, start + len(ids))
            token_ids[first + low - start : first + high - start] = vocab_size + virtual_rows + np.arange(high - low)
            inputs.virtual.append(job.picture_rows[span.picture][span.first_row + low - span.start :][: high - low])
            virtual_rows += high - low
        if index < short_runs:
            inputs.decodes = count
        else:
            inputs.tiles += [(tile, min(tile_size, count - tile)) for tile in range(first, count, tile_size)]
    if total and slots.max() > NO_LORA:
        inputs.lora_slots = slots
    return inputs, firsts
