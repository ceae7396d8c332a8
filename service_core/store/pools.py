"""A pool is a set of runtime replicas that serve the same models. Each model is one record in the store."""

import asyncio
import time
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, Literal, TypeVar

import msgspec

from service_core.errors import NotFound, ServiceError
from service_core.failure import Failure
from service_core.options.adapters import Kind
from service_core.options.load import LoadOptions, given_options
from service_core.store import Store
from service_core.store.records import Records
from service_core.store.references import check_model_name, check_name

T = TypeVar("T")

POOLS = "pools"
REPLICAS = "replicas"
# The load options of format 1.
_FIRST_OPTIONS = frozenset(
    {"backend", "device", "device_ids", "ranks", "memory_fraction", "kv_cache_fraction", "kv_cache_tokens"}
    | {"cross_kv_cache_fraction", "max_batch_size", "max_num_tokens", "lora_slots", "lora_host_bytes", "executor"}
    | {"prefix_reuse", "chunked_prefill", "cuda_graphs", "overlap", "prompt_lookup_tokens"}
    | {"attention_window", "sink_tokens"}
)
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
    labels: dict[str, str] = {}


class Version(msgspec.Struct, frozen=True):
    """What a worker is started with."""

    artifact: str
    options: LoadOptions


class Canary(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    artifact: str
    options: LoadOptions
    traffic: float
    # What becomes of the adapters at its promotion.
    adapters: Literal["keep", "drop"] | None
    # Whether requests that name an adapter may go to it.
    takes_adapters: bool

    @property
    def version(self) -> Version:
        return Version(self.artifact, self.options)


class ModelRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A later release's field is refused: this replica would serve without it, and drop it at its next write."""

    # Both as `name@sha256:...`. An unloaded model has neither: its record only keeps its adapters.
    artifact: str = ""
    previous_artifact: str = ""
    options: LoadOptions = LoadOptions()
    previous_options: LoadOptions = LoadOptions()
    # By `adapter_key`.
    adapters: dict[str, AdapterRecord] = {}
    canary: Canary | None = None
    labels: dict[str, str] = {}
    # New with each write. S3 versions an object by its content, so a change that was undone could go unnoticed.
    stamp: str = ""

    @property
    def version(self) -> Version:
        return Version(self.artifact, self.options)

    @property
    def format_version(self) -> int:
        """Release 0.1 passes over what it does not know, and would serve a tenant's adapters to all. It refuses 2."""
        given = (*given_options(self.options), *given_options(self.previous_options))
        new_options = any(name.partition(".")[0] not in _FIRST_OPTIONS for name in given)
        new_adapters = any("/" in key or adapter.labels for key, adapter in self.adapters.items())
        return 2 if new_options or new_adapters or self.canary or self.labels else 1

    def key_of(self, name: str, tenant: str) -> str | None:
        """The adapter that a name means to a tenant: its own, or else one that belongs to none."""
        keys = () if "/" in name else (adapter_key(name, tenant), name)
        return next((key for key in keys if key in self.adapters), None)

    def adapters_of(self, tenant: str) -> dict[str, AdapterRecord]:
        """Those that it may use, by key."""
        return {key: one for key, one in self.adapters.items() if self.key_of(split_key(key)[0], tenant) == key}


def adapter_key(name: str, tenant: str) -> str:
    return f"{tenant}/{name}" if tenant else name


def split_key(key: str) -> tuple[str, str]:
    """An adapter's name and tenant."""
    tenant, _, name = key.rpartition("/")
    return name, tenant


Change = Callable[[ModelRecord | None], ModelRecord | None]
# Takes a model's name, and its record before and after a change. It runs in a thread.
Observer = Callable[[str, ModelRecord | None, ModelRecord | None], None]


def pool_records(store: Store) -> Records[ModelRecord]:
    return store.records(POOLS, ModelRecord, 2, remedy='Restore it, or unload the model with adapters="drop".')


def model_not_found(name: str) -> NotFound:
    return NotFound("MODEL_NOT_FOUND", f"No model {name!r} is served. Load it first; `enginehouse models` lists them.")


class Pool:
    """One replica's view of the records. It never goes back in time."""

    def __init__(self, store: Store, name: str, observer: Observer | None = None) -> None:
        self.name = check_name(name, "pool name")
        self._observer = observer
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
        key, before = self._key(model), None

        def stamped(old: ModelRecord | None) -> ModelRecord | None:
            nonlocal before
            before = old
            return _stamped(old, change(old))

        def write() -> ModelRecord | None:
            after = self._stored.update(key, stamped)
            if self._observer:
                self._observer(model, before, after)
            return after

        async with self._locks.setdefault(model, asyncio.Lock()):
            started = time.monotonic()
            record = await _in_thread(write)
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
