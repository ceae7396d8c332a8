"""Which models hold the devices' memory, which keep a copy in the host's, and who must make room for whom.

The sizes are the footprints that workers report. They are estimates, so no model is refused because of them: one that
seems too large still tries to load, once no other can make room.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable
from typing import TYPE_CHECKING

from runtime_service.models.instance import ModelInstance
from runtime_service.worker.handle import Worker

if TYPE_CHECKING:
    from runtime_service.models.sleeper import Sleeper

# A caller that sends one request after another leaves gaps, which do not make its model idle.
_IDLE_SECONDS = 0.1
# A footprint includes slack that is seldom used, so a second model may fit where the sum is this far above the device.
_OVERCOMMIT = 1.15


class Room:
    def __init__(self, awake_bytes: int | None, asleep_bytes: int, turn_seconds: float) -> None:
        """`awake_bytes` is for each device, and by default all of its memory."""
        self.turn_seconds = turn_seconds
        self.sleepers: dict[ModelInstance, Sleeper] = {}
        # Held while a model of unknown size loads, so that others of its shape need not find out by failing.
        self.first_loads = asyncio.Lock()
        self._awake_bytes = awake_bytes
        self._asleep_bytes = asleep_bytes
        # A worker keeps its host memory when it wakes, since pinning takes far longer than copying.
        self._copies: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._queues: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._changed = asyncio.Event()

    def note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def queue(self, devices: Iterable[str]) -> AsyncIterator[None]:
        """Models get a device in the order in which they asked, so none starves."""
        async with contextlib.AsyncExitStack() as held:
            for device in sorted(devices):
                await held.enter_async_context(self._queues[device])
            yield

    def holds_two(self, instance: ModelInstance) -> bool:
        """Whether its devices could have a second model of its size. True if only trying can tell."""
        footprint = instance.worker.capabilities.footprint
        most = _OVERCOMMIT * footprint.capacity
        return 2 * footprint.awake <= min(most, self._awake_bytes or most)

    def is_short_for(self, guest: Sleeper) -> bool:
        return bool(self.rivals(guest, self._lacking(guest)))

    def rivals(self, guest: Sleeper, devices: Collection[str]) -> list[Sleeper]:
        """Those that can give it memory on these devices. A new version never displaces its own model's others."""
        others = (each for each in self._others(guest) if not (guest.starting and each.name == guest.name))
        return [each for each in others if each.can_make_room and not each.devices.isdisjoint(devices)]

    async def clear_for(self, guest: Sleeper, at_least: int = 0) -> None:
        """Put others to sleep until the guest fits and `at_least` of them have gone. Call this inside `queue`."""
        most_left = len(self.rivals(guest, guest.devices)) - at_least
        while True:
            rivals = self.rivals(guest, guest.devices)
            if len(rivals) <= most_left:
                rivals = self.rivals(guest, self._lacking(guest))
            if not rivals:
                break
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _ask_to_leave(rivals))
        while sleeper := self._context_in_the_way(guest):
            await asyncio.wait([sleeper.drop()])

    def fits_host(self, sleeper: Sleeper) -> bool:
        return self._displaced_by(sleeper) is not None

    async def take_host_memory(self, sleeper: Sleeper) -> None:
        """Drop other sleepers to disk until its weights fit. `fits_host` must hold."""
        drops = [each.drop() for each in self._displaced_by(sleeper) or ()]
        self._copies.add(sleeper.instance.worker)
        if drops:
            await asyncio.wait(drops)

    def host_bytes(self, sleeper: Sleeper) -> int:
        instance = sleeper.instance
        holds = instance.has_worker and instance.asleep != "disk" and instance.worker in self._copies
        return (sleeper.footprint.host or 0) if holds else 0

    def _others(self, sleeper: Sleeper) -> list[Sleeper]:
        return [each for each in self.sleepers.values() if each is not sleeper]

    def _droppable(self, sleeper: Sleeper) -> list[Sleeper]:
        """The least recently used first."""
        return sorted((each for each in self._others(sleeper) if each.can_drop), key=_last_use)

    def _lacking(self, guest: Sleeper) -> dict[str, int]:
        """Bytes by device. Nothing is lacking for a guest whose size is not known."""
        needed, capacity = guest.footprint.awake, guest.footprint.capacity
        spare = min(capacity, self._awake_bytes or capacity) - needed
        held = {
            device: sum(each.device_bytes for each in self._others(guest) if device in each.devices)
            for device in (guest.devices if needed else ())
        }
        return {device: size - spare for device, size in held.items() if size > spare}

    def _context_in_the_way(self, guest: Sleeper) -> Sleeper | None:
        """A sleeper still holds a CUDA context. It loses that only if this lets the guest fit."""
        for device, lacking in self._lacking(guest).items():
            holders = [each for each in self._droppable(guest) if device in each.devices and each.device_bytes]
            if sum(each.device_bytes for each in holders) >= lacking:
                return holders[0]
        return None

    def _displaced_by(self, sleeper: Sleeper) -> list[Sleeper] | None:
        """Who would go to disk for its weights to stay in host memory. None if they cannot stay."""
        if (needed := sleeper.footprint.host) is None:
            return None
        excess = needed + sum(map(self.host_bytes, self._others(sleeper))) - self._asleep_bytes
        displaced = []
        for each in self._droppable(sleeper):
            if excess > 0:
                excess -= self.host_bytes(each)
                displaced.append(each)
        return displaced if excess <= 0 else None


def _ask_to_leave(rivals: list[Sleeper]) -> float | None:
    """Put the next rival to sleep if that is due. Returns the seconds until it is, or None to wait for a change."""
    leaving = [each for each in rivals if each.giving_way]
    staying = [each for each in rivals if not (each.moving or each.giving_way)]
    if any(not each.instance.gate.inside for each in leaving):
        return None
    if idle := [each for each in staying if not each.instance.gate.inside]:
        chosen = min(idle, key=_last_use)
        due = min(_last_use(chosen) + _IDLE_SECONDS, chosen.turn_end)
    elif staying and not leaving:
        chosen = min(staying, key=lambda each: each.turn_end)
        due = chosen.turn_end
    else:
        return None
    if (seconds := due - time.monotonic()) > 0:
        return seconds
    chosen.leave("room")
    return None


def _last_use(sleeper: Sleeper) -> float:
    return sleeper.instance.gate.last_use
