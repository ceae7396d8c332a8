"""All lasting state but the job queue, in one folder or under one `s3://` prefix. Every call blocks."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

import msgspec

from service_core.errors import InvalidArgument
from service_core.store.artifacts import Artifacts
from service_core.store.backend import Backend
from service_core.store.blobs import Blobs
from service_core.store.cache import DownloadCache
from service_core.store.folder import FolderBackend
from service_core.store.leases import Lease, Leases
from service_core.store.records import Records, check_version
from service_core.store.s3 import S3Backend

T = TypeVar("T")

STORE_VERSION = 1
DEFAULT_CACHE_BYTES = 100 << 30
_FORMAT_KEY = "format.json"


class Store:
    def __init__(self, location: str, cache_folder: Path, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        """Open or create the store at `location`. The cache holds what is downloaded from S3."""
        self.cache = DownloadCache(cache_folder, cache_bytes)
        self.backend = _open_backend(location, self.cache)
        if stamp := self.backend.read(_FORMAT_KEY):
            check_version(stamp, STORE_VERSION, f"The store {location}")
        else:
            stamp = msgspec.json.encode({"format_version": STORE_VERSION})
            self.backend.update(_FORMAT_KEY, lambda old: old or stamp)
        self.leases = Leases(self.backend, cache_folder / "collectors")
        self.blobs = Blobs(self.backend)
        self.artifacts = Artifacts(self.backend, self.leases)

    def records(self, collection: str, kind: type[T], version: int = 1, remedy: str = "") -> Records[T]:
        """A collection of records. Garbage collection spares every artifact and blob whose digest they hold."""
        return Records(self.backend, collection, kind, version, remedy)

    def hold(self, digests: Iterable[str]) -> AbstractContextManager[Lease]:
        """Keep blobs or artifacts from garbage collection until a record names them."""
        return self.leases.hold(digests)


def _open_backend(location: str, cache: DownloadCache) -> Backend:
    if location.startswith("s3://"):
        return S3Backend(location, cache)
    if "://" in location:
        raise InvalidArgument("INVALID_LOCATION", f"A store is a folder or an s3:// prefix, not {location!r}.")
    return FolderBackend(Path(location).expanduser().absolute())
