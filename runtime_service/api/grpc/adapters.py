"""AdapterService."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from pathlib import Path

from msgspec.structs import replace

from enginehouse.v1 import adapter_pb2 as pb
from enginehouse.v1.common_pb2 import FileChunk
from model_formats.adapters.files import wanted_put_files
from model_formats.adapters.fit import require_lora, require_tables
from runtime_service.adapters.registry import AdapterRegistry, find
from runtime_service.models.catalog import Models
from service_core.digests import DIGEST
from service_core.errors import DataLoss, InvalidArgument, NotFound, PermissionDenied
from service_core.labels import checked_labels, has_labels
from service_core.locations import Locations
from service_core.options.adapters import Kind
from service_core.rpc.caller import caller
from service_core.rpc.handlers import Context
from service_core.rpc.incoming import Incoming
from service_core.rpc.messages import refuse_unknown_fields, to_message
from service_core.rpc.paging import page
from service_core.store import Store
from service_core.store.history import History
from service_core.store.pools import AdapterRecord, ModelRecord, adapter_key, model_not_found, split_key
from service_core.store.references import check_name

# A `generate` token may call the first, and an `adapt` token the second too.
READ_METHODS = ("GetAdapter", "ListAdapters", "ListAdapterVersions")
WRITE_METHODS = ("PutLora", "PutPromptTable", "DeleteAdapter", "GetAdapterUpload")
MAX_UPLOAD_BYTES = 16 << 30
_KINDS = {pb.ADAPTER_KIND_LORA: "lora", pb.ADAPTER_KIND_PROMPT_TABLE: "prompt_table"}

Parts = AsyncIterator[pb.PutLoraRequest | pb.PutPromptTableRequest]


class AdapterServicer:
    def __init__(
        self,
        models: Models,
        registry: AdapterRegistry,
        history: History,
        locations: Locations,
        store: Store,
        home: Path,
    ) -> None:
        self._models, self._registry, self._history = models, registry, history
        self._locations, self._store = locations, store
        self._incoming = Incoming(home / "incoming/adapters", MAX_UPLOAD_BYTES)

    async def PutLora(self, requests: Parts, context: Context) -> pb.PutLoraResponse:
        return pb.PutLoraResponse(adapter=await self._put("lora", aiter(requests)))

    async def PutPromptTable(self, requests: Parts, context: Context) -> pb.PutPromptTableResponse:
        return pb.PutPromptTableResponse(adapter=await self._put("prompt_table", aiter(requests)))

    async def GetAdapter(self, request: pb.GetAdapterRequest, context: Context) -> pb.GetAdapterResponse:
        tenant = _tenant(request.tenant)
        found = find(request.model, await self._record(request.model), request.name, tenant)
        return pb.GetAdapterResponse(adapter=self._messages(request.model, [found])[0])

    async def ListAdapters(self, request: pb.ListAdaptersRequest, context: Context) -> pb.ListAdaptersResponse:
        tenant = _tenant(request.tenant)
        record = await self._record(request.model)
        visible = record.adapters if caller().role == "manage" and not tenant else record.adapters_of(tenant)
        chosen = (
            (key, one)
            for key, one in visible.items()
            if (not request.kind or one.kind == _KINDS.get(request.kind)) and has_labels(one.labels, request.labels)
        )
        entries, token = page(
            chosen, lambda item: " ".join(split_key(item[0])).rstrip(), request.page_size, request.page_token
        )
        return pb.ListAdaptersResponse(adapters=self._messages(request.model, entries), next_page_token=token)

    async def ListAdapterVersions(
        self, request: pb.ListAdapterVersionsRequest, context: Context
    ) -> pb.ListAdapterVersionsResponse:
        tenant = _tenant(request.tenant)
        key, _ = find(request.model, record := await self._record(request.model), request.name, tenant)
        versions = (await asyncio.to_thread(self._history.of_adapters, request.model, record))[key]
        return pb.ListAdapterVersionsResponse(versions=self._messages(request.model, [(key, one) for one in versions]))

    async def DeleteAdapter(self, request: pb.DeleteAdapterRequest, context: Context) -> pb.DeleteAdapterResponse:
        tenant = _tenant(request.tenant)
        await self._record(request.model)
        await self._registry.delete(request.model, request.name, tenant)
        return pb.DeleteAdapterResponse()

    async def GetAdapterUpload(
        self, request: pb.GetAdapterUploadRequest, context: Context
    ) -> pb.GetAdapterUploadResponse:
        return pb.GetAdapterUploadResponse(received=await asyncio.to_thread(self._incoming.received, request.id))

    async def _put(self, kind: Kind, parts: Parts) -> pb.Adapter:
        header = _checked_header(await anext(parts, None), kind)
        key, labels = adapter_key(header.name, _tenant(header.tenant)), checked_labels(header.labels)
        limits = (await self._models.latest(header.model)).artifact.manifest.limits
        (require_lora if kind == "lora" else require_tables)(limits)
        if header.source and caller().role != "manage":
            await self._require_known(header)
        async with AsyncExitStack() as stack:
            scratch = Path(stack.enter_context(self._registry.scratch()))
            if not header.source:
                source = await stack.enter_async_context(
                    self._incoming.receive(_chunks(parts), header.resumable, scratch)
                )
            elif header.HasField("resumable") or (await anext(parts, None)) is not None:
                raise InvalidArgument("INVALID_UPLOAD", "Give either a source or file chunks, and not both.")
            else:
                source = await asyncio.to_thread(self._fetch, header, scratch)
            instance = await self._models.latest(header.model)
            adapter = await self._registry.put(header.model, instance, kind, key, source, header.task, labels)
        return self._messages(header.model, [(key, adapter)])[0]

    async def _require_known(self, header: pb.AdapterHeader) -> None:
        """The server's own reach, into its folders, buckets, hub account and store, includes others' adapters."""
        record = await self._record(header.model)
        own = {key: one for key, one in record.adapters.items() if split_key(key)[1] == caller().tenant}
        record = replace(record, adapters=own)
        versions = await asyncio.to_thread(self._history.of_adapters, header.model, record)
        if not any(one.digest == header.source for each in versions.values() for one in each):
            raise PermissionDenied(
                "SOURCE_NOT_ALLOWED",
                "A tenant's source must be the digest of a version of one of its own adapters. Upload any other files.",
            )

    async def _record(self, model: str) -> ModelRecord:
        if (record := await self._models.record(model)) is None:
            raise model_not_found(model)
        return record

    def _fetch(self, header: pb.AdapterHeader, scratch: Path) -> Path:
        if not DIGEST.fullmatch(header.source):
            return self._locations.fetch(
                header.source, scratch, revision=header.revision, wanted=wanted_put_files, patient=False
            ).path
        try:
            self._store.blobs.fetch(header.source, scratch / "adapter")
        except DataLoss as error:
            if error.reason != "BLOB_MISSING":
                raise
            raise NotFound(
                "SOURCE_NOT_FOUND", f"The store has no adapter {header.source}. It may have been collected."
            ) from None
        return scratch / "adapter"

    def _messages(self, model: str, entries: list[tuple[str, AdapterRecord]]) -> list[pb.Adapter]:
        tiers: dict[str, str] = {}
        for instance in reversed(self._models.instances(model)):
            tiers |= dict.fromkeys(instance.stats.host_adapters, "host")
            tiers |= dict.fromkeys(instance.stats.device_adapters, "device")
        return [
            to_message(one, pb.Adapter, model=model, name=name, tenant=tenant, residency=tiers.get(one.digest, "store"))
            for (name, tenant), one in ((split_key(key), one) for key, one in entries)
        ]


def _tenant(named: str) -> str:
    """Whose adapters a call is about. Only a manager may name another than its own."""
    who = caller()
    if named in ("", who.tenant):
        return who.tenant
    who.require("manage")
    return check_name(named, "tenant")


def _checked_header(first: pb.PutLoraRequest | pb.PutPromptTableRequest | None, kind: Kind) -> pb.AdapterHeader:
    if first is None or not first.HasField("header"):
        raise InvalidArgument("INVALID_UPLOAD", "The first message must be the header.")
    header = first.header
    refuse_unknown_fields(first)
    refuse_unknown_fields(header)
    check_name(header.name, "adapter name")
    if header.task and kind == "lora":
        raise InvalidArgument("INVALID_UPLOAD", "task chooses among prompt tables, and means nothing for LoRA.")
    if header.revision and (not header.source or DIGEST.fullmatch(header.source)):
        raise InvalidArgument("INVALID_LOCATION", "Only a hub id has a revision.")
    return header


async def _chunks(parts: Parts) -> AsyncIterator[FileChunk]:
    async for part in parts:
        if not part.HasField("chunk"):
            raise InvalidArgument("INVALID_UPLOAD", "Only file chunks may follow the header.")
        yield part.chunk
