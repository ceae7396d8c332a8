"""Which pages of a drafter's own cache each sequence holds.

A drafter's entry p is made from token p + 1, so a page's key covers that token. A sequence can take up drafts in the
middle: its entries then begin at `origin`, and the drafter sees nothing earlier.
"""

from dataclasses import dataclass, field

from model_executors.native.cache.layout import CacheLayout
from model_executors.native.cache.prefix_keys import prefix_keys
from model_executors.native.cache.tiered_pool import HostTier, open_pool
from model_executors.native.scheduling.job import Sequence
from model_executors.native.scheduling.step import SOURCE_LENS, PageRun


@dataclass(slots=True)
class Holding:
    # The entry in the first place of the first page.
    origin: int
    # The end of what launched steps write. Entries of refused drafts are among that.
    written: int
    pages: list[int] = field(default_factory=list)
    # How many leading pages the device's tables have, and how many were offered for reuse; None if none may be.
    mapped: int = 0
    published: int | None = None


class DraftPages:
    """A pool apart from the target's, so that drafts never cost a preemption. Layers with windows keep all pages."""

    def __init__(
        self, layout: CacheLayout, pages: int, first_entry: int, *, reuse: bool, host: HostTier | None = None
    ) -> None:
        self.pool = open_pool(pages * layout.page_blocks, host)
        self.holdings: dict[Sequence, Holding] = {}
        self._page_size, self._page_blocks = layout.page_size, layout.page_blocks
        self._first_entry = first_entry
        self._reuse = reuse
        self._runs: list[PageRun] = []

    def cached_tokens(self, sequence: Sequence, most: int) -> int:
        return len(self._find(sequence, most)) * self._page_size

    def has_room(self, entries: int) -> bool:
        return -(-entries // self._page_size) * self._page_blocks <= self.pool.free

    def begin_whole(self, sequence: Sequence, cached_tokens: int) -> None:
        self.pool.share(pages := self._find(sequence, cached_tokens))
        pages = self.pool.restore(pages, self._page_blocks)
        # They are far fewer bytes than the target's, so the drafter's next pass just waits for them.
        self.pool.wait_for(self.pool.arrival(pages))
        first = self._first_entry
        self.holdings[sequence] = Holding(first, first + cached_tokens, pages, 0, len(pages) if self._reuse else None)

    def begin_at(self, sequence: Sequence, origin: int) -> None:
        self.holdings[sequence] = Holding(origin, origin)

    def grow(self, sequence: Sequence, end: int) -> bool:
        holding, size = self.holdings[sequence], self._page_blocks
        pages, missing = holding.pages, end - holding.origin - len(holding.pages) * self._page_size
        if not self.has_room(missing):
            return False
        pages += [self.pool.take(size) for _ in range(0, missing, self._page_size)]
        by_table = zip(*(self.pool.blocks(page, size) for page in pages[holding.mapped :]), strict=True)
        for table, blocks in enumerate(by_table, SOURCE_LENS + 1):
            self._runs.append(PageRun(table, sequence.row, holding.mapped, list(blocks)))
        holding.mapped = len(pages)
        return True

    def take_runs(self) -> list[PageRun]:
        """What `grow` has to write into the device's tables."""
        runs, self._runs = self._runs, []
        return runs

    def settled(self, sequence: Sequence) -> int:
        """The end of the entries that no later step writes again."""
        return min(self.holdings[sequence].written, len(sequence.tokens) - 1)

    def publish(self, sequence: Sequence) -> None:
        holding = self.holdings[sequence]
        full = (self.settled(sequence) - holding.origin) // self._page_size
        if holding.published is not None and full > holding.published:
            columns = range(holding.published, full)
            self.pool.publish(holding.pages[columns.start : full], self._keys(sequence, columns))
            holding.published = full

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.pool.release(self.holdings.pop(sequence).pages, self._page_blocks)

    def _find(self, sequence: Sequence, tokens: int) -> list[int]:
        """As many as the device has room for, since some may be in the host tier."""
        pages, room = self.pool.find(self._keys(sequence, range(tokens // self._page_size))), self.pool.free
        for count, page in enumerate(pages):
            if not self.pool.holders(page) and (room := room - self._page_blocks) < 0:
                return pages[:count]
        return pages

    def _keys(self, sequence: Sequence, columns: range) -> list[bytes]:
        size, beyond = self._page_size, self._first_entry + 1
        keys = zip(((column + 1) * size for column in columns), prefix_keys(sequence, columns, size), strict=True)
        return [key + sequence.tokens[end : end + beyond].tobytes() for end, key in keys]
