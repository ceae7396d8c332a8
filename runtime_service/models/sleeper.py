"""Moves one instance between its devices, host memory and disk.

awake ──leave──► asleep in host memory ──drop──► asleep on disk
  ▲                  │ wake: a copy                  │ wake: a new worker
  └──────────────────┴───────────────────────────────┘
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Literal

from msgspec.structs import replace

from model_executors.commands import Sleep, Wake
from model_executors.protocol import Capabilities, Footprint
from runtime_service import metrics
from runtime_service.models.instance import ModelInstance
from runtime_service.models.room import Room
from service_core.errors import FailedPrecondition, ResourceExhausted, ServiceError, Unavailable
from service_core.failure import Failure
from service_core.rpc.health import shutting_down

log = logging.getLogger(__name__)

Cause = Literal["asked", "idle", "room"]
OnFailure = Callable[[Failure], None]
_Move = Literal["start", "leave", "wake", "drop"]


class Sleeper:
    """Every instance has one, whether or not it ever sleeps. It makes one move at a time.

    The instance's gate is closed from the beginning of `leave` until it is awake again.
    """

    def __init__(
        self,
        name: str,
        instance: ModelInstance,
        room: Room,
        launch: Callable[[OnFailure], Awaitable[None]],
        on_failure: OnFailure,
        on_change: Callable[[], None],
    ) -> None:
        """`launch` starts a worker. `on_failure` hears of those failures that a wake cannot mend."""
        self.name = name
        self.instance = instance
        # Before this time, it gives up its device to another model only if it is idle.
        self.turn_end = 0.0
        self.starting = False
        self._room = room
        self._launch = launch
        self._on_failure = on_failure
        self._on_change = on_change
        self._move: _Move | None = None
        self._task: asyncio.Task[None] | None = None
        # Its move is being cut short, and no other may begin in its place.
        self._halting = False
        # Room has been made for it, which it is taking.
        self._arriving = False
        # Its worker has been told to end, and still holds the device.
        self._stopping = False
        # Its worker could not get the host memory.
        self._denied_host = False
        self._drained = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        instance.gate.on_change = self._attend
        room.sleepers[instance] = self

    @property
    def moving(self) -> bool:
        return self._move is not None or self._halting

    @property
    def leaving(self) -> bool:
        return self._move == "leave"

    @property
    def giving_way(self) -> bool:
        """Its memory on the device comes free, once no call is inside its gate."""
        return self.leaving or self._stopping

    @property
    def footprint(self) -> Footprint:
        footprint = capabilities.footprint if (capabilities := self._capabilities()) else Footprint()
        return replace(footprint, host=None) if self._denied_host else footprint

    @property
    def devices(self) -> frozenset[str]:
        """A guess, if no worker of its shape has run."""
        if capabilities := self._capabilities():
            return frozenset(capabilities.device.split(","))
        options = self.instance.options
        known = (_reported(each) for each in self._room.sleepers)
        if options.device == "cpu" or not any(each and each.device != "cpu" for each in known):
            return frozenset({"cpu"})
        return frozenset(f"cuda:{index}" for index in options.device_ids or range(options.ranks or 1))

    @property
    def device_bytes(self) -> int:
        """On each of its devices."""
        if self._on_device:
            return self.footprint.awake
        return self.footprint.asleep if self.instance.has_worker or self._move == "drop" else 0

    @property
    def can_make_room(self) -> bool:
        """Now, or once its move has ended."""
        if self.giving_way or not self._on_device:
            return self.giving_way
        return self.instance.options.may_sleep and (not self.instance.unsaved or self._room.fits_host(self))

    @property
    def can_drop(self) -> bool:
        return self.instance.asleep == "host" and not (self.moving or self.instance.unsaved)

    async def start(self) -> None:
        """Start its worker, for the first time or after a failure or `stop`."""
        await self._end_move()
        self.instance.asleep, self.starting = None, True
        try:
            await self._begin("start", self._start())
            # Only now is its size certain.
            if self._room.is_short_for(self):
                async with self._room.queue(self.devices):
                    if self._on_device:
                        await self._room.clear_for(self)
        finally:
            self.starting = False

    async def adopt(self, old: ModelInstance) -> None:
        """In place of `start`: take over the worker of an instance that is awake."""
        await self.instance.adopt(old, self._worker_failed)
        self.instance.gate.last_use = time.monotonic()
        self._attend()

    async def stop(self) -> None:
        """End its worker. No request can wake it from that."""
        await self._end_move()
        self._stopping, self.instance.asleep = self._on_device, None
        try:
            await self.instance.stop()
        finally:
            self._stopping = False
            self._attend()

    async def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
        self.instance.gate.refuse(Failure.of(shutting_down()))
        await self.stop()
        self._room.sleepers.pop(self.instance, None)

    async def sleep(self) -> None:
        """Returns once its running requests have ended and it has slept. Those that came meanwhile wake it again."""
        while self._task and not self.leaving:
            await asyncio.wait([self._task])
        if task := self._task or (None if self.instance.asleep else self.leave("asked")):
            await asyncio.wait([task])
            if task.cancelled():
                raise Unavailable("WORKER_FAILED", "The model's worker ended before it could sleep.")
            task.result()

    def leave(self, cause: Cause) -> "asyncio.Task[None]":
        self.instance.gate.close()
        return self._begin("leave", self._leave(cause))

    def drop(self) -> "asyncio.Task[None]":
        self.instance.asleep = "disk"
        self._note_sleep("room")
        return self._begin("drop", self.instance.stop())

    @property
    def _on_device(self) -> bool:
        return self._arriving or self.giving_way or (self.instance.has_worker and not self.instance.asleep)

    @property
    def _has_rivals(self) -> bool:
        return bool(self._room.rivals(self, self.devices))

    def _capabilities(self) -> Capabilities | None:
        """Its own worker's, or else those of another model of its shape, such as another fine-tune."""
        if own := _reported(self.instance):
            return own
        shape = _shape(self.instance)
        return next(filter(None, (_reported(each) for each in self._room.sleepers if _shape(each) == shape)), None)

    def _begin(self, move: _Move, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._move, self._task = move, asyncio.create_task(work)
        self._task.add_done_callback(self._moved)
        return self._task

    def _moved(self, task: "asyncio.Task[None]") -> None:
        move, self._move, self._task = self._move, None, None
        if not task.cancelled() and (error := task.exception()) and move != "start":
            unexpected = None if isinstance(error, ServiceError) else error
            log.warning("It cannot sleep: %s", error, exc_info=unexpected, extra={"model": self.name})
            # So that `idle_seconds` pass before the next try.
            self.instance.gate.last_use = time.monotonic()
        self._attend()
        if move != "start":
            self._on_change()

    async def _end_move(self) -> None:
        """The caller goes on to start or stop its worker."""
        self._halting = True
        try:
            while task := self._task:
                task.cancel()
                await asyncio.wait([task])
        finally:
            self._halting = False

    def _attend(self) -> None:
        """After any change: begin what is due."""
        instance, gate = self.instance, self.instance.gate
        self._room.note_change()
        if not gate.inside:
            self._drained.set()
        if self.moving:
            return
        if instance.asleep:
            if gate.waiting and not self._closed:
                self._begin("wake", self._wake())
            return
        gate.open()
        seconds = instance.options.idle_seconds
        if seconds and instance.running and not (gate.inside or self._timer or self._closed):
            if (left := gate.last_use + seconds - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(left, self._look_again)
            else:
                self.leave("idle")

    def _look_again(self) -> None:
        self._timer = None
        self._attend()

    async def _leave(self, cause: Cause) -> None:
        instance = self.instance
        while instance.gate.inside:
            self._drained.clear()
            await self._drained.wait()
        if not instance.running:
            raise Unavailable("WORKER_FAILED", "The model's worker ended before it could sleep.")
        if instance.has_worker and self._room.fits_host(self):
            await self._room.take_host_memory(self)
            try:
                await instance.worker.perform(Sleep())
            except (ResourceExhausted, Unavailable) as error:
                log.warning("It cannot sleep in host memory: %s", error, extra={"model": self.name})
                self._denied_host = True
            else:
                instance.asleep = instance.asleep or "host"
        if instance.asleep != "host":
            if instance.unsaved:
                raise _would_lose_weights(self.footprint)
            instance.asleep = "disk"
            await instance.stop()
        self._note_sleep(cause)

    def _note_sleep(self, cause: Cause) -> None:
        metrics.SLEEPS.labels(self.name, self.instance.asleep, cause).inc()
        log.info("Asleep", extra={"model": self.name, "place": self.instance.asleep, "cause": cause})

    async def _start(self) -> None:
        if self.instance.options.may_sleep and self._capabilities() is None:
            async with self._room.first_loads:
                if self._capabilities() is None:
                    return await self._arrive()
        return await self._arrive()

    async def _wake(self) -> None:
        instance, began = self.instance, time.monotonic()
        try:
            await self._arrive()
        except Exception as error:
            failure = Failure.of(error)
            if _lacks_memory(error):
                log.error("It cannot wake: %s", failure.message, extra={"model": self.name})
            else:
                instance.asleep = None
                self._on_failure(failure)
                message = f"The model {self.name!r} could not wake: {failure.message}"
                failure = Failure.of(Unavailable("MODEL_FAILED", message))
            instance.gate.refuse(failure)
            return
        place, seconds, instance.asleep = instance.asleep, time.monotonic() - began, None
        instance.gate.open()
        metrics.WAKES.labels(self.name, place).observe(seconds)
        extra = {"model": self.name, "place": place, "seconds": round(seconds, 3), "worker_pid": instance.worker.pid}
        log.info("Awake", extra=extra)

    async def _arrive(self) -> None:
        room = self._room
        if self.footprint.awake or not self.starting:
            async with room.queue(self.devices):
                await room.clear_for(self)
        # Outside the queue: its footprint counts from here on, so the next model need not wait for it to load.
        if await self._try_device():
            return
        # Other programs or models of unknown size hold the memory. It now keeps its place in the queue, and twice as
        # many models make room after each failure.
        async with room.queue(self.devices):
            for attempt in itertools.count():
                await room.clear_for(self, at_least=2**attempt)
                if await self._try_device():
                    return

    async def _try_device(self) -> bool:
        """False if it found too little memory, and others can make room."""
        instance, began = self.instance, time.monotonic()
        # The model that caused a shortage may be gone by the time that the load fails.
        self._arriving, had_rivals = True, self._has_rivals
        try:
            await self._take_device()
            # A worker sizes its cache once, so one that others crowded is started again after they have made room.
            crowded = instance.asleep != "host" and instance.worker.capabilities.crowded
            if crowded and (had_rivals or self._has_rivals):
                await instance.stop()
                return False
        except ServiceError as error:
            if _lacks_memory(error) and (had_rivals or self._has_rivals):
                return False
            raise
        finally:
            self._arriving = False
            self._room.note_change()
        # A turn lasts at least as long as the wake did, or the device would spend most of its time on wakes.
        instance.gate.last_use = now = time.monotonic()
        self.turn_end = now + max(self._room.turn_seconds, now - began)
        return True

    async def _take_device(self) -> None:
        instance = self.instance
        if instance.asleep == "host":
            # If its worker dies meanwhile, a new one is started below.
            with contextlib.suppress(Unavailable):
                await instance.worker.perform(Wake())
            if instance.has_worker:
                return
        self._denied_host = False
        await self._launch(self._worker_failed)
        if instance.asleep and (failure := instance.worker.failure):
            raise failure.error()

    def _worker_failed(self, failure: Failure) -> None:
        instance = self.instance
        if (instance.asleep or self.leaving) and not instance.unsaved:
            metrics.WORKER_FAILURES.labels(self.name).inc()
            log.warning("It is asleep on disk. %s", failure.message, extra={"model": self.name})
            instance.asleep = "disk"
        else:
            instance.asleep = None
            if self._task and self._move != "start":
                self._task.cancel()
            self._on_failure(failure)
        self._attend()


def _reported(instance: ModelInstance) -> Capabilities | None:
    return instance.worker.capabilities if hasattr(instance, "worker") else None


def _shape(instance: ModelInstance) -> tuple[object, ...]:
    options = replace(instance.options, aliases=(), idle_seconds=None, allow_sleep=None)
    return instance.backend, options, instance.artifact.manifest.limits, instance.spec


def _lacks_memory(error: Exception) -> bool:
    return isinstance(error, ServiceError) and error.reason == "OUT_OF_MEMORY"


def _would_lose_weights(footprint: Footprint) -> FailedPrecondition:
    why = "Only a native model on one device, loaded with allow_sleep, can keep them in host memory"
    if footprint.host is not None:
        why = f"Host memory has no room for its {footprint.host} bytes; see --asleep-bytes"
    return FailedPrecondition("UNSAVED_WEIGHTS", f"Sleeping on disk would lose the model's updated weights. {why}.")
