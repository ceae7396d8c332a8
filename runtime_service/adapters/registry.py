"""Adapter names, which live in each model's pool record, and the content that they stand for."""

import asyncio
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from msgspec.structs import replace

from model_executors.protocol import TensorFile
from model_formats.adapters.fit import check_fit, some
from model_formats.adapters.modules import in_order
from model_formats.adapters.stored import read_header
from runtime_service.adapters.local_files import LocalFiles, has_base_weights
from runtime_service.adapters.tasks import Children, Import
from runtime_service.models.instance import ModelInstance
from service_core.audit import audit
from service_core.digests import DIGEST, digest_file
from service_core.errors import (
    AlreadyExists,
    DataLoss,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unavailable,
)
from service_core.labels import relabelled
from service_core.options.adapters import Kind
from service_core.processes.children import ForkServer
from service_core.rpc.caller import caller
from service_core.store import Store
from service_core.store.manifest import File
from service_core.store.pools import AdapterRecord, Canary, ModelRecord, Pool, adapter_key, model_not_found, split_key
from service_core.store.references import check_name

_KIND_NAMES = {"lora": "a LoRA adapter", "prompt_table": "a prompt table"}


@dataclass(frozen=True)
class Pinned:
    """One version of an adapter, whose file stays in place until `release` is called, once."""

    digest: str
    file: TensorFile
    rows: int
    release: Callable[[], None]


class AdapterRegistry:
    def __init__(self, store: Store, pool: Pool, forks: ForkServer, folder: Path) -> None:
        self._store, self._pool = store, pool
        self._folder = folder / "adapters"
        self._children = Children(forks)
        # One import at a time for each tenant, so that its puts leave children for the others' requests.
        self._importing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._files = LocalFiles(store, self._children, self._folder)

    def scratch(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(dir=self._folder)

    async def pin(self, model: str, instance: ModelInstance, kind: Kind, reference: str, tenant: str = "") -> Pinned:
        """`reference` is `name`, or `name@sha256:...` to insist on one version."""
        name, at, digest = reference.partition("@")
        if at and not DIGEST.fullmatch(digest):
            raise InvalidArgument(
                "INVALID_REFERENCE", f"In {reference[:200]!r}, 'sha256:' and 64 hex digits must follow the '@'."
            )
        record = self._pool.records.get(model)
        adapter = record.adapters.get(record.key_of(name, tenant) or "") if record else None
        if record is None or adapter is None or adapter.kind != kind or digest not in ("", adapter.digest):
            await self._pool.read(model)
            _, adapter = find(model, record := self._pool.records.get(model), name, tenant)
            _check_use(name, adapter, kind, digest)
        assert record is not None
        if _put_for_next_weights(record, adapter, instance):
            raise _swapping(model)
        try:
            file, release = await self._files.pin(instance, adapter.digest, adapter.size)
        except (InvalidArgument, FailedPrecondition):
            if _is_current(instance, record):
                raise
            # It fits the artifact that this replica has yet to load, such as one with a higher rank limit.
            raise _swapping(model) from None
        return Pinned(adapter.digest, file, adapter.virtual_tokens, release)

    async def put(
        self, model: str, instance: ModelInstance, kind: Kind, key: str, source: Path, task: str, labels: dict[str, str]
    ) -> AdapterRecord:
        """The name moves last, so a failure at any point leaves the previous version in place."""
        with instance.in_use(), self.scratch() as scratch, ExitStack() as held:
            stored = Path(scratch, "stored.safetensors")
            reading = Import(kind=kind, source=str(source), task=task, spec=instance.spec, output=str(stored))
            async with self._importing[tenant] if (tenant := caller().tenant) else nullcontext():
                await self._import(reading, instance)
            adapter = await asyncio.to_thread(_describe, stored, instance)
            held.callback((await self._files.pin(instance, adapter.digest, adapter.size, stored))[1])
            lease = ExitStack()
            try:
                # The version that it replaces is in no record until the history has it.
                old = (self._pool.known(model) or ModelRecord()).adapters.get(key, adapter)
                await asyncio.to_thread(lease.enter_context, self._store.hold({adapter.digest, old.digest}))
                await asyncio.to_thread(self._keep, stored, adapter)
                adapter = await self._name(model, instance, key, replace(adapter, labels=labels))
                audit(f"put_{kind}", model=model, adapter=key, digest=adapter.digest, version=adapter.version)
                return adapter
            finally:
                await asyncio.to_thread(lease.close)

    async def delete(self, model: str, name: str, tenant: str) -> None:
        key = adapter_key(name, tenant)

        def remove(record: ModelRecord | None) -> ModelRecord:
            if find(model, record, name, tenant)[0] != key:
                raise PermissionDenied("ADAPTER_IS_SHARED", f"{name!r} is shared, and is not {tenant}'s to delete.")
            assert record is not None
            return replace(record, adapters={other: one for other, one in record.adapters.items() if other != key})

        await self._change(model, key, remove)
        audit("delete_adapter", model=model, adapter=key)

    async def check_swap(self, record: ModelRecord, instance: ModelInstance) -> None:
        """Refuse a swap to an artifact that cannot serve every adapter. Leaves them ready for it."""
        misfits = {}
        for name, adapter in sorted(record.adapters.items()):
            try:
                (await self._files.pin(instance, adapter.digest, adapter.size))[1]()
            except (InvalidArgument, FailedPrecondition) as error:
                misfits[name] = error.message
        if misfits:
            name, message = next(iter(misfits.items()))
            raise FailedPrecondition(
                "ADAPTERS_DO_NOT_FIT",
                f"The new artifact cannot serve these adapters: {some(list(misfits))}. Delete them, or load with "
                f'adapters="drop". For {name}: {message}',
            )

    def forget(self, instance: ModelInstance) -> None:
        """Free the disk space of an artifact's adapters, unless a model is still served from it."""
        served = (one for record in self._pool.records.values() for one in (record, record.canary) if one)
        if not any(_is_current(instance, one) for one in served):
            self._files.discard(lambda key: key[0] == instance.artifact.digest)

    def _keep(self, stored: Path, adapter: AdapterRecord) -> None:
        """A put is how a damaged adapter is mended, so a copy that the store has is checked first."""
        with suppress(DataLoss):
            self._store.blobs.fetch(adapter.digest, stored.with_name("earlier"))
        self._store.blobs.put([File(stored.name, adapter.digest, adapter.size)], stored.parent)

    async def _import(self, task: Import, instance: ModelInstance) -> None:
        task = replace(task, tower=instance.pictures is not None, framing=instance.framing)
        try:
            await self._children.run(task)
        except InvalidArgument as refusal:
            # The tensors may be mere copies of the base weights, which few adapters make it worth fetching.
            if refusal.reason != "UNUSED_TENSOR" or task.kind != "lora" or not has_base_weights(instance):
                raise
            with self.scratch() as scratch:
                base = await asyncio.to_thread(self._files.base_weights, instance, Path(scratch))
                await base.read(lambda: self._children.run(replace(task, checkpoint=str(base.folder / "checkpoint"))))

    async def _name(self, model: str, instance: ModelInstance, key: str, adapter: AdapterRecord) -> AdapterRecord:
        (name, tenant), who = split_key(key), caller()

        def insert(record: ModelRecord | None) -> ModelRecord:
            if record is None or not record.artifact:
                raise model_not_found(model)
            if not _is_current(instance, record):
                raise _swapping(model)
            old = record.adapters.get(key)
            if old and old.kind != adapter.kind:
                raise AlreadyExists(
                    "WRONG_ADAPTER_KIND", f"{name!r} is {_KIND_NAMES[old.kind]}. Delete it, or choose another name."
                )
            if (
                who.tenant
                and not old
                and sum(split_key(own)[1] == tenant for own in record.adapters) >= who.max_adapters
            ):
                raise FailedPrecondition(
                    "TOO_MANY_ADAPTERS", f"This token may have {who.max_adapters} adapters on a model. Delete one."
                )
            new = adapter
            if old:
                new = old if old.digest == adapter.digest else replace(adapter, version=old.version + 1)
            new = replace(new, labels=relabelled(old.labels if old else {}, adapter.labels))
            return replace(record, adapters=record.adapters | {key: new})

        return find(model, await self._change(model, key, insert), name, tenant)[1]

    async def _change(
        self, model: str, key: str, change: Callable[[ModelRecord | None], ModelRecord]
    ) -> ModelRecord | None:
        before = self._pool.records.get(model)
        record = await self._pool.update(model, change)
        if before and (old := before.adapters.get(key)):
            named = (one.digest for served in self._pool.records.values() for one in served.adapters.values())
            if old.digest not in named:
                self._files.discard(lambda file: file[1] == old.digest)
        return record


def find(model: str, record: ModelRecord | None, name: str, tenant: str) -> tuple[str, AdapterRecord]:
    """The adapter that the name means to that tenant, after its key."""
    if record is None:
        raise model_not_found(model)
    if (key := record.key_of(check_name(name, "adapter name"), tenant)) is None:
        raise NotFound("ADAPTER_NOT_FOUND", f"The model {model!r} has no adapter {name!r}. Put it first.")
    return key, record.adapters[key]


def _is_current(instance: ModelInstance, record: ModelRecord | Canary) -> bool:
    return record.artifact.endswith(instance.artifact.digest)


def _put_for_next_weights(record: ModelRecord, adapter: AdapterRecord, instance: ModelInstance) -> bool:
    """Whether another replica has swapped to other weights and taken this adapter, while this one has yet to swap."""
    if record.canary and _is_current(instance, record.canary):
        return False
    return (
        not _is_current(instance, record)
        and adapter.weights_digest != instance.artifact.manifest.weights_digest
        and adapter.update_time > instance.create_time
    )


def _swapping(model: str) -> Unavailable:
    return Unavailable("MODEL_SWAPPING", f"{model} is being swapped to another artifact. Try again.")


def _check_use(name: str, adapter: AdapterRecord, kind: Kind, digest: str) -> None:
    if adapter.kind != kind:
        raise InvalidArgument(
            "WRONG_ADAPTER_KIND", f"{name!r} is {_KIND_NAMES[adapter.kind]}, so it goes in {adapter.kind}, not {kind}."
        )
    if digest not in ("", adapter.digest):
        raise NotFound(
            "ADAPTER_VERSION_NOT_FOUND",
            f"{name!r} is now {adapter.digest}. To serve {digest}, put it with that digest as its source.",
        )


def _describe(stored: Path, instance: ModelInstance) -> AdapterRecord:
    header = read_header(stored)
    check_fit(header, instance.spec, instance.artifact.manifest.limits)
    adapter = AdapterRecord(
        kind=header.label.kind,
        digest=digest_file(stored),
        size=stored.stat().st_size,
        version=1,
        update_time=datetime.now(timezone.utc),
        weights_digest=instance.artifact.manifest.weights_digest,
    )
    if adapter.kind == "prompt_table":
        return replace(adapter, virtual_tokens=header.spans["rows"].shape[0])
    modules = header.modules()
    targets = {key.module for key in modules}
    rank = max(parts["down"].shape[0] for parts in modules.values())
    return replace(adapter, rank=rank, targets=tuple(in_order(targets)))
