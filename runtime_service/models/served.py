"""One served name on this replica: its stable version, and perhaps a canary beside it."""

import asyncio
import contextlib
import hashlib
import random
from collections.abc import AsyncIterator, Callable
from typing import Literal

from runtime_service.models.instance import ModelInstance
from runtime_service.models.slot import Replica, Slot
from service_core.failure import Failure
from service_core.store.pools import ModelRecord, Version

State = Literal["loading", "ready", "asleep", "failed"]
# In these, a model takes requests.
SERVING = frozenset({"ready", "asleep"})


class Served:
    """Every change happens inside `changing`, so one at a time."""

    def __init__(self, name: str, replica: Replica, on_change: Callable[[], None]) -> None:
        self.name = name
        # Unfinished calls to load it. The first writes its record only once the model runs.
        self.loads = 0
        self._pool, self._updates = replica.pool, replica.updates
        self._on_change = on_change
        self._lock = asyncio.Lock()
        self._changes = 0
        # The canary that `converge` is loading.
        self._following: Version | None = None
        self._retiring: set[asyncio.Task[None]] = set()
        self.stable = Slot(name, replica, on_change, self._retiring)
        self.canary = Slot(name, replica, on_change, self._retiring)

    @property
    def record(self) -> ModelRecord | None:
        return self._pool.records.get(self.name)

    @property
    def busy(self) -> bool:
        return self._changes > 0

    @property
    def state(self) -> State:
        if instance := self.stable.ready:
            return "failed" if self.loss else state_of(instance)
        return "failed" if self.stable.failure and not self.busy and not self.due else "loading"

    @property
    def loss(self) -> Failure | None:
        """Set while the stable version refuses requests, since the weights of its update have gone."""
        error = self.stable.ready and self._updates.loss(self.name, self.stable.ready)
        return Failure.of(error) if error else None

    @property
    def weights_version(self) -> str:
        return self._updates.version(self.name)

    @property
    def due(self) -> bool:
        """Whether `converge` has work to do now."""
        record = self.record
        canary = record.canary.version if record and record.canary else None
        return self.stable.due(record.version if record else None) or self.canary.due(canary)

    @property
    def converged(self) -> bool:
        if (record := self.record) is None or not self.stable.running(record.version):
            return False
        return record.canary is None or self.canary.running(record.canary.version) is not None

    @property
    def vacant(self) -> bool:
        return not (self.stable.instance or self.canary.instance or self.busy or self._retiring or self.record)

    def choose(self, session_id: str, adapted: bool) -> ModelInstance | None:
        """The instance for a request. The stable one takes all while the canary cannot."""
        record = self.record
        if record and (canary := record.canary) and (canary.takes_adapters or not adapted):
            # The same on every replica. More traffic only adds sessions, and each canary gets others.
            point = _point(f"{canary.artifact} {session_id}") if session_id else random.random()
            if point < canary.traffic and (instance := self.canary.running(canary.version)):
                return instance
        return self.stable.ready

    def side_of(self, instance: ModelInstance) -> str:
        """Empty unless there is a canary."""
        if not (self.record and self.record.canary):
            return ""
        return "canary" if instance is self.canary.instance else "stable"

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

    def make_way(self) -> None:
        """Interrupt a canary's load, if its cancellation or a restart of the stable version is waiting behind it."""
        if self._canary_is_unwanted() or self._stable_comes_first():
            self.canary.interrupt()

    def settle(self) -> None:
        """Follow a promotion or a cancellation, which start nothing. No change may be under way."""
        record = self.record
        if record and self.canary.running(record.version):
            self.stable, self.canary = self.canary, self.stable
        if not (record and record.canary):
            self.canary.clear()
        if instance := self.stable.instance:
            self._updates.follow(self.name, instance.artifact.reference)

    async def converge(self) -> None:
        """Do what the pool's record says."""
        if (record := self.record) is None:
            await self.unload()
            return
        self.settle()
        if self.stable.due(record.version):
            await self.stable.converge(record.version)
        elif record.canary and self.canary.due(record.canary.version):
            self._following = record.canary.version
            await self.canary.converge(self._following, beside=self.stable.instance)
            self._following = None

    async def unload(self) -> None:
        """New requests stop at once; returns when the running ones have ended."""
        self.stable.clear()
        self.canary.clear()
        self._updates.follow(self.name, None)
        self._on_change()
        if self._retiring:
            await asyncio.wait(self._retiring)

    def _canary_is_unwanted(self) -> bool:
        """The record no longer names the canary that is loading, on either side."""
        record, loading = self.record, self._following
        if loading is None or record is None:
            return loading is not None
        return loading != record.version and not (record.canary and loading == record.canary.version)

    def _stable_comes_first(self) -> bool:
        if (record := self.record) is None or not self.stable.due(record.version):
            return False
        # A canary that is promoted while it loads is the new stable version. It may go on if the old one still serves.
        promoted = self._following == record.version
        return not (promoted and self.stable.ready)


def state_of(instance: ModelInstance) -> State:
    return "asleep" if instance.asleep else "ready"


def _point(key: str) -> float:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6], "big") / 2**48
