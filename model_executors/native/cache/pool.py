"""The one budget of all cache groups: equal blocks of memory, handed out as reference-counted pages."""

from collections import OrderedDict
from collections.abc import Iterable

from model_executors.native.kernels.batch import PADDING_PAGE
from model_executors.native.scheduling.step import Transfers


class PagePool:
    """A page is one or more blocks, and goes by the number of its first. They need not be neighbours, so any free
    block serves any group, and pages of unequal sizes leave no gaps.

    A page published under a key can be found again after its release, until the pool needs its space. The calls
    that concern a host tier do nothing here: see `TieredPool`.
    """

    def __init__(self, total: int) -> None:
        # Both count blocks.
        self.total = self.free = total
        self._holders = [0] * (total + 1)
        self._blank = list(range(total, PADDING_PAGE, -1))
        self._further_blocks: dict[int, list[int]] = {}
        # The sizes of pages that are released but still published, least recently used first.
        self._idle: OrderedDict[int, int] = OrderedDict()
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def used_blocks(self) -> int:
        """Held, or released and still published."""
        return self.total - len(self._blank)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def blocks(self, page: int, size: int) -> list[int]:
        return [page, *self._further_blocks[page]] if size > 1 and page != PADDING_PAGE else [page] * size

    def take(self, size: int) -> int:
        """A page of `size` blocks."""
        blank = self._blank
        while len(blank) < size:
            self._evict()
        page = blank.pop()
        if size > 1:
            self._further_blocks[page] = blank[1 - size :]
            del blank[1 - size :]
        self._holders[page] = 1
        self.free -= size
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != PADDING_PAGE:
                self.free -= self._idle.pop(page, 0)
                self._holders[page] += 1

    def release(self, pages: list[int], size: int) -> None:
        holders = self._holders
        # Backwards, so that the end of a prefix is evicted before its beginning.
        for page in reversed(pages):
            if page == PADDING_PAGE:
                continue
            holders[page] -= 1
            if holders[page]:
                continue
            self.free += size
            if page in self._key_by_page:
                self._idle[page] = size
            else:
                self._blank.append(page)
                self._blank += self._further_blocks.pop(page, ())

    def publish(self, pages: Iterable[int], keys: Iterable[bytes]) -> None:
        page_by_key, key_by_page = self._page_by_key, self._key_by_page
        for page, key in zip(pages, keys, strict=True):
            if page != PADDING_PAGE and page not in key_by_page and key not in page_by_key:
                page_by_key[key] = page
                key_by_page[page] = key

    def is_published(self, page: int) -> bool:
        return page in self._key_by_page

    def withdraw(self, key: bytes) -> None:
        """Make a published page blank, unless it is gone or in use."""
        if (page := self._page_by_key.get(key, PADDING_PAGE)) in self._idle:
            del self._idle[page]
            self._erase(page)

    def evict_all(self) -> None:
        assert self.free == self.total, "pages are in use"
        while self._idle:
            self._evict()

    def forget(self) -> None:
        """Withdraw everything."""
        assert self.free == self.total, "pages are in use"
        while self._idle:
            self._erase(self._idle.popitem()[0])

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest leading run of published keys."""
        pages = []
        for key in keys:
            page = self._page_by_key.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def restore(self, pages: list[int], size: int) -> list[int]:
        """Pages that were found and then shared, with a page of the device in place of each of the host's."""
        return pages

    def arrival(self, pages: Iterable[int]) -> int:
        """The transfer after which these pages can be read, or 0."""
        return 0

    def has_arrived(self, transfer: int) -> bool:
        return True

    def wait_for(self, transfer: int) -> None:
        """Have the next step wait for a transfer, on the device."""

    def set_provisional(self, key: bytes, provisional: bool) -> None:
        """A page that is likely to be withdrawn soon is not worth a transfer."""

    def transfers(self) -> Transfers | None:
        """Call this once a step is planned, and launch them with it."""
        return None

    def _evict(self) -> None:
        self._erase(self._idle.popitem(last=False)[0])

    def _erase(self, page: int) -> None:
        del self._page_by_key[self._key_by_page.pop(page)]
        self._blank.append(page)
        self._blank += self._further_blocks.pop(page, ())
