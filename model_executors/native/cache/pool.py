"""Reference-counted pages of the KV cache."""

from collections import OrderedDict
from collections.abc import Iterable

from model_executors.native.kernels.batch import PADDING_PAGE


class PagePool:
    """A page published under a key can be found again after its release, until the pool needs its space."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * (total + 1)
        self._blank = list(range(total, PADDING_PAGE, -1))
        # Released but still published, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != PADDING_PAGE:
                self._idle.pop(page, None)
                self._holders[page] += 1

    def release(self, pages: list[int]) -> None:
        # Backwards, so that the end of a prefix is evicted before its beginning.
        for page in reversed(pages):
            if page == PADDING_PAGE:
                continue
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        if page != PADDING_PAGE and page not in self._key_by_page and key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest leading run of published keys."""
        pages = []
        for key in keys:
            page = self._page_by_key.get(key)
            if page is None:
                break
            pages.append(page)
        return pages
