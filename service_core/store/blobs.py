"""Files named by their digest."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from service_core.digests import digest_file, hex_of
from service_core.errors import DataLoss, ServiceError
from service_core.manifest import File
from service_core.progress import Progress, Tally, no_progress
from service_core.store.backend import Advance, Backend
from service_core.store.references import check_relative_path

BLOBS = "blobs/sha256"
# A mark here makes the next writer of that content store it again.
DAMAGED = "damaged"
_PARALLEL_FILES = 4


def describe_folder(folder: Path) -> tuple[File, ...]:
    """Hash every file below `folder`."""

    def describe(path: Path) -> File:
        return File(path.relative_to(folder).as_posix(), digest_file(path), path.stat().st_size)

    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        return tuple(threads.map(describe, sorted(path for path in folder.rglob("*") if path.is_file())))


class Blobs:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def has(self, file: File) -> bool:
        entry = self._backend.stat(_key(file.digest))
        return entry is not None and entry.size == file.size and not self._backend.stat(_mark(file.digest))

    def put(self, files: Sequence[File], folder: Path, progress: Progress = no_progress) -> None:
        """Store those files of `folder` that are missing. They may be linked, so never change them again.

        Call this inside `Store.hold`, and write the record that names them before leaving it.
        """
        distinct = {file.digest: file for file in files}.values()
        tally = Tally(sum(file.size for file in distinct), progress)

        def put_one(file: File) -> None:
            if not self.has(file):
                self._backend.upload(_key(file.digest), folder / file.path)
                self._backend.delete(_mark(file.digest))
            tally.advance(file.size)

        with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
            list(threads.map(put_one, distinct))

    def materialize(self, files: Sequence[File], folder: Path, progress: Progress = no_progress) -> None:
        """Lay the files out below `folder`, for reading only, and check each against its digest."""
        tally = Tally(sum(file.size for file in files), progress)

        def fetch_one(file: File) -> None:
            self.fetch(file.digest, folder / check_relative_path(file.path), tally.advance)

        with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
            list(threads.map(fetch_one, files))

    def fetch(self, digest: str, destination: Path, advance: Advance = lambda size: None) -> None:
        """Make `destination` a checked copy of one blob, for reading only."""
        entry = self._backend.stat(_key(digest))
        if entry is None:
            raise DataLoss("BLOB_MISSING", f"The store lacks {digest} ({destination.name}). {_REMEDY}")
        destination.parent.mkdir(parents=True, exist_ok=True)
        # The second round is for damage to the local cache alone.
        for _ in range(2):
            self._backend.download(entry, destination, advance)
            if digest_file(destination) == digest:
                return
            destination.unlink()
            self._backend.forget(entry)
        with suppress(ServiceError):
            self._backend.write(_mark(digest), digest.encode())
        raise DataLoss(
            "BLOB_CORRUPTED", f"The store's copy of {destination.name} does not match its digest {digest}. {_REMEDY}"
        )


_REMEDY = "Build or upload it again to repair the store."


def _key(digest: str) -> str:
    return f"{BLOBS}/{hex_of(digest)}"


def _mark(digest: str) -> str:
    return f"{DAMAGED}/{hex_of(digest)}"
