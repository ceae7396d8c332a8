"""The store under an `s3://` prefix."""

import random
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from obstore import exceptions
from obstore.store import S3Store

from service_core.errors import Aborted, Unavailable
from service_core.store.aws import Bucket
from service_core.store.backend import Advance, Entry
from service_core.store.cache import PART_BYTES, DownloadCache

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

_UPDATE_SECONDS = 60
_MOST_PARTS = 10_000
_SMALL_BYTES = 1 << 20
# An object's metadata names its latest updates, newest first.
_UPDATES = "enginehouse-updates"
_KEPT_UPDATES = 32


class _Object(NamedTuple):
    data: bytes | None = None
    version: str | None = None
    updates: tuple[str, ...] = ()


class S3Backend:
    """S3 cannot delete on a condition, so `update` leaves an empty object, which reads as absent."""

    empty_is_absent = True

    def __init__(self, url: str, cache: DownloadCache) -> None:
        self._url = url.rstrip("/")
        self._cache = cache
        self._bucket = Bucket(self._url)

    def read(self, key: str) -> bytes | None:
        return self._bucket.call(partial(_get, key)).data

    def write(self, key: str, data: bytes) -> None:
        self._bucket.call(lambda objects: objects.put(key, data), upload=len(data) > _SMALL_BYTES)

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        """A write whose answer is lost may have been applied, and its retry then conflicts with it.

        Equal content would not tell whose write that was, so each update leaves its id.
        """
        own, deadline = secrets.token_hex(8), time.monotonic() + _UPDATE_SECONDS
        failures: list[Unavailable] = []
        while own not in (old := self._bucket.call(partial(_get, key))).updates:
            if len(failures) > 1:
                raise failures[-1]
            if time.monotonic() > deadline:
                contended = Aborted("STORE_CONTENDED", f"Others kept changing {self._url}/{key}. Try again.")
                raise failures[-1] if failures else contended
            new = change(old.data)
            try:
                if new == old.data or self._bucket.call(partial(_replace, key, old, new or b"", own)):
                    return
            except Unavailable as error:
                failures.append(error)
            time.sleep(random.uniform(0, 0.1))

    def delete(self, key: str) -> None:
        def delete(objects: S3Store) -> None:
            with suppress(FileNotFoundError):
                objects.delete(key)

        self._bucket.call(delete)

    def stat(self, key: str) -> Entry | None:
        def head(objects: S3Store) -> Entry | None:
            with suppress(FileNotFoundError):
                return _entry(objects.head(key))
            return None

        return self._bucket.call(head)

    def entries(self, prefix: str) -> list[Entry]:
        return sorted(map(_entry, self._bucket.call(lambda objects: objects.list(prefix or None).collect())))

    def folders(self, prefix: str) -> list[str]:
        listed = self._bucket.call(lambda objects: objects.list_with_delimiter(prefix))
        return [folder.rpartition("/")[2] for folder in listed["common_prefixes"]]

    def upload(self, key: str, path: Path) -> None:
        size = path.stat().st_size
        part_bytes = max(PART_BYTES, -(-size // _MOST_PARTS))
        self._bucket.call(
            lambda objects: objects.put(key, path, chunk_size=part_bytes, max_concurrency=4), upload=size > _SMALL_BYTES
        )

    def read_range(self, entry: Entry, start: int, end: int) -> bytes:
        def get(objects: S3Store) -> bytes:
            return bytes(objects.get(entry.key, options={"range": (start, end), "if_match": entry.version}).bytes())

        return self._bucket.call(get)

    def download(self, entry: Entry, destination: Path, advance: Advance) -> None:
        self._cache.fetch(self._identity(entry), entry.size, partial(self.read_range, entry), destination, advance)

    def forget(self, entry: Entry) -> None:
        self._cache.forget(self._identity(entry))

    def tidy(self, before: float) -> None:
        """Broken multipart uploads are left to the bucket's lifecycle rule."""

    def _identity(self, entry: Entry) -> str:
        return f"{self._url}/{entry.key} {entry.size} {entry.version}"


def _get(key: str, objects: S3Store) -> _Object:
    with suppress(FileNotFoundError):
        result = objects.get(key)
        version, updates = result.meta["e_tag"], result.attributes.get(_UPDATES, "")
        return _Object(bytes(result.bytes()) or None, version, tuple(updates.split()))
    return _Object()


def _replace(key: str, old: _Object, data: bytes, update: str, objects: S3Store) -> bool:
    """False if the object is no longer `old`."""
    mode: PutMode = {"e_tag": old.version} if old.version else "create"
    with suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
        objects.put(key, data, mode=mode, attributes={_UPDATES: " ".join([update, *old.updates][:_KEPT_UPDATES])})
        return True
    return False


def _entry(meta: "ObjectMeta") -> Entry:
    return Entry(meta["path"], meta["size"], meta["last_modified"].timestamp(), meta["e_tag"] or "")
