"""One served name on this replica, and the changes of its instance: first start, swap, restart and unload."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from model_executors.choice import Choice
from model_executors.protocol import Capabilities
from runtime_service import metrics
from runtime_service.adapters.registry import AdapterRegistry
from runtime_service.models.instance import ModelInstance
from service_core.errors import ResourceExhausted, ServiceError
from service_core.failure import Failure
from service_core.options.load import LoadOptions
from service_core.processes.children import ForkServer
from service_core.store import Store
from service_core.store.manifest import Artifact
from service_core.store.pools import ModelRecord, Pool

log = logging.getLogger(__name__)

State = Literal["loading", "ready", "failed"]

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


class Served:
    """Every change happens inside `changing`, so one at a time."""

    def __init__(self, name: str, replica: Replica, on_change: Callable[[], None]) -> None:
        self.name = name
        self.instance: ModelInstance | None = None
        # With a running instance, why the pool's newer one does not run here.
        self.failure: Failure | None = None
        # Unfinished calls to load it. The first writes its record only once the model runs.
        self.loads = 0
        self._replica = replica
        self._on_change = on_change
        self._lock = asyncio.Lock()
        self._changes = 0
        self._paused = False
        self._retiring: set[asyncio.Task[None]] = set()
        self._wanted: tuple[str, LoadOptions] | None = None
        self._backoff = 0.0
        self._retry_time = 0.0
        self._start_time = 0.0

    @property
    def ready(self) -> ModelInstance | None:
        """The instance that takes new requests, if any does."""
        return self.instance if self.instance and self.instance.running and not self._paused else None

    @property
    def busy(self) -> bool:
        return self._changes > 0

    @property
    def state(self) -> State:
        if self.ready:
            return "ready"
        return "failed" if self.failure and not self.busy and not self.due else "loading"

    @property
    def due(self) -> bool:
        """Whether `converge` has work to do now."""
        record = self._replica.pool.records.get(self.name)
        if record is None:
            return self.instance is not None
        if self.runs(record.artifact, record.options):
            return self.failure is not None
        return (record.artifact, record.options) != self._wanted or time.monotonic() >= self._retry_time

    @property
    def vacant(self) -> bool:
        return not (self.instance or self.busy or self._retiring or self.name in self._replica.pool.records)

    def runs(self, reference: str, options: LoadOptions) -> bool:
        return self._holds(reference, options) and self.ready is not None

    @contextlib.asynccontextmanager
    async def changing(self, loads: bool) -> AsyncIterator[None]:
        self._changes += 1
        self.loads += loads
        try:
            async with self._lock:
                yield
        finally:
            self._changes -= 1
            self.loads -= loads
            self._on_change()

    async def converge(self) -> None:
        """Do what the pool's record says. After a failure, `due` turns true again later."""
        record = self._replica.pool.records.get(self.name)
        if record is None:
            await self.unload()
            return
        self._wanted = (record.artifact, record.options)
        try:
            await self._follow(record)
            self.failure = None
        except Exception as error:
            self._note_failure(error, max(self._backoff, _FIRST_BACKOFF_SECONDS))

    async def replace(
        self,
        artifact: Artifact,
        options: LoadOptions,
        vet: Callable[[ModelInstance], Awaitable[None]] | None = None,
        commit: Callable[[ModelInstance], Awaitable[None]] | None = None,
        choice: Choice | None = None,
    ) -> None:
        """Fetch, `vet`, start, `commit`, switch. If any of them fails, the old instance goes on serving."""
        replica = self._replica
        new = await asyncio.to_thread(ModelInstance.fetch, replica.store, artifact, options, replica.folder, choice)
        try:
            if vet:
                await vet(new)
            await self._start_beside_old(new)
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
            await self.replace(artifact, options, vet, commit, choice)
            return
        finally:
            self._paused = False
        self._retire(self.instance)
        self.instance, self.failure, self._wanted = new, None, (artifact.reference, options)
        self._backoff = 0.0
        log.info("Serving", extra={"model": self.name, "artifact": artifact.reference, "worker_pid": new.worker.pid})

    async def unload(self) -> None:
        """New requests stop at once; returns when the running ones have ended."""
        self._retire(self.instance)
        self.instance = self.failure = self._wanted = None
        self._on_change()
        if self._retiring:
            await asyncio.wait(self._retiring)

    def _holds(self, reference: str, options: LoadOptions) -> bool:
        instance = self.instance
        return instance is not None and (instance.artifact.reference, instance.options) == (reference, options)

    async def _follow(self, record: ModelRecord) -> None:
        if self.instance is None or not self._holds(record.artifact, record.options):
            artifact = await asyncio.to_thread(self._replica.store.artifacts.get, record.artifact)
            await self.replace(artifact, record.options)
        elif not self.instance.running:
            await self._start(self.instance)
            log.info("Restarted", extra={"model": self.name, "worker_pid": self.instance.worker.pid})

    async def _start(self, instance: ModelInstance) -> None:
        on_failure = functools.partial(self._worker_failed, instance)
        await instance.start(self._replica.forks, self._replica.hang_seconds, on_failure)
        self._start_time = time.monotonic()
        if why := instance.worker.capabilities.device_reason:
            log.warning("The model runs on the CPU, since %s", why, extra={"model": self.name})

    async def _start_beside_old(self, new: ModelInstance) -> None:
        """A worker sizes its cache once, so one that the old model crowds would stay small for good."""
        if (old := self.instance) is None:
            await self._start(new)
            return
        try:
            await self._start(new)
            room = not _crowds(old.worker.capabilities, new.worker.capabilities)
        except ResourceExhausted:
            room = False
        if not room:
            log.info("No room for both; requests wait while the old model makes way", extra={"model": self.name})
            await new.stop()
            self._paused = True
            await asyncio.gather(old.drain(), *self._retiring)
            await old.stop()
            await self._start(new)
        was, lowered = (each.worker.capabilities.unapplied_options.get("kv_cache_tokens") for each in (old, new))
        if lowered and not was:
            raise ResourceExhausted("OUT_OF_MEMORY", f"kv_cache_tokens: {lowered}. Lower it, or unload a model.")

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
        await instance.remove()


def _crowds(old: Capabilities, new: Capabilities) -> bool:
    return new.crowded and not set(old.device.split(",")).isdisjoint(new.device.split(","))
