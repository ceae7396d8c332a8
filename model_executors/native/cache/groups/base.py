"""What the scheduler asks of a cache group."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from model_executors.native.cache.pool import PagePool
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.native.scheduling.step import PageRun, Step


class Retention(NamedTuple):
    """Which tokens a layer keeps. Layers with the same retention form a group."""

    kind: type[CacheGroup]
    window: int | None = None
    sinks: int = 0


class CacheGroup(ABC):
    """Holds the pages of one group's layers. Amounts of memory are in the pool's blocks.

    A page is one block for each of `tables`, the device's page tables that this group writes.
    """

    # Whether its pages hold the encoder's source, in which case none of the calls for a sequence reach it.
    holds_source: ClassVar[bool] = False

    def __init__(self, retention: Retention, tables: range, pool: PagePool, page_size: int, reuse: bool) -> None:
        self.retention = retention
        self.page_blocks = len(tables)
        self._tables = tables
        self._pool = pool
        self._page_size = page_size
        self._reuse = reuse
        # Tells this group's pages from another's for the same tokens.
        self._tag = b"%d " % tables.start

    @abstractmethod
    def most_blocks(self, job: Job, length: int, found: list[int]) -> int:
        """The most that the job holds until its sequences are `length` long, less what others hold of `found`."""

    def longest_hit(self, job: Job, tokens: int) -> int:
        """The longest prefix, of at most `tokens`, that the job could skip as far as this group is concerned."""
        return tokens

    @abstractmethod
    def find(self, job: Job, tokens: int) -> list[int]:
        """The pages that the job starts with if it skips `tokens`, a length that `longest_hit` gave."""

    @abstractmethod
    def admit(self, job: Job, found: list[int], step: Step) -> None:
        """Give the job what `find` found, of which it already counts as a holder."""

    @abstractmethod
    def vacate(self, job: Job) -> None:
        """Release all that the job holds."""

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _held_by_others(self, pages: list[int]) -> int:
        return sum(self._pool.holders(page) > 0 for page in pages)

    def _tagged(self, keys: Iterable[bytes]) -> Iterable[bytes]:
        return map(self._tag.__add__, keys)

    def _map(self, row: int, first: int, pages: list[int], step: Step) -> None:
        """Have the step write `pages` into a row of the tables, from column `first`."""
        if self.page_blocks == 1:
            step.page_runs.append(PageRun(self._tables.start, row, first, pages))
            return
        by_table = zip(*(self._pool.blocks(page, self.page_blocks) for page in pages), strict=True)
        for table, blocks in zip(self._tables, by_table, strict=True):
            step.page_runs.append(PageRun(table, row, first, list(blocks)))


class SequenceGroup(CacheGroup):
    """A group that follows each sequence as it grows."""

    @abstractmethod
    def sequence_blocks(self, length: int) -> int:
        """The most that one sequence holds between steps until it is `length` long."""

    def slack(self, start: int, end: int) -> int:
        """What computing these positions in one step holds beyond `sequence_blocks`, until the next `trim`."""
        return 0

    def trim(self, sequence: Sequence) -> None:
        """Release what no coming token reads."""

    @abstractmethod
    def missing(self, sequence: Sequence, tokens: int) -> int:
        """The free blocks that `grow` may take."""

    @abstractmethod
    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        """Make the next `tokens` positions the sequence's own to write."""

    @abstractmethod
    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offer what it holds of the first `tokens` for reuse."""

    @abstractmethod
    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Let `child` go on from where `parent` is."""

    def follow(self, parent: Sequence, heir: Sequence) -> None:
        """Record that the device has let `heir` go on from `parent`'s last token (`KvCache.move_beams`)."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Release all that the sequence holds, which may be nothing."""

    def vacate(self, job: Job) -> None:
        for sequence in job.sequences:
            self.release(sequence)
