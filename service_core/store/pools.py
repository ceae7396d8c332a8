"""A pool is a set of runtime replicas that serve the same models. Each model is one record in the store."""

import asyncio
import time
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from service_core.errors import NotFound, ServiceError
from service_core.failure import Failure
from service_core.options.adapters import Kind
from service_core.options.load import LoadOptions
from service_core.store import Store
from service_core.store.records import Records
from service_core.store.references import check_model_name, check_name

T = TypeVar("T")

POOLS = "pools"
# Not the event loop's own threads, where a change would queue behind downloads of models and adapters.
_THREADS = ThreadPoolExecutor(8, "pool")


class AdapterRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    kind: Kind
    # Of the stored blob.
    digest: str
    size: int
    version: int
    update_time: datetime
    # Of the base weights that were being served when it was put.
    weights_digest: str
    rank: int = 0
    targets: tuple[str, ...] = ()
    virtual_tokens: int = 0


class ModelRecord(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A later release's field is refused: this replica would serve without it, and drop it at its next write."""

    # Both as `name@sha256:...`. An unloaded model has neither: its record only keeps its adapters.
    artifact: str = ""
    previous_artifact: str = ""
    options: LoadOptions = LoadOptions()
    previous_options: LoadOptions = LoadOptions()
    adapters: dict[str, AdapterRecord] = {}
    # New with each write. S3 versions an object by its content, so a change that was undone could go unnoticed.
    stamp: str = ""


Change = Callable[[ModelRecord | None], ModelRecord | None]


def pool_records(store: Store) -> Records[ModelRecord]:
    return store.records(POOLS, ModelRecord, remedy='Restore it, or unload the model with adapters="drop".')


def model_not_found(name: str) -> NotFound:
    return NotFound("MODEL_NOT_FOUND", f"No model {name!r} is served. Load it first; `enginehouse models` lists them.")


class Pool:
    """One replica's view of the records. It never goes back in time."""

    def __init__(self, store: Store, name: str) -> None:
        self.name = check_name(name, "pool name")
        # The latest that this replica has seen, by model name: of the served models, and of the others.
        self.records: dict[str, ModelRecord] = {}
        self.unloaded: dict[str, ModelRecord] = {}
        self._stored = pool_records(store)
        self._versions: dict[str, str] = {}
        self._read_times: dict[str, float] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def read(self, model: str) -> ModelRecord | None:
        """Ask the store, for a served or an unloaded model. Callers that wait together share one read."""
        key, asked = self._key(model), time.monotonic()
        async with self._locks.setdefault(model, asyncio.Lock()):
            if self._read_times.get(model, 0.0) <= asked:
                started = time.monotonic()
                self._remember(model, await _in_thread(self._stored.get, key), started)
            return self.known(model)

    def known(self, model: str) -> ModelRecord | None:
        """Like `read`, without asking."""
        return self.records.get(model) or self.unloaded.get(model)

    async def update(self, model: str, change: Change) -> ModelRecord | None:
        """Compare and swap. `change` runs in a thread, perhaps several times; what it raises comes through."""
        key = self._key(model)
        async with self._locks.setdefault(model, asyncio.Lock()):
            started = time.monotonic()
            record = await _in_thread(self._stored.update, key, lambda old: _stamped(old, change(old)))
            self._remember(model, record, started)
            return record

    async def discard(self, model: str) -> None:
        """Remove a record without reading it."""
        key = self._key(model)
        async with self._locks.setdefault(model, asyncio.Lock()):
            await _in_thread(self._stored.delete, key)
            self._remember(model, None, time.monotonic())

    async def refresh(self) -> dict[str, Failure]:
        """Read the records that have changed. Returns those that cannot be read, which keep their last value."""
        listed = await _in_thread(self._stored.versions, self.name)
        versions = {key.removeprefix(f"{self.name}/"): version for key, version in listed.items()}
        unreadable = {}
        for model in versions.keys() | self.records.keys() | self.unloaded.keys():
            if model not in versions or versions[model] != self._versions.get(model):
                try:
                    await self.read(model)
                except ServiceError as error:
                    unreadable[model] = Failure.of(error)
        self._versions = {model: version for model, version in versions.items() if model not in unreadable}
        return unreadable

    def _remember(self, model: str, record: ModelRecord | None, time_asked: float) -> None:
        if record and record.artifact:
            self.records[model] = record
            self.unloaded.pop(model, None)
        elif record:
            self.unloaded[model] = record
            self.records.pop(model, None)
        else:
            for known in (self.records, self.unloaded, self._read_times):
                known.pop(model, None)
            return
        self._read_times[model] = time_asked

    def _key(self, model: str) -> str:
        return f"{self.name}/{check_model_name(model)}"


def _stamped(old: ModelRecord | None, new: ModelRecord | None) -> ModelRecord | None:
    """A record with neither an artifact nor adapters is removed."""
    if new is None or not (new.artifact or new.adapters):
        return None
    if old and msgspec.structs.replace(new, stamp=old.stamp) == old:
        return old
    return msgspec.structs.replace(new, stamp=uuid.uuid4().hex)


async def _in_thread(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.wrap_future(_THREADS.submit(function, *arguments))
