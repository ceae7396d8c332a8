"""Downloaded chunks as checked files."""

import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import grpc

from enginehouse.errors import Error
from enginehouse.files import CHUNK_BYTES, digest_start
from enginehouse.v1.common_pb2 import FileChunk
from enginehouse.values import ArtifactFile

# What any artifact may have, so that one without an engine is not pulled beside another's.
_ARTIFACT_FOLDERS = ("checkpoint", "engine", "source", "tokenizer")
_FILES_NAMED = 3
_STAGING = ".unfinished-pull-"


def check_unmixed(folder: Path, files: list[ArtifactFile], wanted: list[ArtifactFile]) -> None:
    """Refuse a folder that would hold parts of two artifacts once `wanted`, of `files`, had been written."""
    own, replaced = {file.path: file for file in files}, {file.path for file in wanted}
    tops = [folder / top for top in sorted({*_ARTIFACT_FOLDERS, *(path.partition("/")[0] for path in own)})]
    found = [path for top in tops if top.is_dir() for path in _visible_files(top)]
    found += [top for top in tops if top.name in own and top.is_file()]
    left = {name: path for path in found if (name := path.relative_to(folder).as_posix()) not in replaced}
    foreign = [name for name, path in left.items() if name not in own or not _is_copy(path, own[name])]
    if foreign:
        more = f" and {len(foreign) - _FILES_NAMED} more" if len(foreign) > _FILES_NAMED else ""
        message = (
            f"{folder} holds files that are not this artifact's: {', '.join(foreign[:_FILES_NAMED])}{more}. "
            "Pull to an empty folder, or move them away. Nothing was written."
        )
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, "FOLDER_IN_USE", message)


def _visible_files(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith("."):
            yield from _visible_files(entry) if entry.is_dir() else [entry]


def _is_copy(path: Path, file: ArtifactFile) -> bool:
    return path.is_file() and path.stat().st_size == file.size and digest_start(path, file.size) == file.digest


class Download:
    """Gathers files in a hidden folder, and moves them into place once every digest has been checked.

    It begins with what an earlier download of the same files left there.
    """

    def __init__(self, folder: Path, files: list[ArtifactFile]) -> None:
        self._folder = folder
        self._hashes = {file.path: hashlib.sha256() for file in files}
        self._files = files
        self._current: tuple[str, BinaryIO] | None = None
        self.done = 0
        self.size = sum(file.size for file in files)
        for path in self._hashes:
            if Path(path).is_absolute() or ".." in Path(path).parts:
                raise _damaged(f"The artifact names a file outside its folder: {path!r}.")
        self._staging = folder / f"{_STAGING}{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"
        try:
            self._lock = _take(self._staging)
        except BlockingIOError:
            self._staging = folder / f"{_STAGING}{uuid.uuid4().hex}"
            self._lock = _take(self._staging)
        for path, state in self._hashes.items():
            with suppress(FileNotFoundError), (self._staging / path).open("rb") as stream:
                while data := stream.read(CHUNK_BYTES):
                    state.update(data)
                    self.done += len(data)

    def write(self, chunk: FileChunk) -> None:
        if chunk.path not in self._hashes:
            raise _damaged(f"The server sent {chunk.path!r}, which was not asked for.")
        if self._current is None or self._current[0] != chunk.path:
            self._close_file()
            self._current = chunk.path, _with_parents(self._staging / chunk.path).open("ab")
        self._current[1].write(chunk.data)
        self._hashes[chunk.path].update(chunk.data)
        self.done += len(chunk.data)

    def commit(self) -> None:
        self._close_file()
        for file in self._files:
            if f"sha256:{self._hashes[file.path].hexdigest()}" != file.digest:
                raise _damaged(f"{file.path} does not match its digest {file.digest}.")
        for file in self._files:
            staged = _with_parents(self._staging / file.path)
            staged.touch()
            staged.replace(_with_parents(self._folder / file.path))
        for other in self._folder.glob(f"{_STAGING}*"):
            with suppress(OSError):
                lock = _take(other)
                shutil.rmtree(other, ignore_errors=True)
                os.close(lock)

    def close(self, keep: bool = False) -> None:
        """With `keep`, what has come is left for a later download."""
        try:
            self._close_file()
        finally:
            if not (keep and self.done):
                shutil.rmtree(self._staging, ignore_errors=True)
            os.close(self._lock)

    def _close_file(self) -> None:
        if self._current is not None:
            self._current[1].close()
            self._current = None


def _take(staging: Path) -> int:
    """Returns the descriptor that holds the folder's lock. Raises `BlockingIOError` if another download has it."""
    staging.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(staging, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        pass  # Some network file systems cannot lock a folder. The digests still guard the result.
    return descriptor


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _damaged(message: str) -> Error:
    return Error(grpc.StatusCode.DATA_LOSS, "DOWNLOAD_DAMAGED", f"{message} Nothing was written.")
