"""ArtifactService."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from pathlib import Path

import grpc

from enginehouse.calls.base import Connections, Labels
from enginehouse.decoding import decode
from enginehouse.downloads import Download, check_unmixed
from enginehouse.encoding import fill
from enginehouse.endpoint import FilePath
from enginehouse.errors import Error
from enginehouse.files import Progress
from enginehouse.resuming import Patience
from enginehouse.v1.artifact_pb2 import DownloadArtifactRequest
from enginehouse.values import Artifact, CollectGarbageResponse

_PAGE_SIZE = 1000
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
_NOT_RESUMED = ("DOWNLOAD_DAMAGED", "UNKNOWN_FIELD", "INVALID_FIELD")


class ArtifactCalls(Connections):
    async def get_artifact(self, reference: str) -> Artifact:
        return decode(Artifact, (await self._builder.call("GetArtifact", reference=reference)).artifact)

    async def list_artifacts(self, name: str | None = None, *, labels: Labels = None) -> list[Artifact]:
        """Warns of tags that are left out because they, or their artifacts, are damaged."""
        listing = self._builder.each_page("ListArtifacts", name=name, labels=labels, page_size=_PAGE_SIZE)
        pages = [page async for page in listing]
        if damaged := sorted({tag for page in pages for tag in page.damaged_tags}):
            warnings.warn(f"Damaged, and not listed: {', '.join(damaged)}. Delete or build them again.", stacklevel=1)
        return [decode(Artifact, entry) for page in pages for entry in page.artifacts]

    async def tag(self, reference: str, tag: str, *, expected_digest: str | None = None) -> Artifact:
        """Point `tag` (`name:tag`) at an artifact; with `expected_digest`, only if it now points there."""
        response = await self._builder.call(
            "TagArtifact", reference=reference, tag=tag, expected_digest=expected_digest
        )
        return decode(Artifact, response.artifact)

    async def label_artifact(self, reference: str, labels: Mapping[str, str]) -> Artifact:
        """Set these labels, and keep the others. An empty value removes its label."""
        response = await self._builder.call("LabelArtifact", reference=reference, labels=labels)
        return decode(Artifact, response.artifact)

    async def delete_artifact(self, reference: str) -> list[str]:
        """Remove tags, and return them. The files stay until `collect_garbage`."""
        return list((await self._builder.call("DeleteArtifact", reference=reference)).tags)

    async def collect_garbage(
        self, *, dry_run: bool = False, min_age_seconds: float | None = None
    ) -> CollectGarbageResponse:
        response = await self._builder.call("CollectGarbage", dry_run=dry_run, min_age_seconds=min_age_seconds)
        return decode(CollectGarbageResponse, response)

    async def pull(
        self, reference: str, folder: FilePath, *, paths: Sequence[str] = (), progress: Progress | None = None
    ) -> Artifact:
        """Download an artifact, or only the files and folders in `paths`. Files appear once all digests match.

        A folder in which another artifact's files would remain is refused. A broken or interrupted pull resumes.
        """
        request = fill(DownloadArtifactRequest(), {"reference": reference, "paths": paths})
        artifact = await self.get_artifact(reference)
        # Its tag may move before the last byte has come.
        request.reference = artifact.reference
        wanted = [
            file
            for file in artifact.files
            if not request.paths or any(Path(file.path).is_relative_to(path) for path in request.paths)
        ]
        target = Path(folder).expanduser()
        await self._transport.offload(check_unmixed, target, artifact.files, wanted)
        for last in (False, True):
            download = await self._transport.offload(Download, target, wanted)
            keep = True
            try:
                await self._download(request, download, progress)
                await self._transport.offload(download.commit)
                keep = False
                break
            except Error as error:
                keep = error.code in _PASSING
                # What was there may be damaged, or the server one that resumes nothing.
                if last or not (request.offset and error.reason in _NOT_RESUMED):
                    raise
            finally:
                download.close(keep)
        return artifact

    async def _download(self, request: DownloadArtifactRequest, download: Download, progress: Progress | None) -> None:
        patience = Patience(self._transport)
        while True:
            request.offset = download.done
            try:
                async with aclosing(self._builder.stream("DownloadArtifact", request)) as responses:
                    async for response in responses:
                        if response.HasField("chunk"):
                            await self._transport.offload(download.write, response.chunk)
                            patience.note(download.done)
                            if progress:
                                progress(download.done, download.size)
                return
            except Error as error:
                if not (error.is_connection_failure and await patience.pause()):
                    raise
