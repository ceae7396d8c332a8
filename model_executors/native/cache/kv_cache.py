"""The cache on the device: one block of memory for all groups, and their page tables."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import accumulate

import numpy as np
import torch

from model_executors.native.cache.host_cache import HostCache
from model_executors.native.cache.layout import CacheLayout
from model_executors.native.cache.needs import CacheNeed, StateNeed
from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.protocol import Pages
from model_executors.native.kernels.recurrence import NO_DRAFT, States
from model_executors.native.kernels.transfer import upload
from model_executors.native.scheduling.step import SOURCE_LENS, PageRun, Transfers

# Tables begin on 16 bytes, since Triton compiles a kernel again for any other alignment.
_ALIGNMENT = 4
# Copies pass through this much working memory at a time.
_COPIED_BYTES = 2**28


class KvCache:
    """Every tensor stays where it is and only its content changes, so graphs can hold them."""

    def __init__(
        self,
        layout: CacheLayout,
        blocks: int,
        rows: int,
        columns: list[int],
        device: torch.device,
        host_blocks: int = 0,
    ) -> None:
        """Padding has a block and a row beyond these. `columns` are the tables' widths."""
        self.page_size = layout.page_size
        self.memory = torch.zeros(layout.lanes, blocks + 1, layout.lane_bytes, dtype=torch.uint8, device=device)
        self.host = HostCache(self._words, host_blocks) if host_blocks else None
        sizes = [(rows + 1) * width for width in columns]
        self._columns = columns
        self._starts = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
        # One buffer, so that a step updates all tables with one copy.
        self._entries = torch.zeros(self._starts[-1], dtype=torch.int32, device=device)
        self._tables = [
            self._entries[start : start + size].view(rows + 1, width)
            for start, size, width in zip(self._starts, sizes, columns, strict=False)
        ]
        self.source_lens = self._tables[SOURCE_LENS].view(-1)
        self.first_drafts = self._tables[layout.state_table][:, 0] if layout.state_blocks else None
        growing = (tables for retention, tables in layout.groups.items() if not retention.kind.holds_source)
        self._token_tables = [self._tables[table] for tables in growing for table in tables]
        self._state_tables = [self._tables[layout.state_table][:, 1:]] if layout.state_blocks else []
        self._views = {}
        for need, (table, lane, offset) in layout.places.items():
            own = self.memory[lane : lane + need.vectors, :, offset : offset + layout.page_size * need.vector_bytes]
            self._views[need] = own.view(need.dtype).unflatten(2, (layout.page_size, need.size)), self._tables[table]
        self._states = {
            need: States(self.memory.view(torch.float32).unflatten(2, (-1, need.size)), self._tables[-1], first)
            for need, first in layout.state_places.items()
        }

    @classmethod
    def reserved(cls, layout: CacheLayout, rows: int, tokens: int, source_tokens: int, device: torch.device) -> KvCache:
        """For running a model without a scheduler: each row from 1 on owns scattered pages for that many tokens."""
        columns = layout.table_columns(tokens, source_tokens)
        widths = columns[SOURCE_LENS + 1 :]
        cache = cls(layout, rows * sum(widths), rows, columns, device)
        blocks = 1 + torch.randperm(rows * sum(widths), generator=torch.Generator().manual_seed(0)).view(rows, -1)
        for table, own in zip(cache._tables[SOURCE_LENS + 1 :], blocks.split(widths, 1), strict=True):
            table[1:].copy_(own)
        cache.source_lens[1:] = source_tokens
        if layout.state_blocks:
            cache._tables[layout.state_table][:, 0] = NO_DRAFT
        return cache

    def pages(self, need: CacheNeed, scale: float = 1.0) -> Pages:
        return Pages(*self._views[need], scale)

    def states(self, need: StateNeed) -> States:
        return self._states[need]

    def copy_blocks(self, copies: list[tuple[int, int]], transfers: Transfers | None = None) -> None:
        """Every source is read before any target is written."""
        with self.host.around(transfers) if self.host and transfers else nullcontext():
            if copies:
                source, target = upload(np.transpose(copies).copy(), self.memory.device)
                for lanes in self._words.split(max(1, _COPIED_BYTES // (len(copies) * self.memory.shape[2]))):
                    lanes[:, target] = lanes[:, source]

    def move_beams(self, moves: torch.Tensor, last_position: int) -> None:
        """`moves` are rows, the rows that they go on from, and the position that both have just computed.

        A row keeps its own page of that position and its own state, and gets the other's content. It shares the other's
        earlier pages, which the host learns later (`SequenceGroup.follow`).
        """
        rows, parents, positions = moves
        column, width = (positions // self.page_size)[:, None], last_position // self.page_size + 1
        earlier = torch.arange(width, device=moves.device) < column
        sources = [table.index_select(0, parents) for table in self._state_tables]
        targets = [table.index_select(0, rows) for table in self._state_tables]
        for table in (table[:, :width] for table in self._token_tables):
            theirs, own = table.index_select(0, parents), table.index_select(0, rows)
            table.index_copy_(0, rows, theirs.where(earlier, own))
            sources.append(theirs.gather(1, column))
            targets.append(own.gather(1, column))
        kernels_for(moves.device).copy_blocks(
            self.memory, torch.cat(sources, 1).view(-1), torch.cat(targets, 1).view(-1)
        )

    def write_tables(self, runs: list[PageRun]) -> None:
        places: list[int] = []
        values: list[int] = []
        for table, row, first, entries in runs:
            start = self._starts[table] + row * self._columns[table] + first
            places += range(start, start + len(entries))
            values += entries
        if places:
            at, written = upload([places, values], self._entries.device)
            self._entries.index_copy_(0, at, written.int())

    @property
    def _words(self) -> torch.Tensor:
        """Indexing goes element by element, so wide ones are faster."""
        return self.memory if self.memory.shape[2] % 8 else self.memory.view(torch.int64)
