"""Layers with a sliding window: pages for the attention sinks and the window. Those between are released."""

from functools import cached_property

from model_executors.native.cache.groups.full import FullGroup
from model_executors.native.kernels.batch import PADDING_PAGE
from model_executors.native.scheduling.job import Job, Sequence


class WindowGroup(FullGroup):
    """A released page keeps its column, as `PADDING_PAGE`. The device's tables keep the old entry, which no kernel
    reads."""

    def sequence_blocks(self, length: int) -> int:
        return min(self._pages_for(length), self._most_pages) * self.page_blocks

    def most_blocks(self, job: Job, length: int, found: list[int]) -> int:
        # A sequence that outgrows the window leaves the pages that it shared behind.
        copy_in_passing = job.width > 1
        # A chunk cannot be made shorter than a picture whose tokens see each other.
        picture = self._pages_for(job.spans.whole) if job.spans else 0
        windows = (job.width * (self._most_pages + copy_in_passing) + picture) * self.page_blocks
        return min(super().most_blocks(job, length, found), windows)

    def slack(self, start: int, end: int) -> int:
        return max(0, self._pages_for(end) - len(self._behind(start)) - self._most_pages) * self.page_blocks

    def longest_hit(self, job: Job, tokens: int) -> int:
        """A hit needs only the sinks and the window before it."""
        end = tokens // self._page_size
        if (sinks := len(self._published(job, range(min(self._sink_pages, end))))) < self._sink_pages:
            return sinks * self._page_size
        while True:
            start = self._behind(end * self._page_size).stop
            gap = start + len(self._published(job, range(start, end)))
            if gap >= end:
                return end * self._page_size
            # Every prefix that ends between the gap and `end` has the gap in its window.
            end = gap

    def find(self, job: Job, tokens: int) -> list[int]:
        end, behind = tokens // self._page_size, self._behind(tokens)
        sinks = self._published(job, range(min(behind.start, end)))
        return sinks + [PADDING_PAGE] * len(behind) + self._published(job, range(behind.stop, end))

    def trim(self, sequence: Sequence) -> None:
        pages, behind = self._holdings[sequence].pages, self._behind(sequence.computed)
        first = behind.stop
        while first > behind.start and pages[first - 1] != PADDING_PAGE:
            first -= 1
        self._pool.release(pages[first : behind.stop], self.page_blocks)
        pages[first : behind.stop] = [PADDING_PAGE] * (behind.stop - first)

    @cached_property
    def _sink_pages(self) -> int:
        return self._pages_for(self.retention.sinks)

    @cached_property
    def _window_pages(self) -> int:
        """How many pages back the first token of a page sees."""
        assert self.retention.window is not None
        return self._pages_for(self.retention.window - 1)

    @cached_property
    def _most_pages(self) -> int:
        return self._sink_pages + self._window_pages + 1

    def _behind(self, position: int) -> range:
        """The columns that no token reads from the page of `position` on."""
        return range(self._sink_pages, max(self._sink_pages, position // self._page_size - self._window_pages))
