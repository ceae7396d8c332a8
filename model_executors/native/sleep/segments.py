"""The address ranges that torch's allocator has been given, with or without device memory behind them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from model_executors.native.sleep.driver import Driver

# An address and a size.
Span = tuple[int, int]


class _Saved(NamedTuple):
    address: int
    host: int
    size: int


@dataclass(slots=True)
class _Segment:
    size: int
    mapped: bool = True
    saved: list[_Saved] = field(default_factory=list)


class Segments:
    """A `MemoryError` from any method leaves all as it was."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._segments: dict[int, _Segment] = {}
        # Kept from one sleep to the next: pinning runs at a twentieth of the speed of copying.
        self._host = self.host_bytes = 0

    def __contains__(self, address: int) -> bool:
        return address in self._segments

    @property
    def unmapped_bytes(self) -> int:
        return sum(segment.size for segment in self._segments.values() if not segment.mapped)

    def allocate(self, size: int) -> int:
        size += -size % self._driver.granularity
        address = self._driver.reserve(size)
        try:
            self._driver.map(address, size)
        except MemoryError:
            self._driver.unreserve(address, size)
            raise
        self._segments[address] = _Segment(size)
        return address

    def free(self, address: int) -> None:
        segment = self._segments.pop(address)
        if segment.mapped:
            self._driver.synchronize()
            self._driver.unmap(address, segment.size)
        self._driver.unreserve(address, segment.size)

    def sleep(self, kept: Mapping[int, Sequence[Span]]) -> None:
        """`kept` has the spans whose content must return, by their segment's address. They go to the host."""
        if (needed := total_bytes(kept)) > self.host_bytes:
            self.release_host()
            self._host, self.host_bytes = self._driver.pin(needed), needed
        # Other streams may still be writing, or reading what is about to go.
        self._driver.synchronize()
        host = self._host
        for start, segment in self._segments.items():
            segment.saved = []
            for address, size in kept.get(start, ()):
                self._driver.download(host, address, size)
                segment.saved.append(_Saved(address, host, size))
                host += size
        self._unmap()

    def wake(self) -> None:
        """What was not kept is zero, since new memory may hold any bits, and masks do not stop a NaN."""
        try:
            for start, segment in self._segments.items():
                if segment.mapped:
                    continue
                # The copies so far go on meanwhile.
                self._driver.map(start, segment.size)
                segment.mapped = True
                if sum(each.size for each in segment.saved) < segment.size:
                    self._driver.zero(start, segment.size)
                for saved in segment.saved:
                    self._driver.upload(*saved)
        except MemoryError:
            self._unmap()
            raise
        self._driver.synchronize()

    def release_host(self) -> None:
        """Not while it sleeps, unless it will never wake."""
        if self.host_bytes:
            self._driver.unpin(self._host)
            self._host = self.host_bytes = 0

    def _unmap(self) -> None:
        self._driver.synchronize()
        for start, segment in self._segments.items():
            if segment.mapped:
                self._driver.unmap(start, segment.size)
                segment.mapped = False


def total_bytes(kept: Mapping[int, Sequence[Span]]) -> int:
    return sum(size for spans in kept.values() for _, size in spans)
