"""The host tier's bookkeeping: which pages leave the device for host memory, and which come back. No tensors."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from model_executors.native.cache.pool import PagePool
from model_executors.native.scheduling.step import Transfer, Transfers

# The pages that are next to be evicted are offloaded ahead of time, so that no step waits for that. They lie in both
# tiers, and take at most one part in this many of the host's.
_AHEAD_PARTS = 4
# A step's transfers are numbered in the order in which they run.
_EVICTED, _RESTORED, _AHEAD = 1, 2, 3


class HostTier(NamedTuple):
    blocks: int
    # The number of the latest transfer that has ended.
    finished: Callable[[], int]


class TieredPool(PagePool):
    """An evicted page goes on under its key in `host`. `find` gives it as the negative of its number there.

    Transfers run one after another, so they cannot race each other. Steps run beside them, and wait for a
    page's latest transfer before they read what it brings or overwrite what it takes away.
    """

    def __init__(self, total: int, tier: HostTier) -> None:
        super().__init__(total)
        self.host = PagePool(tier.blocks)
        self.offloaded_blocks = self.restored_blocks = 0
        self._finished = tier.finished
        # The idle pages that have not been offloaded yet, which are the end of `_idle`.
        self._unsaved: OrderedDict[int, int] = OrderedDict()
        self._unsaved_blocks = 0
        self._provisional: set[bytes] = set()
        self._latest_transfer: dict[int, int] = {}
        self._numbered = self._awaited = self._last_awaited = 0
        # Since the last `transfers`: pages that no launched step has written, and each target block's source.
        self._unwritten: set[int] = set()
        self._evicted: dict[int, int] = {}
        self._restored: dict[int, int] = {}
        # Host pages stay held until the transfer that reads them has its place in the order.
        self._sources: list[tuple[int, int]] = []

    def holders(self, page: int) -> int:
        return self._holders[page] if page > 0 else 0

    def take(self, size: int) -> int:
        self._unwritten.add(page := super().take(size))
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page < 0:
                self.host.share([-page])
            elif page:
                self.free -= self._idle.pop(page, 0)
                self._unsaved_blocks -= self._unsaved.pop(page, 0)
                self._holders[page] += 1

    def release(self, pages: list[int], size: int) -> None:
        super().release(pages, size)
        for page in reversed(pages):
            if page in self._idle:
                self._unsaved[page] = size
                self._unsaved_blocks += size

    def find(self, keys: Iterable[bytes]) -> list[int]:
        pages, on_device, on_host = [], self._page_by_key, self.host._page_by_key
        for key in keys:
            if not (page := on_device.get(key) or -on_host.get(key, 0)):
                break
            pages.append(page)
        return pages

    def restore(self, pages: list[int], size: int) -> list[int]:
        return [page if page >= 0 else self._restore(-page, size) for page in pages]

    def arrival(self, pages: Iterable[int]) -> int:
        return max((self._latest_transfer.get(page, 0) for page in pages), default=0)

    def has_arrived(self, transfer: int) -> bool:
        if ended := transfer <= self._finished():
            # Another rank's may not have.
            self.wait_for(transfer)
        return ended

    def wait_for(self, transfer: int) -> None:
        self._awaited = max(self._awaited, transfer)

    def set_provisional(self, key: bytes, provisional: bool) -> None:
        if provisional:
            self._provisional.add(key)
            return
        self._provisional.discard(key)
        if size := self._idle.get(page := self._page_by_key.get(key, 0)):
            self.share([page])
            self.release([page], size)

    def transfers(self) -> Transfers | None:
        self._release_sources()
        ahead: dict[int, int] = {}
        while self._unsaved and self.free - self._unsaved_blocks < self.host.total // _AHEAD_PARTS:
            if (page := next(iter(self._unsaved))) in self._unwritten:
                break
            self._unsaved_blocks -= (size := self._unsaved.pop(page))
            self._offload(page, size, ahead, _AHEAD)
        self._unwritten.clear()
        if not (self._evicted or self._restored or ahead or self._awaited > self._last_awaited):
            return None
        evicted, restored, first = self._evicted, self._restored, self._numbered
        self._evicted, self._restored, self._numbered, self._last_awaited = {}, {}, first + _AHEAD, self._awaited
        return Transfers(
            Transfer(first + _EVICTED, [*evicted.values()], [*evicted]),
            Transfer(first + _RESTORED, [*restored], [*restored.values()]),
            Transfer(first + _AHEAD, [*ahead.values()], [*ahead]),
            self._awaited,
        )

    def forget(self) -> None:
        super().forget()
        self._release_sources()
        self._evicted, self._restored = {}, {}
        self.host.forget()

    def _restore(self, source: int, size: int) -> int:
        page = self.take(size)
        self.publish([page], [self.host._key_by_page[source]])
        self._restored.update(zip(self.blocks(page, size), self.host.blocks(source, size), strict=True))
        self._latest_transfer[page] = self._numbered + _RESTORED
        self._sources.append((source, size))
        self.restored_blocks += size
        return page

    def _release_sources(self) -> None:
        while self._sources:
            source, size = self._sources.pop()
            self.host.release([source], size)

    def _offload(self, page: int, size: int, sources: dict[int, int], number: int) -> None:
        host, key = self.host, self._key_by_page[page]
        if copy := host.find([key]):
            host.share(copy)
        elif host.free < size or key in self._provisional:
            return
        else:
            host.publish(copy := [host.take(size)], [key])
            sources.update(zip(host.blocks(copy[0], size), self.blocks(page, size), strict=True))
            self._latest_transfer[page] = self._numbered + number
            self.offloaded_blocks += size
        host.release(copy, size)

    def _evict(self) -> None:
        page, size = next(iter(self._idle.items()))
        if page not in self._unwritten:
            self._offload(page, size, self._evicted, _EVICTED)
        super()._evict()

    def _erase(self, page: int) -> None:
        self.wait_for(self._latest_transfer.pop(page, 0))
        self._unsaved_blocks -= self._unsaved.pop(page, 0)
        super()._erase(page)


def open_pool(blocks: int, tier: HostTier | None) -> PagePool:
    return TieredPool(blocks, tier) if tier else PagePool(blocks)
