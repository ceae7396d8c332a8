"""A running build's events, and the time that its stages take."""

import time

import msgspec

from builder_service.metrics import STAGE_SECONDS
from builder_service.queue.builds import Event, Record, Stage

_PULSE_SECONDS = 10


class Journal:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._last = Event(stage="fetch", time=time.time())
        self._stage_began = time.monotonic()

    @property
    def stage(self) -> Stage:
        return self._last.stage

    async def add(self, event: Event) -> None:
        if event.stage != self.stage:
            self.end_stage()
        self._last = msgspec.structs.replace(event, time=time.time())
        await self._record(self._last)

    async def log(self, message: str) -> None:
        await self.add(Event(stage=self.stage, message=message))

    async def pulse(self, now: bool = False) -> None:
        """Repeat the last progress after a silence. A write is how a worker learns that its build was taken over."""
        if now or time.time() - self._last.time > _PULSE_SECONDS:
            await self.add(msgspec.structs.replace(self._last, message=""))

    def end_stage(self) -> None:
        now = time.monotonic()
        STAGE_SECONDS.labels(self.stage).observe(now - self._stage_began)
        self._stage_began = now
