"""A pool is a set of runtime replicas that serve the same models. Each model is one record in the store."""

import asyncio
import time
import weakref
from collections.abc import Callable
from datetime import datetime
from typing import Literal

import msgspec

from service_core.errors import NotFound, ServiceError
from service_core.failure import Failure
from service_core.load_options import LoadOptions
from service_core.store import Store
from service_core.store.references import check_name

AdapterKind = Literal["lora", "prompt_table"]


class AdapterRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    kind: AdapterKind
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


class ModelRecord(msgspec.Struct, frozen=True, kw_only=True):
    # Both as `name@sha256:...`.
    artifact: str
    previous_artifact: str = ""
    options: LoadOptions
    adapters: dict[str, AdapterRecord] = {}


def model_not_found(name: str) -> NotFound:
    return NotFound("MODEL_NOT_FOUND", f"No model {name!r} is served. Load it first; `enginehouse models` lists them.")


class Pool:
    """One replica's view of the records. It never goes back in time."""

    def __init__(self, store: Store, name: str) -> None:
        self.name = check_name(name, "pool name")
        # The latest that this replica has seen, by model name.
        self.records: dict[str, ModelRecord] = {}
        self._stored = store.records("pools", ModelRecord)
        self._versions: dict[str, str] = {}
        self._read_times: dict[str, float] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def read(self, model: str) -> ModelRecord | None:
        """Ask the store. Callers that wait together share one read."""
        key, asked = self._key(model), time.monotonic()
        async with self._locks.setdefault(model, asyncio.Lock()):
            if self._read_times.get(model, 0.0) <= asked:
                started = time.monotonic()
                self._remember(model, await asyncio.to_thread(self._stored.get, key), started)
            return self.records.get(model)

    async def update(
        self, model: str, change: Callable[[ModelRecord | None], ModelRecord | None]
    ) -> ModelRecord | None:
        """Compare and swap. `change` runs in a thread, perhaps several times; what it raises comes through."""
        key = self._key(model)
        async with self._locks.setdefault(model, asyncio.Lock()):
            started = time.monotonic()
            record = await asyncio.to_thread(self._stored.update, key, change)
            self._remember(model, record, started)
            return record

    async def refresh(self) -> dict[str, Failure]:
        """Read the records that have changed. Returns those that cannot be read, which keep their last value."""
        listed = await asyncio.to_thread(self._stored.versions, self.name)
        versions = {key.removeprefix(f"{self.name}/"): version for key, version in listed.items()}
        unreadable = {}
        for model in versions.keys() | self.records.keys():
            if model not in versions or versions[model] != self._versions.get(model):
                try:
                    await self.read(model)
                except ServiceError as error:
                    unreadable[model] = Failure.of(error)
        self._versions = {model: version for model, version in versions.items() if model not in unreadable}
        return unreadable

    def _remember(self, model: str, record: ModelRecord | None, time_asked: float) -> None:
        if record is None:
            self.records.pop(model, None)
            self._read_times.pop(model, None)
        else:
            self.records[model] = record
            self._read_times[model] = time_asked

    def _key(self, model: str) -> str:
        return f"{self.name}/{check_name(model, 'model name')}"
