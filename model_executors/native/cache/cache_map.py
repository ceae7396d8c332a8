"""Gives pages to sequences: growth, copy-on-write, prefix reuse and the attention window."""

from typing import NamedTuple

from model_executors.native.cache.pool import PagePool
from model_executors.native.cache.prefix_keys import prefix_keys, source_keys
from model_executors.native.kernels.batch import PADDING_PAGE
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.native.scheduling.step import PageRun, Step


class Reusable(NamedTuple):
    """Pages that already hold what a job would compute."""

    prefix: list[int]
    source: list[int]


class CacheMap:
    def __init__(self, pages: int, page_size: int, *, reuse: bool, window: int | None = None, sinks: int = 0) -> None:
        self.pool = PagePool(pages)
        self.page_size = page_size
        self.window = window
        self._reuse = reuse
        self._sink_pages = self.pages_for(sinks)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def most_pages(self, job: Job, length: int) -> int:
        """The most that the job holds at any moment until its sequences are `length` long."""
        pages = self.pages_for(length)
        copy_in_passing = int(job.width > 1)
        shared = job.prompt_len // self.page_size
        held = shared + job.width * (pages - shared + copy_in_passing)
        if self.window is not None:
            held = min(held, job.width * (self.windowed_pages(self.window) + copy_in_passing))
        return held + self.pages_for(job.source_len)

    def windowed_pages(self, window: int) -> int:
        """The sinks, the window and a chunk as long again, each of which may straddle a page."""
        return self._sink_pages + 2 * (self.pages_for(window) + 1)

    def reusable(self, job: Job) -> Reusable:
        if not self._reuse:
            return Reusable([], [])
        first = job.sequences[0]
        known = len(first.tokens) if len(job.sequences) == 1 else job.prompt_len
        if job.scores_prompt and job.scored_prompt_len < job.prompt_len:
            known = job.scored_prompt_len + 1
        # The last token is always computed, since its logits are needed.
        prefix = self.pool.find(prefix_keys(first, (known - 1) // self.page_size, self.page_size))
        for column in self._outside_window(len(prefix) * self.page_size):
            prefix[column] = PADDING_PAGE
        count = self.pages_for(job.source_len)
        source = self.pool.find(source_keys(job, count)) if count else []
        return Reusable(prefix, source if len(source) == count else [])

    def admit(self, job: Job, reusable: Reusable, step: Step) -> None:
        first = job.sequences[0]
        self.pool.share(reusable.prefix + reusable.source)
        first.pages = reusable.prefix
        first.published = len(first.pages)
        first.computed = len(first.pages) * self.page_size
        if not job.source_len:
            return
        step.sourced.append(job)
        job.source_pages = reusable.source
        if not job.source_pages:
            step.encoded.append(job)
            job.source_pages = [self.pool.take() for _ in range(self.pages_for(job.source_len))]
            if self._reuse:
                for page, key in zip(job.source_pages, source_keys(job, len(job.source_pages)), strict=True):
                    self.pool.publish(page, key)

    def leave_window(self, sequence: Sequence) -> None:
        """Release the pages that no coming token attends to."""
        pages = sequence.pages
        for column in reversed(self._outside_window(sequence.computed)):
            if pages[column] == PADDING_PAGE:
                break
            self.pool.release([pages[column]])
            pages[column] = PADDING_PAGE

    def missing(self, sequence: Sequence, tokens: int) -> int:
        """The free pages that `grow` may take."""
        return max(0, self.pages_for(sequence.computed + tokens) - len(sequence.pages)) + self._must_copy(sequence)

    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        """Make the next `tokens` positions the sequence's own to write."""
        pages = sequence.pages
        if self._must_copy(sequence):
            column = sequence.computed // self.page_size
            shared, pages[column] = pages[column], self.pool.take()
            step.page_copies.append((shared, pages[column]))
            self.pool.release([shared])
            sequence.mapped = min(sequence.mapped, column)
        for _ in range(self.pages_for(sequence.computed + tokens) - len(pages)):
            pages.append(self.pool.take())
        if sequence.mapped < len(pages):
            step.page_runs.append(PageRun(sequence.row, sequence.mapped, pages[sequence.mapped :]))
            sequence.mapped = len(pages)

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offer the full pages among the first `tokens` for reuse."""
        full = tokens // self.page_size
        if self._reuse and full > sequence.published:
            keys = prefix_keys(sequence, full, self.page_size)
            for column in range(sequence.published, full):
                self.pool.publish(sequence.pages[column], keys[column])
            sequence.published = full

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self.pool.share(parent.pages)
        child.pages = parent.pages[:]
        child.computed, child.published, child.mapped = parent.computed, parent.published, 0

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.computed = sequence.mapped = sequence.published = 0

    def release_source(self, job: Job) -> None:
        self.pool.release(job.source_pages)
        job.source_pages = []

    def _outside_window(self, position: int) -> range:
        return range(self._sink_pages, (position - self.window + 1) // self.page_size if self.window else 0)

    def _must_copy(self, sequence: Sequence) -> bool:
        column, offset = divmod(sequence.computed, self.page_size)
        return offset > 0 and self.pool.holders(sequence.pages[column]) > 1
