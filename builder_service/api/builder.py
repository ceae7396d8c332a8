"""`BuilderService`."""

import asyncio
import hashlib
import tempfile
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import get_args

from builder_service.api.listing import page_of_builds
from builder_service.api.messages import build_message
from builder_service.api.submissions import check_build, read_submission
from builder_service.queue.builds import Build, State, Submission
from builder_service.queue.client import ACTIVE, Queue, same_submission
from builder_service.settings import BuilderSettings
from enginehouse.v1 import builder_pb2 as pb
from enginehouse.v1.common_pb2 import FileChunk, ResumableUpload
from service_core.audit import audit
from service_core.errors import InvalidArgument, Unavailable
from service_core.hardware.machine import this_machine
from service_core.labels import has_labels
from service_core.rpc.handlers import Context
from service_core.rpc.incoming import Incoming
from service_core.rpc.messages import to_message
from service_core.store import Store
from service_core.store.uploads import save_upload

_ID_LENGTH = 20
_STATES: dict[int, tuple[State, ...]] = {pb.BUILD_STATE_UNSPECIFIED: ()} | {
    pb.BuildState.Value(f"BUILD_STATE_{state.upper()}"): (state,) for state in get_args(State)
}


class BuilderApi:
    def __init__(self, settings: BuilderSettings, queue: Queue, store: Store, folder: Path) -> None:
        self._settings = settings
        self._queue = queue
        self._store = store
        self._locations = settings.open_locations(store)
        self._incoming = Incoming(settings.home / "incoming/sources", settings.max_upload_bytes)
        self._folder = folder

    async def SubmitBuild(self, request: pb.SubmitBuildRequest, context: Context) -> pb.SubmitBuildResponse:
        build = await asyncio.to_thread(self._submit, request.request_id, read_submission(request))
        audit("build", build=build.id, source=request.source, tag=build.submission.name)
        return pb.SubmitBuildResponse(build=build_message(build))

    async def GetBuild(self, request: pb.GetBuildRequest, context: Context) -> pb.GetBuildResponse:
        return pb.GetBuildResponse(build=build_message(await asyncio.to_thread(self._queue.get, request.id)))

    async def ListBuilds(self, request: pb.ListBuildsRequest, context: Context) -> pb.ListBuildsResponse:
        if request.state not in _STATES:
            raise InvalidArgument("INVALID_FIELD", f"state cannot be {request.state}: it is not a BuildState.")
        builds, token = await asyncio.to_thread(
            page_of_builds, self._queue, _STATES[request.state], request.page_size, request.page_token
        )
        builds = [build for build in builds if has_labels(build.submission.labels, request.labels)]
        return pb.ListBuildsResponse(builds=map(build_message, builds), next_page_token=token)

    async def WatchBuild(self, request: pb.WatchBuildRequest, context: Context) -> AsyncIterator[pb.WatchBuildResponse]:
        if request.offset < 0:
            raise InvalidArgument("INVALID_FIELD", f"offset cannot be {request.offset}: events count from 0.")
        await asyncio.to_thread(self._queue.get, request.id)
        offset = request.offset
        async for event in self._queue.events(request.id, offset):
            yield pb.WatchBuildResponse(event=to_message(event, pb.BuildEvent, offset=offset))
            offset += 1
        build = await asyncio.to_thread(self._queue.get, request.id)
        if build.state in ACTIVE:
            raise Unavailable("WATCH_INTERRUPTED", "The events stopped before the build did. Watch it again.")
        yield pb.WatchBuildResponse(build=build_message(build))

    async def CancelBuild(self, request: pb.CancelBuildRequest, context: Context) -> pb.CancelBuildResponse:
        build = await asyncio.to_thread(self._queue.cancel, request.id)
        audit("cancel_build", build=build.id, state=build.state)
        return pb.CancelBuildResponse(build=build_message(build))

    async def UploadSource(
        self, requests: AsyncIterator[pb.UploadSourceRequest], context: Context
    ) -> pb.UploadSourceResponse:
        first = await anext(requests := aiter(requests), None)
        resumable = first.resumable if first else ResumableUpload()
        with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as folder:
            async with self._incoming.receive(_chunks(first, requests), resumable, Path(folder)):
                source = await asyncio.to_thread(save_upload, self._store, Path(folder))
        audit("upload", source=source)
        return pb.UploadSourceResponse(source=source)

    async def GetSourceUpload(self, request: pb.GetSourceUploadRequest, context: Context) -> pb.GetSourceUploadResponse:
        return pb.GetSourceUploadResponse(received=await asyncio.to_thread(self._incoming.received, request.id))

    def _submit(self, request_id: str, submission: Submission) -> Build:
        build_id = hashlib.sha256(request_id.encode() or uuid.uuid4().bytes).hexdigest()[:_ID_LENGTH]
        # A retry gets its build even if the source has since gone.
        if request_id and (build := self._queue.find(build_id)):
            return same_submission(build, submission)
        check_build(submission.options, this_machine())
        for field, location in submission.locations.items():
            self._locations.check(location, submission.revision if field == "source" else "")
        return self._queue.submit(build_id, submission)


async def _chunks(
    first: pb.UploadSourceRequest | None, others: AsyncIterator[pb.UploadSourceRequest]
) -> AsyncIterator[FileChunk]:
    if first and (first.HasField("chunk") or not first.HasField("resumable")):
        yield first.chunk
    async for request in others:
        if request.HasField("resumable"):
            raise InvalidArgument("INVALID_UPLOAD", "Only the first message may have `resumable`.")
        yield request.chunk
