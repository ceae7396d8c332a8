"""Layers that attend to all earlier tokens: pages for the whole sequence, shared until they are written."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from model_executors.native.cache.groups.base import SequenceGroup
from model_executors.native.cache.prefix_keys import prefix_keys
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.native.scheduling.step import Step


@dataclass(slots=True)
class Holding:
    """One sequence's pages, by column."""

    pages: list[int] = field(default_factory=list)
    # How many leading ones were offered for reuse, and how many the device's tables have.
    published: int = 0
    mapped: int = 0


class FullGroup(SequenceGroup):
    @cached_property
    def _holdings(self) -> dict[Sequence, Holding]:
        return defaultdict(Holding)

    def sequence_blocks(self, length: int) -> int:
        return self._pages_for(length) * self.page_blocks

    def most_blocks(self, job: Job, length: int, found: list[int]) -> int:
        shared = job.prompt_len // self._page_size
        copy_in_passing = job.width > 1
        own = self._pages_for(length) - shared + copy_in_passing
        return (shared + job.width * own - self._held_by_others(found)) * self.page_blocks

    def longest_hit(self, job: Job, tokens: int) -> int:
        return len(self._published(job, range(tokens // self._page_size))) * self._page_size

    def find(self, job: Job, tokens: int) -> list[int]:
        return self._published(job, range(tokens // self._page_size))

    def admit(self, job: Job, found: list[int], step: Step) -> None:
        self._holdings[job.sequences[0]] = Holding(found, len(found))

    def missing(self, sequence: Sequence, tokens: int) -> int:
        pages = self._holdings[sequence].pages
        new = max(0, self._pages_for(sequence.computed + tokens) - len(pages))
        return (new + self._must_copy(sequence, pages)) * self.page_blocks

    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        holding, pool, size = self._holdings[sequence], self._pool, self.page_blocks
        pages = holding.pages
        if self._must_copy(sequence, pages):
            column = sequence.computed // self._page_size
            shared, pages[column] = pages[column], pool.take(size)
            step.copy(pool.blocks(shared, size), pool.blocks(pages[column], size))
            pool.release([shared], size)
            holding.mapped = min(holding.mapped, column)
        while len(pages) * self._page_size < sequence.computed + tokens:
            pages.append(pool.take(size))
        if holding.mapped < len(pages):
            self._map(sequence.row, holding.mapped, pages[holding.mapped :], step)
            holding.mapped = len(pages)

    def publish(self, sequence: Sequence, tokens: int) -> None:
        holding, columns = self._holdings[sequence], tokens // self._page_size
        if columns > holding.published:
            keys = prefix_keys(sequence, range(holding.published, columns), self._page_size)
            self._pool.publish(holding.pages[holding.published : columns], self._tagged(keys))
            holding.published = columns

    def fork(self, parent: Sequence, child: Sequence) -> None:
        holding = self._holdings[parent]
        self._pool.share(holding.pages)
        self._holdings[child] = Holding(holding.pages[:], holding.published)

    def follow(self, parent: Sequence, heir: Sequence) -> None:
        theirs, own = self._holdings[parent], self._holdings[heir]
        columns = slice(parent.job.prompt_len // self._page_size, (len(parent.tokens) - 1) // self._page_size)
        if (shared := theirs.pages[columns]) != own.pages[columns]:
            self._pool.share(shared)
            self._pool.release(own.pages[columns], self.page_blocks)
            own.pages[columns] = shared
        own.published = theirs.published

    def release(self, sequence: Sequence) -> None:
        if holding := self._holdings.pop(sequence, None):
            self._pool.release(holding.pages, self.page_blocks)

    def _published(self, job: Job, columns: range) -> list[int]:
        """The pages of these columns of the job's first sequence, up to the first that is not in the cache."""
        return self._pool.find(self._tagged(prefix_keys(job.sequences[0], columns, self._page_size)))

    def _must_copy(self, sequence: Sequence, pages: list[int]) -> bool:
        column, offset = divmod(sequence.computed, self._page_size)
        return offset > 0 and self._pool.holders(pages[column]) > 1
