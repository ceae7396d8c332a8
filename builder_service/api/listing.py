"""Pages of builds and of artifacts. Later additions do not shift them, and each costs about its own size."""

import bisect
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

import msgspec

from builder_service.queue.builds import Build, State
from builder_service.queue.client import Queue
from service_core.errors import DataLoss, InvalidArgument, NotFound
from service_core.rpc import paging
from service_core.store.artifacts import Artifacts
from service_core.store.manifest import Artifact
from service_core.store.records import PARALLEL_READS
from service_core.store.references import Pinned


class _Cursor(msgspec.Struct, array_like=True):
    """Builds can share a time, which older SQLite keeps in whole seconds. So those still to come are named."""

    time: Annotated[int, msgspec.Meta(ge=1, le=10**14)]
    remaining: list[str]


def page_of_builds(queue: Queue, states: Sequence[State], size: int, token: str) -> tuple[list[Build], str]:
    size, cursor = paging.page_size(size), _read_cursor(token)

    def unlisted_at(time: int) -> list[Build]:
        builds = queue.newest(states, since=time, until=time)
        return [build for build in builds if build.id in cursor.remaining] if cursor and cursor.time == time else builds

    if cursor:
        builds = unlisted_at(cursor.time) + queue.newest(states, size + 1, until=cursor.time - 1)
    else:
        builds = queue.newest(states, size + 1)
    if len(builds) <= size:
        return builds, ""
    page = builds[:size]
    time, listed = page[-1].created, {build.id for build in page}
    remaining = [build.id for build in unlisted_at(time) if build.id not in listed]
    return page, paging.encode_token(msgspec.json.encode(_Cursor(time, remaining)).decode())


def _read_cursor(token: str) -> _Cursor | None:
    try:
        return msgspec.json.decode(paging.decode_token(token), type=_Cursor) if token else None
    except msgspec.DecodeError:
        raise InvalidArgument("INVALID_PAGE_TOKEN", "page_token does not come from a list of builds.") from None


class ArtifactPage(NamedTuple):
    artifacts: list[Artifact]
    # The tags that lead to no readable artifact, as `name:tag`.
    damaged: list[str]
    token: str


def page_of_artifacts(artifacts: Artifacts, name: str, size: int, token: str) -> ArtifactPage:
    size, after = paging.page_size(size), paging.decode_token(token)
    names = [name] if name else artifacts.tags.groups()
    unread = iter(names[bisect.bisect_left(names, after.partition(" ")[0]) :])
    tagged: dict[Pinned, list[str]] = {}
    damaged: list[str] = []

    def describe(pinned: Pinned) -> Artifact | None:
        try:
            return artifacts.describe(pinned, tagged[pinned])
        except (DataLoss, NotFound):
            damaged.extend(f"{pinned.name}:{tag}" for tag in tagged[pinned])
            return None

    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        while len(tagged) <= size and (batch := list(itertools.islice(unread, size + 1 - len(tagged)))):
            for found in threads.map(lambda name: artifacts.tagged(name, damaged), batch):
                tagged |= {pinned: tags for pinned, tags in found.items() if _position(pinned) > after}
        chosen, token = paging.page(tagged, _position, size, token)
        described = list(filter(None, threads.map(describe, chosen)))
    return ArtifactPage(described, sorted(damaged), token)


def _position(pinned: Pinned) -> str:
    return f"{pinned.name} {pinned.digest}"
