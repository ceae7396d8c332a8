"""One side of a served model, and the changes of its instance: first start, swap, restart and removal."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from model_executors.choice import Choice
from model_executors.protocol import Capabilities
from runtime_service import metrics
from runtime_service.adapters.registry import AdapterRegistry
from runtime_service.models.instance import ModelInstance
from runtime_service.models.room import Room
from runtime_service.models.sleeper import Sleeper
from runtime_service.updates.swap import can_reuse_worker, put_weights
from runtime_service.updates.updates import Updates
from service_core.errors import Aborted, ResourceExhausted, ServiceError
from service_core.failure import Failure
from service_core.options.load import LoadOptions
from service_core.processes.children import ForkServer
from service_core.store import Store
from service_core.store.manifest import Artifact
from service_core.store.pools import Pool, Version

log = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0
# A worker that ran this long is restarted at once.
_STABLE_SECONDS = 60.0


@dataclass(frozen=True)
class Replica:
    """What the models of one process share."""

    store: Store
    pool: Pool
    forks: ForkServer
    adapters: AdapterRegistry
    folder: Path
    hang_seconds: float
    room: Room
    updates: Updates


class Slot:
    def __init__(
        self, name: str, replica: Replica, on_change: Callable[[], None], retiring: set["asyncio.Task[None]"]
    ) -> None:
        """`retiring` has a task for each of the model's instances that is finishing its last requests."""
        self.name = name
        self.instance: ModelInstance | None = None
        # With a running instance, why the pool's newer one does not run here.
        self.failure: Failure | None = None
        self._replica = replica
        self._on_change = on_change
        self._paused = False
        self._starting: asyncio.Task[None] | None = None
        self._retiring = retiring
        self._wanted: Version | None = None
        self._backoff = 0.0
        self._retry_time = 0.0
        self._start_time = 0.0

    @property
    def ready(self) -> ModelInstance | None:
        """The instance that takes new requests, if any does."""
        return self.instance if self.instance and self.instance.running and not self._paused else None

    def running(self, version: Version) -> ModelInstance | None:
        return self.ready if self._holds(version) else None

    def due(self, version: Version | None) -> bool:
        """Whether it has work to do now, to run that version or none."""
        if version is None:
            return bool(self.instance or self.failure)
        if self.running(version):
            return self.failure is not None
        return version != self._wanted or time.monotonic() >= self._retry_time

    async def converge(self, version: Version, beside: ModelInstance | None = None) -> None:
        """After a failure, `due` turns true again later."""
        self._wanted = version
        try:
            await self._follow(version, beside)
            self.failure = None
        except Exception as error:
            self._note_failure(error, max(self._backoff, _FIRST_BACKOFF_SECONDS))

    async def replace(
        self,
        artifact: Artifact,
        options: LoadOptions,
        vet: Callable[[ModelInstance], Awaitable[None]] | None = None,
        commit: Callable[[ModelInstance], Awaitable[None]] | None = None,
        beside: ModelInstance | None = None,
        choice: Choice | None = None,
    ) -> None:
        """Fetch, `vet`, start, `commit`, switch. If any of them fails, the old instance goes on serving.

        A canary must fit `beside` the stable version.
        """
        replica = self._replica
        new = await asyncio.to_thread(ModelInstance.fetch, replica.store, artifact, options, replica.folder, choice)
        try:
            if vet:
                await vet(new)
            await self._start_beside_old(new)
            if beside and _crowds(beside.worker.capabilities, new.worker.capabilities):
                raise ResourceExhausted(
                    "NO_ROOM_FOR_CANARY",
                    "Beside the stable version, the canary would get a smaller cache than its options ask for. "
                    "Give both a lower memory_fraction, or the canary other device_ids.",
                )
            if commit:
                await commit(new)
        except BaseException as error:
            await self._discard(new)
            if self._paused and isinstance(error, Exception):
                await self._restart_old()
            if (choice := new.choice.after(error)) is None:
                raise
            log.warning("Trying %s, since %s", choice.backend, choice.reason, extra={"model": self.name})
            self._paused = False
            self._on_change()
            await self.replace(artifact, options, vet, commit, beside, choice)
            return
        finally:
            self._paused = False
        self._retire(self.instance)
        self.instance, self.failure, self._wanted = new, None, Version(artifact.reference, options)
        self._backoff = 0.0
        log.info("Serving", extra={"model": self.name, "artifact": artifact.reference, "worker_pid": new.worker.pid})

    def interrupt(self) -> None:
        """End a worker's start, if one is under way."""
        if starting := self._starting:
            self._starting = None
            starting.cancel()

    def clear(self) -> None:
        """New requests stop at once, and running ones finish."""
        self._retire(self.instance)
        self.instance = self.failure = self._wanted = None
        self._backoff = 0.0

    def _holds(self, version: Version) -> bool:
        instance = self.instance
        return instance is not None and Version(instance.artifact.reference, instance.options) == version

    async def _follow(self, version: Version, beside: ModelInstance | None) -> None:
        if self.instance is None or not self._holds(version):
            artifact = await asyncio.to_thread(self._replica.store.artifacts.get, version.artifact)
            await self.replace(artifact, version.options, beside=beside)
        elif not self.instance.running:
            await self._start(self.instance)
            log.info("Restarted", extra={"model": self.name, "worker_pid": self.instance.worker.pid})

    def _sleeper(self, instance: ModelInstance) -> Sleeper:
        """Every start and stop of a worker goes through this."""
        replica = self._replica
        launch = functools.partial(instance.start, replica.forks, replica.hang_seconds)
        on_failure = functools.partial(self._worker_failed, instance)
        known = replica.room.sleepers.get(instance)
        return known or Sleeper(self.name, instance, replica.room, launch, on_failure, self._on_change)

    async def _start(self, instance: ModelInstance) -> None:
        self._starting = starting = asyncio.create_task(self._sleeper(instance).start())
        try:
            await starting
        except asyncio.CancelledError:
            if self._starting:
                raise
            message = "The canary's start was ended, since it was cancelled or the stable version must start first."
            raise Aborted("CANARY_INTERRUPTED", message) from None
        finally:
            self._starting = None
        self._start_time = time.monotonic()
        if why := instance.worker.capabilities.device_reason:
            log.warning("The model runs on the CPU, since %s", why, extra={"model": self.name})

    async def _start_beside_old(self, new: ModelInstance) -> None:
        """A worker sizes its cache once, so one that the old model crowds would stay small for good."""
        if (old := self.instance) is None:
            await self._start(new)
            return
        if not await self._start_if_room(old, new):
            log.info("No room for both; requests wait while the old model makes way", extra={"model": self.name})
            await self._sleeper(new).stop()
            self._paused = True
            await asyncio.gather(old.drain(), *self._retiring)
            if not await self._reuse_worker(old, new):
                await self._sleeper(old).stop()
                await self._start(new)
        was, lowered = (each.worker.capabilities.unapplied_options.get("kv_cache_tokens") for each in (old, new))
        if lowered and not was:
            raise ResourceExhausted("OUT_OF_MEMORY", f"kv_cache_tokens: {lowered}. Lower it, or unload a model.")

    async def _start_if_room(self, old: ModelInstance, new: ModelInstance) -> bool:
        # Two of one shape are of one size, so nothing need be loaded to find that out.
        if can_reuse_worker(old, new) and not self._replica.room.holds_two(old):
            return False
        try:
            await self._start(new)
        except ResourceExhausted:
            return False
        return not _crowds(old.worker.capabilities, new.worker.capabilities)

    async def _reuse_worker(self, old: ModelInstance, new: ModelInstance) -> bool:
        """After a failure, the worker may hold either weights."""
        if not can_reuse_worker(old, new):
            return False
        try:
            with await old.awake():
                await put_weights(old, new)
                await self._sleeper(new).adopt(old)
        except ServiceError as error:
            log.warning("A new worker must load the weights: %s", error, extra={"model": self.name})
            return False
        return True

    async def _restart_old(self) -> None:
        assert self.instance
        try:
            await self._start(self.instance)
        except ServiceError as error:
            self._note_failure(error, _FIRST_BACKOFF_SECONDS)

    def _worker_failed(self, instance: ModelInstance, failure: Failure) -> None:
        metrics.WORKER_FAILURES.labels(self.name).inc()
        if instance is self.instance:
            stable = time.monotonic() - self._start_time > _STABLE_SECONDS
            self._note_failure(failure.error(), 0.0 if stable else self._backoff)
            self._on_change()

    def _note_failure(self, error: Exception, delay: float) -> None:
        self.failure = Failure.of(error)
        self._retry_time = time.monotonic() + delay
        self._backoff = min(max(2 * delay, _FIRST_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)
        log.error(
            self.failure.message,
            exc_info=None if isinstance(error, ServiceError) else error,
            extra={"model": self.name, "reason": self.failure.reason, "retry_seconds": delay},
        )

    def _retire(self, instance: ModelInstance | None) -> None:
        if instance:
            task = asyncio.create_task(self._discard(instance))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)

    async def _discard(self, instance: ModelInstance) -> None:
        await instance.drain()
        self._replica.adapters.forget(instance)
        await self._sleeper(instance).close()
        await instance.remove()


def _crowds(old: Capabilities, new: Capabilities) -> bool:
    return new.crowded and not set(old.device.split(",")).isdisjoint(new.device.split(","))
