"""The store under an `s3://` prefix. The endpoint and credentials come from the usual `AWS_*` variables."""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from obstore import exceptions
from obstore.store import S3Store

from service_core.errors import Aborted, InvalidArgument, PermissionDenied, Unavailable
from service_core.store.backend import Advance, Entry
from service_core.store.cache import PART_BYTES, DownloadCache

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

_UPDATE_SECONDS = 60
_MOST_PARTS = 10_000


class S3Backend:
    """S3 cannot delete on a condition, so `update` leaves an empty object, which reads as absent."""

    def __init__(self, url: str, cache: DownloadCache) -> None:
        self._url = url.rstrip("/")
        self._cache = cache
        bucket, _, prefix = self._url.removeprefix("s3://").partition("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        try:
            self._objects = S3Store(
                bucket,
                prefix=prefix or None,
                client_options={"timeout": "10m", "allow_http": endpoint.startswith("http://")},
                retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=60)},
            )
        except (exceptions.BaseError, ValueError) as error:
            raise InvalidArgument("INVALID_LOCATION", f"Cannot use {url}: {_summary(error)}") from error

    def read(self, key: str) -> bytes | None:
        return self._read_versioned(key)[0]

    def write(self, key: str, data: bytes) -> None:
        with self._errors():
            self._objects.put(key, data)

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        deadline = time.monotonic() + _UPDATE_SECONDS
        while time.monotonic() < deadline:
            old, version = self._read_versioned(key)
            new = change(old)
            if new == old:
                return
            mode: PutMode = {"e_tag": version} if version else "create"
            with self._errors(), suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
                self._objects.put(key, new or b"", mode=mode)
                return
            time.sleep(random.uniform(0, 0.1))
        raise Aborted("STORE_CONTENDED", f"Others kept changing {self._url}/{key}. Try again.")

    def delete(self, key: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._objects.delete(key)

    def stat(self, key: str) -> Entry | None:
        with self._errors(), suppress(FileNotFoundError):
            return _entry(self._objects.head(key))
        return None

    def entries(self, prefix: str) -> list[Entry]:
        with self._errors():
            return sorted(_entry(meta) for page in self._objects.list(prefix or None) for meta in page)

    def upload(self, key: str, path: Path) -> None:
        part_bytes = max(PART_BYTES, -(-path.stat().st_size // _MOST_PARTS))
        with self._errors():
            self._objects.put(key, path, chunk_size=part_bytes, max_concurrency=4)

    def download(self, entry: Entry, destination: Path, advance: Advance) -> None:
        def read(start: int, end: int) -> bytes:
            with self._errors():
                part = self._objects.get(entry.key, options={"range": (start, end), "if_match": entry.version})
                return bytes(part.bytes())

        self._cache.fetch(self._identity(entry), entry.size, read, destination, advance)

    def forget(self, entry: Entry) -> None:
        self._cache.forget(self._identity(entry))

    def tidy(self, before: float) -> None:
        """Broken multipart uploads are left to the bucket's lifecycle rule."""

    def _identity(self, entry: Entry) -> str:
        return f"{self._url}/{entry.key} {entry.size} {entry.version}"

    def _read_versioned(self, key: str) -> tuple[bytes | None, str | None]:
        with self._errors(), suppress(FileNotFoundError):
            result = self._objects.get(key)
            version = result.meta["e_tag"]
            return bytes(result.bytes()) or None, version
        return None, None

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            message = f"{self._url} refused access. Check the AWS_* credentials and the bucket's policy."
            raise PermissionDenied("STORE_DENIED", message) from error
        except (exceptions.BaseError, OSError) as error:
            raise Unavailable("STORE_UNAVAILABLE", f"Cannot use {self._url}: {_summary(error)}") from error


def _entry(meta: "ObjectMeta") -> Entry:
    return Entry(meta["path"], meta["size"], meta["last_modified"].timestamp(), meta["e_tag"] or "")


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0]
