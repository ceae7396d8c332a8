"""Builders on one home take each other's builds from its queue, so they must be allowed to read the same sources."""

import fcntl
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from enginehouse.errors import Error


@contextmanager
def join_queue(settings: Mapping[str, Any], environment: Mapping[str, str]) -> Iterator[list[int]]:
    """Refuse a builder that differs from those running. Yields the descriptors that its process must keep open."""

    def setting(name: str) -> Any:
        given = settings.get(name)
        return environment.get(f"ENGINEHOUSE_{name.upper()}", "") if given in (None, [], ()) else given

    if setting("queue") or not setting("home"):
        yield []
        return
    roots = {str(Path(root).expanduser().resolve()) for root in _items(setting("allowed_roots"))}
    own = ", ".join(sorted(roots | _items(setting("allowed_buckets"))))
    home = Path(setting("home")).expanduser()
    home.mkdir(parents=True, exist_ok=True)
    # Each running builder holds a shared lock on this file, which says what they may read.
    with (home / "queue.sources").open("a+", encoding="utf-8", errors="surrogateescape") as shared:
        with (home / "queue.sources.lock").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            try:
                fcntl.flock(shared, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                shared.seek(0)
                if (theirs := shared.read()) != own:
                    raise _in_use(home, theirs, own) from None
            else:
                shared.truncate(0)
                shared.write(own)
                shared.flush()
            fcntl.flock(shared, fcntl.LOCK_SH)
        yield [shared.fileno()]


def setting_values(value: Any) -> Collection[Any]:
    """A setting is given as one value or as several."""
    return value if isinstance(value, list | tuple | set | frozenset) else [value]


def _items(value: Any) -> set[str]:
    return {part.strip() for item in setting_values(value) for part in str(item).split(",")} - {""}


def _in_use(home: Path, theirs: str, own: str) -> Error:
    message = (
        f"Services that may read {theirs or 'no folders'} already run on {home}. These may read {own or 'none'}, "
        "and each would take the other's builds. Connect to the running ones (`enginehouse.Client`), stop them, "
        "use another home, or give both the same allowed roots and buckets."
    )
    return Error(grpc.StatusCode.FAILED_PRECONDITION, "HOME_IN_USE", message)
