"""The served models: explicit loads and unloads, and the loop that follows the pool's records."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from model_executors.commands import Outcome, StageTensors
from model_executors.protocol import Stats
from runtime_service.models.instance import ModelInstance
from runtime_service.models.loading import AdapterChoice, Loading, Order
from runtime_service.models.served import Served
from runtime_service.models.slot import Replica
from service_core.audit import audit
from service_core.errors import Aborted, DataLoss, FailedPrecondition, Unavailable
from service_core.failure import Failure
from service_core.labels import relabelled
from service_core.options.load import LoadOptions
from service_core.rpc.caller import caller
from service_core.store.pools import Canary, ModelRecord, model_not_found
from service_core.store.references import check_model_name

log = logging.getLogger(__name__)

T = TypeVar("T")

_REFRESH_SECONDS = 0.5


class Models:
    """To a caller whose token does not cover a model, that model does not exist."""

    def __init__(self, replica: Replica) -> None:
        self.pool, self.updates = replica.pool, replica.updates
        self._replica = replica
        self._served: dict[str, Served] = {}
        # Set, and replaced by a new event, whenever a model's state may have changed.
        self.changed = asyncio.Event()
        self._closed = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._converging: set[str] = set()
        self._store_problems: set[str] = set()

    async def route(self, name: str, session_id: str, adapted: bool) -> ModelInstance:
        """Like `ready`, but a canary gets its share. `adapted` says that the request names an adapter."""
        _permit(name)
        served = self._served.get(name)
        return (served and served.choose(session_id, adapted)) or await self.ready(name)

    def side_of(self, name: str, instance: ModelInstance) -> str:
        return self._served[name].side_of(instance) if name in self._served else ""

    async def ready(self, name: str) -> ModelInstance:
        """The stable instance. Waits for a model that is loading."""
        _permit(name)
        while True:
            if instance := self.serving(name):
                return instance
            served = await self.find(name)
            if served.state == "failed" and (failure := served.stable.failure):
                raise Unavailable("MODEL_FAILED", f"The model {name!r} is not running: {failure.message}")
            if served.state == "loading":
                await self.changed.wait()

    async def latest(self, name: str) -> ModelInstance:
        """Like `ready`, but also waits until this replica has followed a swap that another one made."""
        await self.record(name)
        while True:
            instance, served = await self.ready(name), await self.find(name)
            record = self.pool.records.get(name)
            if record is None or record.artifact == instance.artifact.reference:
                return instance
            if (failure := served.stable.failure) and not served.busy and not served.due:
                raise Unavailable("MODEL_FAILED", f"This replica cannot follow the swap: {failure.message}")
            await self.changed.wait()

    async def find(self, name: str) -> Served:
        """A name that this replica has not met is looked up in the store."""
        _permit(name)
        served = self._served.get(name)
        if name not in self.pool.records and not (served and served.loads):
            await self.pool.read(name)
            if name not in self.pool.records:
                raise model_not_found(name)
        self._converge()
        return self._entry(name)

    async def record(self, name: str) -> ModelRecord | None:
        """From the store, of a served or an unloaded model."""
        _permit(name)
        return await self.pool.read(name)

    async def served_record(self, name: str) -> ModelRecord:
        return _served(name, await self.record(name))

    def permitted(self, by_name: Mapping[str, T]) -> dict[str, T]:
        return {name: value for name, value in by_name.items() if caller().may_use(name)}

    def visible(self) -> list[Served]:
        return [served for served in self.listed() if caller().may_use(served.name)]

    def listed(self) -> list[Served]:
        """This and the next three are for the process itself, whoever calls."""
        return [served for name, served in self._served.items() if served.loads or name in self.pool.records]

    def serving(self, name: str) -> ModelInstance | None:
        """Like `ready`, without waiting."""
        served = self._served.get(name)
        return served.stable.ready if served else None

    def instances(self, name: str) -> list[ModelInstance]:
        """Those that take requests, the stable one first. Any thread may call this."""
        served = self._served.get(name)
        return [instance for slot in (served.stable, served.canary) if (instance := slot.ready)] if served else []

    def statistics(self) -> dict[str, Stats | None]:
        """Any thread may call this."""
        instances = {name: self.serving(name) for name in list(self.pool.records)}
        return {name: instance.stats if instance else None for name, instance in instances.items()}

    def resting_places(self) -> dict[str, str | None]:
        """Where each model that takes requests sleeps, if it does. Any thread may call this."""
        instances = {name: self.serving(name) for name in list(self.pool.records)}
        return {name: instance.asleep for name, instance in instances.items() if instance}

    async def sleep(self, name: str) -> Served:
        """This and `wake` concern only this replica, and include a canary."""
        await self.ready(name)
        sleepers = [self._replica.room.sleepers[instance] for instance in self.instances(name)]
        await asyncio.gather(*(sleeper.sleep() for sleeper in sleepers))
        audit("sleep", model=name)
        return await self.find(name)

    async def wake(self, name: str) -> Served:
        await self.ready(name)
        # The stable version last, in case there is room for only one.
        for instance in reversed(self.instances(name)):
            with instance.in_use():
                (await instance.awake()).close()
        audit("wake", model=name)
        return await self.find(name)

    async def load(self, name: str, reference: str, order: Order) -> Served:
        """Without a reference, a canary gets no new artifact, and anything else the one called `name`."""
        if reference or order.traffic is None:
            return await self._change(name, lambda served: self._load("load", served, reference or name, order))
        if not (order.options or order.adapters):
            return await self._adjust_canary("load", name, order.traffic, order.labels)

        async def work(served: Served) -> None:
            record = await self.served_record(name)
            present = (record.canary or record) if order.options else _canary(name, record)
            await self._load("load", served, present.artifact, replace(order, based_on=record))

        return await self._change(name, work)

    async def update(self, name: str, change: Callable[[LoadOptions], LoadOptions], labels: dict[str, str]) -> Served:
        def relabel(old: ModelRecord | None) -> ModelRecord:
            record = _served(name, old)
            return replace(record, labels=relabelled(record.labels, labels))

        async def work(served: Served) -> None:
            record = await self.served_record(name)
            if (options := change(record.options)) != record.options:
                if served.weights_version:
                    raise FailedPrecondition(
                        "UNSAVED_WEIGHTS",
                        f"Other options need a new worker, which would lose the updated weights of {name}. Publish "
                        "them with refit, or load it with those options to return to its artifact's.",
                    )
                await self._load("update", served, record.artifact, Order(options, labels=labels, based_on=record))
            else:
                await self.pool.update(name, relabel)
                audit("update", model=name, labels=labels)

        await self.served_record(name)
        return await self._change(name, work)

    async def update_weights(
        self, name: str, command: StageTensors, version: str, held: ExitStack, caller_waits: Callable[[], bool] | None
    ) -> Outcome:
        """On this replica. `held` keeps the command's file, and is closed once the worker has no more use for it.

        `caller_waits` knows at once of a caller that has given up, whose cancellation may still be on its way.
        """
        gone = False

        def check() -> None:
            if gone or (caller_waits and not caller_waits()):
                raise Aborted("CALLER_GONE", "The update was dropped, since its caller has gone.")

        async def work() -> Outcome:
            with held:
                async with (served := self._entry(name)).changing(loads=False):
                    if served.record and served.record.canary:
                        message = f"{name} has a canary, which would keep its weights. Promote or cancel it first."
                        raise FailedPrecondition("CANARY_IN_PROGRESS", message)
                    if (instance := served.stable.ready) is None:
                        raise Unavailable("MODEL_FAILED", f"The model {name!r} has stopped meanwhile. Try again.")
                    outcome = await self.updates.apply(name, instance, command, version, check)
            audit("update_weights", model=name, version=version, tensors=len(outcome.written))
            return outcome

        try:
            return await asyncio.shield(self._spawn(work()))
        finally:
            gone = True

    async def promote(self, name: str, adapters: AdapterChoice) -> Served:
        async def work(served: Served) -> None:
            canary = _canary(name, record := await self.served_record(name))
            order = Order(canary.options, adapters or canary.adapters, based_on=record)
            await self._load("promote", served, canary.artifact, order)

        await self.served_record(name)
        return await self._change(name, work)

    async def cancel_canary(self, name: str) -> Served:
        return await self._adjust_canary("cancel_canary", name, None, {})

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
        await asyncio.gather(*(sleeper.close() for sleeper in self._replica.room.sleepers.values()))

    async def _adjust_canary(self, action: str, name: str, traffic: float | None, labels: dict[str, str]) -> Served:
        """Give it another share, or with None remove it. Nothing starts, so this need not wait its turn."""

        def adjust(old: ModelRecord | None) -> ModelRecord:
            canary = _canary(name, record := _served(name, old))
            adjusted = None if traffic is None else replace(canary, traffic=traffic)
            return replace(record, canary=adjusted, labels=relabelled(record.labels, labels))

        async def work() -> None:
            await self.pool.update(name, adjust)
            audit(action, model=name, traffic=traffic, labels=labels)

        await asyncio.shield(self._spawn(work()))
        return await self.find(name)

    async def _change(self, name: str, work: Callable[[Served], Coroutine[Any, Any, None]]) -> Served:
        async def in_turn() -> Served:
            served = self._entry(name)
            async with served.changing(loads=True):
                await work(served)
            return served

        check_model_name(name)
        return await asyncio.shield(self._spawn(in_turn()))

    async def _load(self, action: str, served: Served, reference: str, order: Order) -> None:
        artifact = await asyncio.to_thread(self._replica.store.artifacts.get, reference)
        await Loading(self._replica, served, artifact, order).run()
        given = {"options": order.options, "adapters": order.adapters, "traffic": order.traffic, "labels": order.labels}
        audit(action, model=served.name, artifact=artifact.reference, **msgspec.to_builtins(given))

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
            audit("unload", model=name, adapters="drop" if drop else "keep")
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
        for each in self._served.values():
            if each.busy:
                each.make_way()
        for name in (self._served.keys() | self.pool.records.keys()) - self._converging:
            served = self._entry(name)
            if not served.busy:
                served.settle()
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


def _permit(name: str) -> None:
    if not caller().may_use(check_model_name(name)):
        raise model_not_found(name)


def _served(name: str, record: ModelRecord | None) -> ModelRecord:
    if record is None or not record.artifact:
        raise model_not_found(name)
    return record


def _canary(name: str, record: ModelRecord) -> Canary:
    if record.canary is None:
        raise FailedPrecondition("NO_CANARY", f"{name} has no canary. To start one, give an artifact and `traffic`.")
    return record.canary
