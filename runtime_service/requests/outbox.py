"""The deltas that one call has yet to send."""

import asyncio
import time
from collections.abc import Callable

from runtime_service.requests.outputs import Delta

# A reader gets this long to take a burst, however large.
_GRACE_SECONDS = 5.0


class Outbox:
    """Filled without waiting, and emptied whole, so that a busy reader gets fewer and fuller messages."""

    def __init__(self, max_bytes: int, on_overflow: Callable[[], None]) -> None:
        self.deltas: list[Delta] = []
        # Rises with each `take`. Until then, a delta that was put may still grow.
        self.batch_number = 0
        self._bytes = 0
        self._max_bytes = max_bytes
        self._on_overflow: Callable[[], None] | None = on_overflow
        self._filled = asyncio.Event()
        self._full_since: float | None = None

    def put(self, delta: Delta) -> None:
        if self._on_overflow is None:
            return
        if not self.deltas:
            self._filled.set()
        self.deltas.append(delta)

    def charge(self, size: int) -> None:
        """Count the memory of what was just added."""
        self._bytes += size
        if self._bytes > self._max_bytes and self._on_overflow:
            self._full_since = self._full_since or time.monotonic()
            if time.monotonic() - self._full_since > _GRACE_SECONDS:
                self._on_overflow()

    def close(self) -> None:
        """Drop all that is here or still comes, now and not at some later garbage collection."""
        self._on_overflow = None
        self._empty()
        self.wake()

    def wake(self) -> None:
        self._filled.set()

    async def take(self) -> list[Delta]:
        """Waits for deltas, or for `wake`."""
        await self._filled.wait()
        self._filled.clear()
        return self._empty()

    def _empty(self) -> list[Delta]:
        deltas, self.deltas, self._bytes, self._full_since = self.deltas, [], 0, None
        self.batch_number += 1
        return deltas
