"""AdapterService."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from pathlib import Path

from enginehouse.v1 import adapter_pb2 as pb
from enginehouse.v1.common_pb2 import FileChunk
from model_formats.adapters.files import wanted_adapter_files
from model_formats.adapters.fit import require_lora, require_tables
from runtime_service.adapters.registry import AdapterRegistry, find
from runtime_service.models.catalog import Models
from service_core.digests import DIGEST
from service_core.errors import DataLoss, InvalidArgument, NotFound
from service_core.locations import Locations
from service_core.options.adapters import Kind
from service_core.rpc.handlers import Context
from service_core.rpc.incoming import Incoming
from service_core.rpc.messages import refuse_unknown_fields, to_message
from service_core.rpc.paging import page
from service_core.store import Store
from service_core.store.pools import AdapterRecord, model_not_found
from service_core.store.references import check_name

# A `generate` token may call these.
READ_METHODS = ("GetAdapter", "ListAdapters")
MAX_UPLOAD_BYTES = 16 << 30
_KINDS = {pb.ADAPTER_KIND_LORA: "lora", pb.ADAPTER_KIND_PROMPT_TABLE: "prompt_table"}

Parts = AsyncIterator[pb.PutLoraRequest | pb.PutPromptTableRequest]


class AdapterServicer:
    def __init__(
        self, models: Models, registry: AdapterRegistry, locations: Locations, store: Store, home: Path
    ) -> None:
        self._models, self._pool, self._registry = models, models.pool, registry
        self._locations, self._store = locations, store
        self._incoming = Incoming(home / "incoming/adapters", MAX_UPLOAD_BYTES)

    async def PutLora(self, requests: Parts, context: Context) -> pb.PutLoraResponse:
        return pb.PutLoraResponse(adapter=await self._put("lora", aiter(requests)))

    async def PutPromptTable(self, requests: Parts, context: Context) -> pb.PutPromptTableResponse:
        return pb.PutPromptTableResponse(adapter=await self._put("prompt_table", aiter(requests)))

    async def GetAdapter(self, request: pb.GetAdapterRequest, context: Context) -> pb.GetAdapterResponse:
        adapter = find(request.model, await self._pool.read(request.model), request.name)
        return pb.GetAdapterResponse(adapter=self._messages(request.model, [(request.name, adapter)])[0])

    async def ListAdapters(self, request: pb.ListAdaptersRequest, context: Context) -> pb.ListAdaptersResponse:
        record = await self._pool.read(request.model)
        if record is None:
            raise model_not_found(request.model)
        chosen = (
            item for item in record.adapters.items() if not request.kind or item[1].kind == _KINDS.get(request.kind)
        )
        entries, token = page(chosen, lambda item: item[0], request.page_size, request.page_token)
        return pb.ListAdaptersResponse(adapters=self._messages(request.model, entries), next_page_token=token)

    async def DeleteAdapter(self, request: pb.DeleteAdapterRequest, context: Context) -> pb.DeleteAdapterResponse:
        await self._registry.delete(request.model, request.name)
        return pb.DeleteAdapterResponse()

    async def GetAdapterUpload(
        self, request: pb.GetAdapterUploadRequest, context: Context
    ) -> pb.GetAdapterUploadResponse:
        return pb.GetAdapterUploadResponse(received=await asyncio.to_thread(self._incoming.received, request.id))

    async def _put(self, kind: Kind, parts: Parts) -> pb.Adapter:
        header = _checked_header(await anext(parts, None), kind)
        limits = (await self._models.latest(header.model)).artifact.manifest.limits
        (require_lora if kind == "lora" else require_tables)(limits)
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
            adapter = await self._registry.put(header.model, instance, kind, header.name, source, header.task)
        return self._messages(header.model, [(header.name, adapter)])[0]

    def _fetch(self, header: pb.AdapterHeader, scratch: Path) -> Path:
        if not DIGEST.fullmatch(header.source):
            return self._locations.fetch(
                header.source, scratch, revision=header.revision, wanted=wanted_adapter_files, patient=False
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
        if instance := self._models.serving(model):
            tiers |= dict.fromkeys(instance.stats.host_adapters, "host")
            tiers |= dict.fromkeys(instance.stats.device_adapters, "device")
        return [
            to_message(adapter, pb.Adapter, model=model, name=name, residency=tiers.get(adapter.digest, "store"))
            for name, adapter in entries
        ]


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
