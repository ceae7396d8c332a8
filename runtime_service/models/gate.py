"""Counts the calls that need a model awake, and makes new ones wait while it is not."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from service_core.failure import Failure


class Gate:
    def __init__(self) -> None:
        self.inside = 0
        self.last_use = time.monotonic()
        # Called when a call begins to wait, and when the last one leaves.
        self.on_change: Callable[[], None] = lambda: None
        self._open = True
        # In order of arrival.
        self._waiters: dict[asyncio.Future[None], None] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def enter(self) -> contextlib.ExitStack:
        """Closing the result leaves. One who enters again before leaving may wait for ever."""
        if self._open:
            self.inside += 1
        else:
            await self._wait()
        entry = contextlib.ExitStack()
        entry.callback(self._leave)
        return entry

    def close(self) -> None:
        self._open = False

    def open(self) -> None:
        """Those who waited are inside at once, so that closing again cannot keep them out."""
        self._open = True
        for waiter in self._take_waiters():
            self.inside += 1
            waiter.set_result(None)

    def refuse(self, failure: Failure) -> None:
        """Fail those who wait now."""
        for waiter in self._take_waiters():
            waiter.set_exception(failure.error())

    async def _wait(self) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        self.on_change()
        try:
            await waiter
        except asyncio.CancelledError:
            self._waiters.pop(waiter, None)
            if not waiter.cancelled() and not waiter.exception():
                self._leave()
            raise

    def _take_waiters(self) -> list["asyncio.Future[None]"]:
        waiters, self._waiters = self._waiters, {}
        return [waiter for waiter in waiters if not waiter.cancelled()]

    def _leave(self) -> None:
        self.inside -= 1
        if not self.inside:
            self.last_use = time.monotonic()
            self.on_change()
