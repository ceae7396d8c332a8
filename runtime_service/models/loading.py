"""An explicit load: decides what becomes of the model's adapters, and writes its record once it runs."""

import asyncio
import contextlib
from typing import Literal

import msgspec

from model_formats.adapters.fit import some
from runtime_service.models.instance import ModelInstance
from runtime_service.models.served import Served
from runtime_service.models.slot import Replica
from service_core.errors import Aborted, FailedPrecondition, InvalidArgument
from service_core.labels import relabelled
from service_core.options.load import LoadOptions
from service_core.store.manifest import Artifact
from service_core.store.pools import AdapterRecord, Canary, ModelRecord, Version

AdapterChoice = Literal["keep", "drop"] | None


class Order(msgspec.Struct, frozen=True):
    # Without them, a served model or its canary keeps its own.
    options: LoadOptions | None = None
    adapters: AdapterChoice = None
    # Makes it a canary.
    traffic: float | None = None
    labels: dict[str, str] = {}
    # The record that the order was derived from, whose versions must still be served.
    based_on: ModelRecord | None = None


class Loading:
    def __init__(self, replica: Replica, served: Served, artifact: Artifact, order: Order) -> None:
        self._replica = replica
        self._served = served
        self._artifact = artifact
        self._order = order
        self._adapters = order.adapters
        self._vetted: set[str] = set()
        self._same_weights = False

    async def run(self) -> None:
        served, order = self._served, self._order
        record = await self._replica.pool.read(served.name)
        options = record.options if record else LoadOptions()
        if record and record.canary and record.canary.artifact == self._artifact.reference and self._is_canary:
            options, self._adapters = record.canary.options, self._adapters or record.canary.adapters
        version = Version(self._artifact.reference, order.options or options)
        self._check(record, version)
        if version.options.idle_seconds and not version.options.may_sleep:
            raise InvalidArgument("CONFLICTING_OPTIONS", "idle_seconds needs allow_sleep. Leave one out.")
        await self._require_choice(record)
        if record and self._is_canary:
            self._same_weights = await self._has_same_weights(record)
        slot = served.canary if self._is_canary or served.canary.running(version) else served.stable
        # A load serves the artifact's own weights, also where they were updated.
        if (instance := slot.running(version)) and not instance.worker.weights_version:
            with instance.in_use():
                (await instance.awake()).close()
            await self._commit(instance)
        else:
            beside = served.stable.instance if self._is_canary else None
            await slot.replace(self._artifact, version.options, self._vet, self._commit, beside)
        if not self._is_canary:
            self._replica.updates.follow(served.name, None)
        served.settle()

    @property
    def _is_canary(self) -> bool:
        return self._order.traffic is not None

    def _check(self, record: ModelRecord | None, version: Version) -> None:
        record, base, name = record or ModelRecord(), self._order.based_on, self._served.name
        relabelled(record.labels, self._order.labels)
        if base and (base.version, base.canary) != (record.version, record.canary):
            raise Aborted("MODEL_CHANGED", f"Another call changed {name} meanwhile. Look at it, and try again.")
        if not self._is_canary:
            if record.canary and version not in (record.version, record.canary.version):
                raise FailedPrecondition(
                    "CANARY_IN_PROGRESS", f"{name} has the canary {record.canary.artifact}. Promote or cancel it first."
                )
        elif not record.artifact:
            raise FailedPrecondition(
                "NO_STABLE_VERSION", f"A canary runs beside a served model, and {name} is none. Leave out traffic."
            )
        elif version == record.version:
            raise InvalidArgument(
                "INVALID_FIELD", f"traffic needs another artifact or other options than {name} is served with."
            )

    async def _has_same_weights(self, record: ModelRecord) -> bool:
        old = await asyncio.to_thread(self._replica.store.artifacts.get, record.artifact)
        return old.manifest.weights_digest == self._artifact.manifest.weights_digest

    def _unvetted(self, record: ModelRecord | None) -> dict[str, AdapterRecord]:
        if record is None or self._adapters == "drop" or record.artifact == self._artifact.reference:
            return {}
        return {name: adapter for name, adapter in record.adapters.items() if adapter.digest not in self._vetted}

    async def _require_choice(self, record: ModelRecord | None) -> None:
        weights = self._artifact.manifest.weights_digest
        strangers = [name for name, adapter in self._unvetted(record).items() if adapter.weights_digest != weights]
        if not (record and strangers) or self._adapters:
            return
        if record.artifact and await self._has_same_weights(record):
            return  # An earlier swap kept them on these weights.
        raise FailedPrecondition(
            "ADAPTERS_UNDECIDED",
            f"{self._artifact.reference} has other base weights than {len(strangers)} of the model's adapters "
            f'were put on ({some(sorted(strangers))}). Say adapters="keep" or adapters="drop".',
        )

    async def _vet(self, new: ModelInstance) -> None:
        record = self._replica.pool.known(self._served.name)
        if record and (adapters := self._unvetted(record)):
            await self._require_choice(record)
            await self._replica.adapters.check_swap(msgspec.structs.replace(record, adapters=adapters), new)
            self._vetted |= {adapter.digest for adapter in adapters.values()}

    async def _commit(self, new: ModelInstance) -> None:
        store, held = self._replica.store, contextlib.ExitStack()
        await asyncio.to_thread(held.enter_context, store.hold([self._artifact.digest]))
        try:
            # It may have been collected while it was loading.
            await asyncio.to_thread(store.artifacts.manifest, self._artifact.digest)
            # Adapters may have been put meanwhile.
            while self._unvetted(await self._replica.pool.update(self._served.name, lambda old: self._next(old, new))):
                await self._vet(new)
        finally:
            await asyncio.to_thread(held.close)

    def _next(self, old: ModelRecord | None, new: ModelInstance) -> ModelRecord:
        version = Version(self._artifact.reference, new.options)
        self._check(old, version)
        old = old or ModelRecord()
        if self._unvetted(old):
            return old
        labels = relabelled(old.labels, self._order.labels)
        if self._order.traffic is not None:
            canary = Canary(
                artifact=version.artifact,
                options=version.options,
                traffic=self._order.traffic,
                adapters=self._adapters,
                takes_adapters=self._adapters == "keep" or (not self._adapters and self._same_weights),
            )
            return msgspec.structs.replace(old, canary=canary, labels=labels)
        same = old.version == version
        return ModelRecord(
            artifact=version.artifact,
            previous_artifact=old.previous_artifact if same else old.artifact,
            options=version.options,
            previous_options=old.previous_options if same else old.options,
            adapters={} if self._adapters == "drop" else old.adapters,
            canary=old.canary if old.canary and old.canary.version != version else None,
            labels=labels,
        )
