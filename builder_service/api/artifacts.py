"""`ArtifactService`."""

import asyncio
import math
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from builder_service.api.listing import page_of_artifacts
from builder_service.api.messages import artifact_message
from builder_service.garbage import collect_garbage
from builder_service.queue.client import Queue
from enginehouse.v1 import artifact_pb2 as pb
from enginehouse.v1.common_pb2 import FileChunk
from service_core.audit import audit
from service_core.errors import InvalidArgument
from service_core.labels import checked_labels, has_labels
from service_core.rpc.handlers import Context
from service_core.rpc.messages import to_message
from service_core.store import Store
from service_core.store.manifest import Artifact, File
from service_core.store.references import parse_tag

_CHUNK_BYTES = 1 << 20
_DEFAULT_MIN_AGE_SECONDS = 3600.0


class ArtifactApi:
    def __init__(self, queue: Queue, store: Store, folder: Path) -> None:
        self._queue = queue
        self._store = store
        self._artifacts = store.artifacts
        self._folder = folder

    async def GetArtifact(self, request: pb.GetArtifactRequest, context: Context) -> pb.GetArtifactResponse:
        artifact = await asyncio.to_thread(self._artifacts.get, request.reference)
        return pb.GetArtifactResponse(artifact=artifact_message(artifact))

    async def ListArtifacts(self, request: pb.ListArtifactsRequest, context: Context) -> pb.ListArtifactsResponse:
        page = await asyncio.to_thread(
            page_of_artifacts, self._artifacts, request.name, request.page_size, request.page_token
        )
        chosen = (artifact for artifact in page.artifacts if has_labels(artifact.labels, request.labels))
        messages = await asyncio.to_thread(list, map(artifact_message, chosen))
        return pb.ListArtifactsResponse(artifacts=messages, next_page_token=page.token, damaged_tags=page.damaged)

    async def TagArtifact(self, request: pb.TagArtifactRequest, context: Context) -> pb.TagArtifactResponse:
        expected = request.expected_digest if request.HasField("expected_digest") else None
        artifact = await asyncio.to_thread(self._tag, request.reference, request.tag, expected)
        audit("tag", tag=str(parse_tag(request.tag)), artifact=artifact.reference)
        return pb.TagArtifactResponse(artifact=artifact_message(artifact))

    async def LabelArtifact(self, request: pb.LabelArtifactRequest, context: Context) -> pb.LabelArtifactResponse:
        artifact = await asyncio.to_thread(self._label, request.reference, checked_labels(request.labels))
        audit("label", artifact=artifact.reference, labels=dict(request.labels))
        return pb.LabelArtifactResponse(artifact=artifact_message(artifact))

    async def DownloadArtifact(
        self, request: pb.DownloadArtifactRequest, context: Context
    ) -> AsyncIterator[pb.DownloadArtifactResponse]:
        artifact = await asyncio.to_thread(self._artifacts.get, request.reference)
        files = artifact.manifest.select(request.paths) if request.paths else artifact.manifest.files
        starts = _starts(files, request.offset)
        yield pb.DownloadArtifactResponse(artifact=artifact_message(artifact))
        with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as folder:
            # So no byte leaves unchecked, and a collection cannot take files from under a slow reader.
            await asyncio.to_thread(self._store.blobs.materialize, list(starts), Path(folder))
            for file, start in starts.items():
                with Path(folder, file.path).open("rb") as content:
                    content.seek(start)
                    for _ in range(start, max(file.size, 1), _CHUNK_BYTES):
                        data = await asyncio.to_thread(content.read, _CHUNK_BYTES)
                        yield pb.DownloadArtifactResponse(chunk=FileChunk(path=file.path, data=data))

    async def DeleteArtifact(self, request: pb.DeleteArtifactRequest, context: Context) -> pb.DeleteArtifactResponse:
        tags = await asyncio.to_thread(self._artifacts.untag, request.reference)
        audit("delete_artifact", tags=list(map(str, tags)))
        return pb.DeleteArtifactResponse(tags=map(str, tags))

    async def CollectGarbage(self, request: pb.CollectGarbageRequest, context: Context) -> pb.CollectGarbageResponse:
        min_age = request.min_age_seconds if request.HasField("min_age_seconds") else _DEFAULT_MIN_AGE_SECONDS
        if not 0 <= min_age < math.inf:
            raise InvalidArgument("INVALID_FIELD", f"min_age_seconds cannot be {min_age}: use a number from 0 up.")
        in_use = await asyncio.to_thread(self._queue.uploads_in_use)
        collected = await asyncio.to_thread(collect_garbage, self._store, in_use, min_age, request.dry_run)
        if not request.dry_run:
            audit("collect_garbage", artifacts=collected.artifacts, freed_bytes=collected.freed_bytes)
        return to_message(collected, pb.CollectGarbageResponse)

    def _label(self, reference: str, labels: dict[str, str]) -> Artifact:
        self._artifacts.label(pinned := self._artifacts.resolve(reference), labels)
        return self._artifacts.get(str(pinned))

    def _tag(self, reference: str, text: str, expected: str | None) -> Artifact:
        tag, digest = parse_tag(text), self._artifacts.resolve(reference).digest
        self._artifacts.tag(tag, digest, expected)
        return self._artifacts.get(f"{tag.name}@{digest}")


def _starts(files: Sequence[File], offset: int) -> dict[File, int]:
    """The files that have bytes after `offset`, or none at all, each with the place to begin at."""
    if not 0 <= offset <= (size := sum(file.size for file in files)):
        raise InvalidArgument("INVALID_FIELD", f"offset cannot be {offset}: the files have {size} bytes.")
    starts = {}
    for file in files:
        if offset < max(file.size, 1):
            starts[file] = offset
        offset = max(0, offset - file.size)
    return starts
