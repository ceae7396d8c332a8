"""An explicit load: decides what becomes of the model's adapters, and writes its record once it runs."""

import asyncio
import contextlib
from typing import Literal

import msgspec

from model_formats.adapters.fit import some
from runtime_service.models.instance import ModelInstance
from runtime_service.models.served import Replica, Served
from service_core.errors import FailedPrecondition
from service_core.options.load import LoadOptions
from service_core.store.manifest import Artifact
from service_core.store.pools import AdapterRecord, ModelRecord

AdapterChoice = Literal["keep", "drop"] | None


class Loading:
    def __init__(self, replica: Replica, served: Served, artifact: Artifact, adapters: AdapterChoice) -> None:
        self._replica = replica
        self._served = served
        self._artifact = artifact
        self._adapters = adapters
        self._vetted: set[str] = set()

    async def run(self, options: LoadOptions | None) -> None:
        """Without `options`, a served model keeps its own."""
        served = self._served
        record = await self._replica.pool.read(served.name)
        options = options or (record.options if record else LoadOptions())
        await self._require_choice(record)
        if served.instance and served.runs(self._artifact.reference, options):
            await self._commit(served.instance)
        else:
            await served.replace(self._artifact, options, self._vet, self._commit)

    def _unvetted(self, record: ModelRecord | None) -> dict[str, AdapterRecord]:
        if record is None or self._adapters == "drop" or record.artifact == self._artifact.reference:
            return {}
        return {name: adapter for name, adapter in record.adapters.items() if adapter.digest not in self._vetted}

    async def _require_choice(self, record: ModelRecord | None) -> None:
        weights = self._artifact.manifest.weights_digest
        strangers = [name for name, adapter in self._unvetted(record).items() if adapter.weights_digest != weights]
        if not (record and strangers) or self._adapters:
            return
        if record.artifact:
            old = await asyncio.to_thread(self._replica.store.artifacts.get, record.artifact)
            if old.manifest.weights_digest == weights:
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
        reference = self._artifact.reference
        if old is None:
            return ModelRecord(artifact=reference, options=new.options)
        if self._unvetted(old):
            return old
        same = (old.artifact, old.options) == (reference, new.options)
        return ModelRecord(
            artifact=reference,
            previous_artifact=old.previous_artifact if same else old.artifact,
            options=new.options,
            previous_options=old.previous_options if same else old.options,
            adapters={} if self._adapters == "drop" else old.adapters,
        )
