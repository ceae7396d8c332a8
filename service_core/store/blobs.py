"""Files named by their digest."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from service_core.digests import digest_file, hex_of
from service_core.errors import DataLoss, ServiceError
from service_core.progress import Progress, Tally, no_progress
from service_core.store.backend import Advance, Backend, Entry
from service_core.store.manifest import File
from service_core.store.pieces import PIECE_BYTES, PIECES, Pieces
from service_core.store.references import check_relative_path

BLOBS = "blobs/sha256"
# A mark here makes the next writer of that content store it again.
DAMAGED = "damaged"
_PARALLEL_FILES = 4


def describe_folder(folder: Path, digest: Callable[[Path], str] = digest_file) -> tuple[File, ...]:
    """Hash every file below `folder`."""

    def describe(path: Path) -> File:
        return File(path.relative_to(folder).as_posix(), digest(path), path.stat().st_size)

    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        return tuple(threads.map(describe, sorted(path for path in folder.rglob("*") if path.is_file())))


class Blobs:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Of large blobs, by digest. Kept, so that a model can start again while the store is out of reach.
        self._pieces: dict[str, Pieces | None] = {}

    def describe(self, folder: Path) -> tuple[File, ...]:
        """Like `describe_folder`, and `put` then stores the digests of large files' pieces too."""

        def digest(path: Path) -> str:
            pieces = Pieces.of(path)
            if len(pieces.hashes) > 1:
                self._pieces[pieces.digest] = pieces
            return pieces.digest

        return describe_folder(folder, digest)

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
            if pieces := self._pieces.get(file.digest):
                self._backend.write(_pieces_key(file.digest), msgspec.json.encode(pieces))
            tally.advance(file.size)

        with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
            list(threads.map(put_one, distinct))

    def materialize(self, files: Sequence[File], folder: Path, progress: Progress = no_progress) -> None:
        """Lay the files out below `folder`, for reading only, and check each against its digest."""
        tally = Tally(sum(file.size for file in files), progress)
        _for_each(files, folder, lambda digest, path: self.fetch(digest, path, tally.advance))

    def lay_out(self, files: Sequence[File], folder: Path) -> None:
        """The first half of `materialize`. Trust nothing that is read from the files until `check` has passed."""
        _for_each(files, folder, self._copy)

    def check(self, files: Sequence[File], folder: Path) -> None:
        """The second half. A file that is damaged or gone is fetched again."""
        _for_each(files, folder, self._check)

    def fetch(self, digest: str, destination: Path, advance: Advance = lambda size: None) -> None:
        """Make `destination` a checked copy of one blob, for reading only."""
        self._copy(digest, destination, advance)
        self._check(digest, destination)

    def _copy(self, digest: str, destination: Path, advance: Advance = lambda size: None) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._backend.download(self._entry(digest, destination), destination, advance)

    def _check(self, digest: str, path: Path) -> None:
        if path.exists() and self._matches(digest, path):
            return
        # The damage may be to a local copy alone.
        path.unlink(missing_ok=True)
        self._backend.forget(self._entry(digest, path))
        self._copy(digest, path)
        if self._matches(digest, path):
            return
        path.unlink()
        with suppress(ServiceError):
            self._backend.write(_mark(digest), digest.encode())
        raise DataLoss(
            "BLOB_CORRUPTED", f"The store's copy of {path.name} does not match its digest {digest}. {_REMEDY}"
        )

    def _matches(self, digest: str, path: Path) -> bool:
        """The whole file has the last word, since it may be the pieces' digests that are damaged."""
        pieces = self._pieces_of(digest) if path.stat().st_size > PIECE_BYTES else None
        return bool(pieces and pieces.match(path)) or digest_file(path) == digest

    def _pieces_of(self, digest: str) -> Pieces | None:
        if digest not in self._pieces:
            pieces = None
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                pieces = msgspec.json.decode(self._backend.read(_pieces_key(digest)) or b"", type=Pieces)
            self._pieces[digest] = pieces if pieces and pieces.digest == digest else None
        return self._pieces[digest]

    def _entry(self, digest: str, destination: Path) -> Entry:
        entry = self._backend.stat(_key(digest))
        if entry is None:
            raise DataLoss("BLOB_MISSING", f"The store lacks {digest} ({destination.name}). {_REMEDY}")
        return entry


_REMEDY = "Build or upload it again to repair the store."


def _for_each(files: Sequence[File], folder: Path, work: Callable[[str, Path], None]) -> None:
    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        list(threads.map(lambda file: work(file.digest, folder / check_relative_path(file.path)), files))


def _key(digest: str) -> str:
    return f"{BLOBS}/{hex_of(digest)}"


def _pieces_key(digest: str) -> str:
    return f"{PIECES}/{hex_of(digest)}"


def _mark(digest: str) -> str:
    return f"{DAMAGED}/{hex_of(digest)}"
