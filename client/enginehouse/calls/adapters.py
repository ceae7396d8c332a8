"""AdapterService."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from enginehouse.calls.base import Connections
from enginehouse.decoding import decode
from enginehouse.encoding import fill
from enginehouse.endpoint import FilePath
from enginehouse.files import Progress, Upload, local_path
from enginehouse.resuming import send_upload
from enginehouse.v1 import adapter_pb2
from enginehouse.v1.common_pb2 import FileChunk, ResumableUpload
from enginehouse.values import Adapter


class AdapterCalls(Connections):
    async def put_lora(
        self, model: str, name: str, source: FilePath, *, revision: str | None = None, progress: Progress | None = None
    ) -> Adapter:
        """Add or replace a LoRA adapter. A local path is uploaded; the server fetches any other source."""
        return await self._put("PutLora", source, progress, model=model, name=name, revision=revision)

    async def put_prompt_table(
        self,
        model: str,
        name: str,
        source: Any,
        *,
        task: str | int | None = None,
        revision: str | None = None,
        progress: Progress | None = None,
    ) -> Adapter:
        """Add or replace a prompt table, from a source as for `put_lora` or a `[tokens, hidden size]` array."""
        task = None if task is None else str(task)
        return await self._put("PutPromptTable", source, progress, model=model, name=name, revision=revision, task=task)

    async def get_adapter(self, model: str, name: str) -> Adapter:
        return decode(Adapter, (await self._runtime.call("GetAdapter", model=model, name=name)).adapter)

    async def list_adapters(self, model: str, kind: str | None = None) -> list[Adapter]:
        """A model's adapters; `kind` is `lora` or `prompt_table`."""
        entries = await self._runtime.pages("ListAdapters", "adapters", model=model, kind=kind)
        return [decode(Adapter, entry) for entry in entries]

    async def delete_adapter(self, model: str, name: str) -> None:
        await self._runtime.call("DeleteAdapter", model=model, name=name)

    async def _put(self, method: str, source: Any, progress: Progress | None, **fields: str | None) -> Adapter:
        header = fill(adapter_pb2.AdapterHeader(), fields)
        upload = Upload({})
        if not isinstance(source, str | os.PathLike):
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
