"""Pages of builds, newest first, that later submissions do not shift."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from builder_service.queue.builds import Build, State
from builder_service.queue.client import Queue
from service_core.errors import InvalidArgument
from service_core.rpc import paging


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
