"""ArtifactService."""

import warnings
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

from enginehouse.calls.base import Connections
from enginehouse.decoding import decode
from enginehouse.encoding import fill
from enginehouse.endpoint import FilePath
from enginehouse.files import Download, Progress, check_unmixed
from enginehouse.v1.artifact_pb2 import DownloadArtifactRequest
from enginehouse.values import Artifact, CollectGarbageResponse

_PAGE_SIZE = 1000


class ArtifactCalls(Connections):
    async def get_artifact(self, reference: str) -> Artifact:
        return decode(Artifact, (await self._builder.call("GetArtifact", reference=reference)).artifact)

    async def list_artifacts(self, name: str | None = None) -> list[Artifact]:
        """Warns of tags that are left out because they, or their artifacts, are damaged."""
        pages = [page async for page in self._builder.each_page("ListArtifacts", name=name, page_size=_PAGE_SIZE)]
        if damaged := sorted({tag for page in pages for tag in page.damaged_tags}):
            warnings.warn(f"Damaged, and not listed: {', '.join(damaged)}. Delete or build them again.", stacklevel=1)
        return [decode(Artifact, entry) for page in pages for entry in page.artifacts]

    async def tag(self, reference: str, tag: str, *, expected_digest: str | None = None) -> Artifact:
        """Point `tag` (`name:tag`) at an artifact; with `expected_digest`, only if it now points there."""
        response = await self._builder.call(
            "TagArtifact", reference=reference, tag=tag, expected_digest=expected_digest
        )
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

        A folder in which another artifact's files would remain is refused.
        """
        request = fill(DownloadArtifactRequest(), {"reference": reference, "paths": paths})
        async with aclosing(self._builder.stream("DownloadArtifact", request)) as responses:
            first = await anext(responses)
            artifact = decode(Artifact, first.artifact)
            wanted = [
                file
                for file in artifact.files
                if not request.paths or any(Path(file.path).is_relative_to(path) for path in request.paths)
            ]
            target = Path(folder).expanduser()
            await self._transport.offload(check_unmixed, target, artifact.files, wanted)
            download = Download(target, wanted)
            try:
                response = first
                while response is not None:
                    if response.HasField("chunk"):
                        await self._transport.offload(download.write, response.chunk)
                        if progress:
                            progress(download.done, download.size)
                    response = await anext(responses, None)
                await self._transport.offload(download.commit)
            finally:
                download.clean_up()
        return artifact
