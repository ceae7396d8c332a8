"""The served models: explicit loads and unloads, and the loop that follows the pool's records."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from model_executors.protocol import Stats
from runtime_service.models.instance import ModelInstance
from runtime_service.models.loading import AdapterChoice, Loading
from runtime_service.models.served import Replica, Served
from service_core.errors import DataLoss, FailedPrecondition, Unavailable
from service_core.failure import Failure
from service_core.options.load import LoadOptions
from service_core.store.pools import ModelRecord, model_not_found
from service_core.store.references import check_model_name

log = logging.getLogger(__name__)

T = TypeVar("T")

_REFRESH_SECONDS = 0.5


class Models:
    def __init__(self, replica: Replica) -> None:
        self.pool = replica.pool
        self._replica = replica
        self._served: dict[str, Served] = {}
        # Set, and replaced by a new event, whenever a model's state may have changed.
        self.changed = asyncio.Event()
        self._closed = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._converging: set[str] = set()
        self._store_problems: set[str] = set()

    async def ready(self, name: str) -> ModelInstance:
        """The instance that takes new requests. Waits for a model that is loading."""
        while True:
            if instance := self.serving(name):
                return instance
            served = await self.find(name)
            if served.state == "failed" and served.failure:
                raise Unavailable("MODEL_FAILED", f"The model {name!r} is not running: {served.failure.message}")
            if served.state == "loading":
                await self.changed.wait()

    async def latest(self, name: str) -> ModelInstance:
        """Like `ready`, but also waits until this replica has followed a swap that another one made."""
        await self.pool.read(name)
        while True:
            instance, served = await self.ready(name), await self.find(name)
            record = self.pool.records.get(name)
            if record is None or record.artifact == instance.artifact.reference:
                return instance
            if served.failure and not served.busy and not served.due:
                raise Unavailable("MODEL_FAILED", f"This replica cannot follow the swap: {served.failure.message}")
            await self.changed.wait()

    async def find(self, name: str) -> Served:
        """A name that this replica has not met is looked up in the store."""
        served = self._served.get(name)
        if name not in self.pool.records and not (served and served.loads):
            await self.pool.read(name)
            if name not in self.pool.records:
                raise model_not_found(name)
        self._converge()
        return self._entry(name)

    def listed(self) -> list[Served]:
        return [served for name, served in self._served.items() if served.loads or name in self.pool.records]

    def serving(self, name: str) -> ModelInstance | None:
        """Like `ready`, without waiting."""
        served = self._served.get(name)
        return served.ready if served else None

    def statistics(self) -> dict[str, Stats | None]:
        """Any thread may call this."""
        instances = {name: self.serving(name) for name in list(self.pool.records)}
        return {name: instance.stats if instance else None for name, instance in instances.items()}

    async def load(self, name: str, reference: str, options: LoadOptions | None, adapters: AdapterChoice) -> Served:
        check_model_name(name)
        return await asyncio.shield(self._spawn(self._load(name, reference or name, options, adapters)))

    async def unload(self, name: str, adapters: AdapterChoice) -> int:
        """Returns the number of adapters that are kept."""
        return await asyncio.shield(self._spawn(self._unload(name, adapters == "drop")))

    async def refresh(self) -> None:
        """While the store is out of reach, the models go on as they are."""
        try:
            problems = {failure.message for failure in (await self.pool.refresh()).values()}
        except Exception as error:
            problems = {Failure.of(error).message}
        if not self._store_problems:
            for problem in problems:
                log.error("Cannot follow the pool: %s", problem)
        self._store_problems = problems
        self._on_change()

    async def follow_pool(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await self.refresh()

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(served.instance.stop() for served in self._served.values() if served.instance))

    async def _load(self, name: str, reference: str, options: LoadOptions | None, adapters: AdapterChoice) -> Served:
        served = self._entry(name)
        async with served.changing(loads=True):
            artifact = await asyncio.to_thread(self._replica.store.artifacts.get, reference)
            await Loading(self._replica, served, artifact, adapters).run(options)
        return served

    async def _unload(self, name: str, drop: bool) -> int:
        def remove(record: ModelRecord | None) -> ModelRecord | None:
            if record is None or not (record.artifact or drop):
                raise model_not_found(name)
            return None if drop else ModelRecord(adapters=record.adapters)

        served = self._entry(name)
        async with served.changing(loads=False):
            try:
                kept = await self.pool.update(name, remove)
            except (DataLoss, FailedPrecondition):
                # Nothing can be kept of a record that cannot be read.
                if not drop:
                    raise
                kept = None
                await self.pool.discard(name)
            await served.unload()
        return len(kept.adapters) if kept else 0

    def _entry(self, name: str) -> Served:
        if name not in self._served:
            self._served[name] = Served(name, self._replica, self._on_change)
        return self._served[name]

    def _on_change(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
        self._converge()

    def _converge(self) -> None:
        for name in (self._served.keys() | self.pool.records.keys()) - self._converging:
            served = self._entry(name)
            if served.vacant:
                del self._served[name]
            elif served.due and not served.busy and not self._closed:
                self._converging.add(name)
                self._spawn(self._converge_one(served))

    async def _converge_one(self, served: Served) -> None:
        async with served.changing(loads=False):
            try:
                await served.converge()
            finally:
                self._converging.discard(served.name)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """A change runs to its end, even if its caller hangs up."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
