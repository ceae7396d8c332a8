"""BuilderService."""

import itertools
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import grpc

from enginehouse.calls.base import Connections, Labels
from enginehouse.decoding import decode
from enginehouse.encoding import fill
from enginehouse.endpoint import Endpoint, FilePath
from enginehouse.errors import Error, invalid
from enginehouse.files import Progress, Upload, local_path
from enginehouse.names import default_name
from enginehouse.resuming import Patience, send_upload
from enginehouse.v1.builder_pb2 import SubmitBuildRequest, UploadSourceRequest, WatchBuildRequest
from enginehouse.v1.common_pb2 import FileChunk, ResumableUpload
from enginehouse.values import Artifact, Build, BuildEvent

_LOCATION_OPTIONS = ("tokenizer", "merge_lora", "drafter")
_UNSEEN = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.NOT_FOUND)


class AsyncJob:
    """A submitted build."""

    def __init__(self, builder: Endpoint, build_id: str) -> None:
        self._builder = builder
        self.id = build_id

    async def get(self) -> Build:
        return decode(Build, (await self._builder.call("GetBuild", id=self.id)).build)

    async def cancel(self) -> Build:
        return decode(Build, (await self._builder.call("CancelBuild", id=self.id)).build)

    async def watch(self, offset: int = 0) -> AsyncGenerator[BuildEvent, None]:
        """Yield events, past and coming, until the build ends. It resumes after a dropped connection."""
        patience = Patience(self._builder.transport)
        while True:
            try:
                request = WatchBuildRequest(id=self.id, offset=offset)
                async with aclosing(self._builder.stream("WatchBuild", request)) as updates:
                    async for update in updates:
                        if update.HasField("event"):
                            offset = update.event.offset + 1
                            patience.note(offset)
                            yield decode(BuildEvent, update.event)
                return
            except Error as error:
                if error.code is not grpc.StatusCode.UNAVAILABLE or not await patience.pause():
                    raise

    async def wait(self, on_event: Callable[[BuildEvent], object] | None = None) -> Artifact:
        """Return the published artifact, or raise why there is none."""
        async with aclosing(self.watch()) as events:
            async for event in events:
                if on_event:
                    on_event(event)
        build = await self.get()
        if build.state == "succeeded" and build.artifact:
            return build.artifact
        raise build.error or Error(grpc.StatusCode.CANCELLED, "BUILD_CANCELLED", f"Build {self.id} was cancelled.")


class BuildCalls(Connections):
    async def build(
        self,
        source: FilePath,
        name: str | None = None,
        *,
        upload: bool | None = None,
        on_upload: Progress | None = None,
        **options: Any,
    ) -> AsyncJob:
        """Queue a build. Options are `revision`, `priority`, `request_id`, `labels` and the fields of `BuildOptions`.

        A local path that the server cannot see is uploaded; `upload` forces or forbids that.
        """
        locations = {"source": source, **{key: options[key] for key in _LOCATION_OPTIONS if options.get(key)}}
        if locations.get("drafter") == "mtp":  # the model's own layers, whatever folders lie about
            del locations["drafter"]
        paths = {key: path for key, location in locations.items() if (path := local_path(location))}
        fields = {**options, **locations, **{key: os.fspath(path) for key, path in paths.items()}, "name": name}
        fields["request_id"] = fields.get("request_id") or uuid.uuid4().hex
        fill(SubmitBuildRequest(), fields)  # a misspelt option should not wait for an upload
        present = {key: path for key, path in paths.items() if upload or path.exists()}
        if not upload:
            try:
                return await self._submit(fields)
            except Error as error:
                if upload is False or error.code not in _UNSEEN or not paths:
                    raise
                present = present or paths  # to say that the path is missing here too
        for key, path in present.items():
            fields[key] = await self.upload(path, on_upload)
        if "source" in present:
            # The server cannot derive a name from an upload.
            fields["name"] = name or default_name(present["source"].as_posix()) or "model"
        return await self._submit(fields)

    async def upload(self, path: FilePath, progress: Progress | None = None) -> str:
        """Send a folder or file to the builder, and return the source that names it."""
        files = await self._transport.offload(lambda: Upload.of_path(Path(path).expanduser(), with_tokenizer=True))

        def messages(resumable: ResumableUpload | None, chunks: Iterator[FileChunk]) -> Any:
            first = [UploadSourceRequest(resumable=resumable)] if resumable else []
            return self._sendable(itertools.chain(first, (UploadSourceRequest(chunk=chunk) for chunk in chunks)))

        response = await send_upload(self._builder, "UploadSource", "GetSourceUpload", files, messages, progress)
        return str(response.source)

    def job(self, build_id: str) -> AsyncJob:
        """The handle of an earlier build."""
        return AsyncJob(self._builder, build_id)

    async def list_builds(
        self, state: str | None = None, limit: int | None = None, *, labels: Labels = None
    ) -> list[Build]:
        """Builds, newest first."""
        if (limit or 0) < 0:
            raise invalid("INVALID_OPTION", f"`limit` cannot be {limit}: it must be 0 or more.")
        builds = await self._builder.pages("ListBuilds", "builds", limit, state=state, labels=labels)
        return [decode(Build, build) for build in builds]

    async def _submit(self, fields: dict[str, Any]) -> AsyncJob:
        return self.job((await self._builder.call("SubmitBuild", **fields)).build.id)
