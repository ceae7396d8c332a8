"""AdapterService."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from enginehouse.calls.base import Connections, Labels, numbered
from enginehouse.decoding import decode
from enginehouse.encoding import fill
from enginehouse.errors import invalid
from enginehouse.files import Progress, Upload, local_path
from enginehouse.resuming import send_upload
from enginehouse.state_dicts import lora_files
from enginehouse.v1 import adapter_pb2
from enginehouse.v1.common_pb2 import FileChunk, ResumableUpload
from enginehouse.values import Adapter


class AdapterCalls(Connections):
    """A tenant's token acts on that tenant's adapters. A `manage` token acts on the shared ones, or on `tenant`'s."""

    async def put_lora(
        self,
        model: str,
        name: str,
        source: Any,
        *,
        config: Any = None,
        revision: str | None = None,
        progress: Progress | None = None,
        labels: Labels = None,
        tenant: str | None = None,
    ) -> Adapter:
        """Add or replace a LoRA adapter. A local path is uploaded; the server fetches any other location.

        `source` may also be a PEFT model, or a state dict of LoRA tensors with their `config`.
        """
        if config is not None and not isinstance(source, Mapping):
            raise invalid("INVALID_ADAPTER", "config is only for a state dict; other sources have their own.")
        if not isinstance(source, str | os.PathLike):
            source = Upload(await self._transport.offload(lora_files, source, config))
        fields = {"model": model, "name": name, "revision": revision, "labels": labels, "tenant": tenant}
        return await self._put("PutLora", source, progress, fields)

    async def put_prompt_table(
        self,
        model: str,
        name: str,
        source: Any,
        *,
        task: str | int | None = None,
        revision: str | None = None,
        progress: Progress | None = None,
        labels: Labels = None,
        tenant: str | None = None,
    ) -> Adapter:
        """Add or replace a prompt table, from a source as for `put_lora` or a `[tokens, hidden size]` array."""
        fields = {"model": model, "name": name, "revision": revision, "labels": labels, "tenant": tenant}
        fields["task"] = None if task is None else str(task)
        return await self._put("PutPromptTable", source, progress, fields)

    async def get_adapter(self, model: str, name: str, *, tenant: str | None = None) -> Adapter:
        return decode(Adapter, (await self._runtime.call("GetAdapter", model=model, name=name, tenant=tenant)).adapter)

    async def list_adapters(
        self, model: str, kind: str | None = None, *, labels: Labels = None, tenant: str | None = None
    ) -> list[Adapter]:
        """A model's adapters; `kind` is `lora` or `prompt_table`. A `manage` token gets every tenant's."""
        fields = {"model": model, "kind": kind, "labels": labels, "tenant": tenant}
        return [decode(Adapter, entry) for entry in await self._runtime.pages("ListAdapters", "adapters", **fields)]

    async def list_adapter_versions(self, model: str, name: str, *, tenant: str | None = None) -> list[Adapter]:
        """The present one, then the earlier ones that are kept."""
        response = await self._runtime.call("ListAdapterVersions", model=model, name=name, tenant=tenant)
        return [decode(Adapter, version) for version in response.versions]

    async def rollback_adapter(
        self, model: str, name: str, *, version: int | None = None, tenant: str | None = None
    ) -> Adapter:
        """Put the content of `version` again, by default of the one before the present. It gets a new number."""
        versions = await self.list_adapter_versions(model, name, tenant=tenant)
        found = numbered(versions, versions[0].version - 1 if version is None else version, name)
        if tenant and not found.tenant:
            raise invalid("ADAPTER_IS_SHARED", f"{name!r} is shared, and is not {tenant}'s. Leave out `tenant`.")
        put = self.put_lora if found.kind == "lora" else self.put_prompt_table
        return await put(model, name, found.digest, tenant=tenant)

    async def delete_adapter(self, model: str, name: str, *, tenant: str | None = None) -> None:
        await self._runtime.call("DeleteAdapter", model=model, name=name, tenant=tenant)

    async def _put(self, method: str, source: Any, progress: Progress | None, fields: Mapping[str, Any]) -> Adapter:
        header = fill(adapter_pb2.AdapterHeader(), fields)
        upload = Upload({})
        if isinstance(source, Upload):
            upload = source
        elif not isinstance(source, str | os.PathLike):
            upload = Upload.of_array(source)
        elif (path := local_path(source)) and (path.exists() or not str(source).startswith("/")):
            upload = await self._transport.offload(Upload.of_path, path)
        else:
            header.source = os.fspath(source)
        request = getattr(adapter_pb2, f"{method}Request")

        def messages(resumable: ResumableUpload | None, chunks: Iterator[FileChunk]) -> Any:
            first = request(header=header)
            if resumable:
                first.header.resumable.CopyFrom(resumable)
            return self._sendable(itertools.chain([first], (request(chunk=chunk) for chunk in chunks)))

        response = await send_upload(self._runtime, method, "GetAdapterUpload", upload, messages, progress)
        return decode(Adapter, response.adapter)
