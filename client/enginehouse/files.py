"""Local files as chunks to upload, and downloaded chunks as checked files."""

import fnmatch
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import grpc

from enginehouse.encoding import as_array
from enginehouse.errors import Error, invalid
from enginehouse.v1.common_pb2 import FileChunk
from enginehouse.values import ArtifactFile

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""

_CHUNK_BYTES = 1 << 20
# Hidden files and a trainer's state, which is often larger than the model.
_NOT_SENT = (".*", "checkpoint-[0-9]*", "optimizer.pt", "scheduler.pt", "rng_state*.pth", "training_args.bin")
# The indexes of torch_dist and zarr checkpoints.
_HIDDEN_BUT_SENT = (".metadata", ".zarray")
_PEFT_CONFIG = "adapter_config.json"
_PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER = (
    *("tokenizer*", "*_tokens*.json", "tekken.json", "vocab.*", "merges.txt", "*.model"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
# What any artifact may have, so that one without an engine is not pulled beside another's.
_ARTIFACT_FOLDERS = ("checkpoint", "engine", "source", "tokenizer")
_FILES_NAMED = 3


def local_path(location: str | os.PathLike[str]) -> Path | None:
    """The absolute path that a location names, or `None` for a hub id, URL or the like."""
    text = os.fspath(location)
    path = Path(text).expanduser().absolute()
    if isinstance(location, os.PathLike) or text.startswith(("/", "./", "../", "~")) or (text and path.exists()):
        return path.resolve() if ".." in path.parts else path
    return None


class Upload:
    """The files of a folder, one file, or an array."""

    def __init__(self, files: Mapping[str, Path | bytes]) -> None:
        self._files = files
        self.size = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())

    @classmethod
    def of_path(cls, path: Path, with_tokenizer: bool = False) -> "Upload":
        try:
            files = _chosen_files(path, with_tokenizer)
            # A failure half way through the call would reach the caller without its cause.
            for file in files.values():
                file.open("rb").close()
            return cls(files)
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}."
            if isinstance(error, FileNotFoundError):
                raise Error(grpc.StatusCode.NOT_FOUND, "SOURCE_NOT_FOUND", message) from None
            raise invalid("SOURCE_UNREADABLE", message) from None

    @classmethod
    def of_array(cls, table: Any) -> "Upload":
        import numpy as np

        buffer = io.BytesIO()
        try:
            np.save(buffer, as_array(table), allow_pickle=False)
        except (TypeError, ValueError) as error:
            raise invalid("INVALID_TABLE", f"A prompt table must be an array of numbers: {error}") from None
        return cls({"table.npy": buffer.getvalue()})

    def chunks(self, progress: Progress | None = None) -> Iterator[FileChunk]:
        done = 0
        for name, file in self._files.items():
            with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
                data = stream.read(_CHUNK_BYTES)
                while True:  # an empty file still takes one chunk
                    yield FileChunk(path=name, data=data)
                    done += len(data)
                    if progress:
                        progress(done, self.size)
                    if not (data := stream.read(_CHUNK_BYTES)):
                        break


def _chosen_files(path: Path, with_tokenizer: bool) -> dict[str, Path]:
    """Of a PEFT adapter, named by its folder or either file: its config, one file of weights, maybe its tokenizer."""
    folder = path.parent if path.name in (_PEFT_CONFIG, *_PEFT_WEIGHTS) else path
    weights = [name for name in (path.name, *_PEFT_WEIGHTS) if name in _PEFT_WEIGHTS and (folder / name).is_file()]
    if weights and path.exists() and (folder / _PEFT_CONFIG).is_file() and not (path / "config.json").is_file():
        tokenizer = [file for pattern in _TOKENIZER for file in sorted(folder.glob(pattern)) if file.is_file()]
        chosen = [folder / _PEFT_CONFIG, folder / weights[0], *(tokenizer if with_tokenizer else ())]
        return {file.relative_to(folder).as_posix(): file for file in chosen}
    if not path.is_dir():
        return {path.name: path}
    if files := {file.relative_to(path).as_posix(): file for file in _walk(path)}:
        return files
    raise invalid("EMPTY_SOURCE", f"The folder {path} has no files of a model or adapter.")


def _walk(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name in _HIDDEN_BUT_SENT or not any(fnmatch.fnmatch(entry.name, pattern) for pattern in _NOT_SENT):
            yield from _walk(entry) if entry.is_dir() else [entry]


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
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while data := stream.read(_CHUNK_BYTES):
            digest.update(data)
    return f"sha256:{digest.hexdigest()}" == file.digest


class Download:
    """Gathers files in a hidden folder, and moves them into place once every digest has been checked."""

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
        folder.mkdir(parents=True, exist_ok=True)
        self._staging = Path(tempfile.mkdtemp(prefix=".pull-", dir=folder))

    def write(self, chunk: FileChunk) -> None:
        if chunk.path not in self._hashes:
            raise _damaged(f"The server sent {chunk.path!r}, which was not asked for.")
        if self._current is None or self._current[0] != chunk.path:
            self._close()
            self._current = chunk.path, _with_parents(self._staging / chunk.path).open("ab")
        self._current[1].write(chunk.data)
        self._hashes[chunk.path].update(chunk.data)
        self.done += len(chunk.data)

    def commit(self) -> None:
        self._close()
        for file in self._files:
            if f"sha256:{self._hashes[file.path].hexdigest()}" != file.digest:
                raise _damaged(f"{file.path} does not match its digest {file.digest}.")
        for file in self._files:
            staged = _with_parents(self._staging / file.path)
            staged.touch()
            staged.replace(_with_parents(self._folder / file.path))

    def clean_up(self) -> None:
        self._close()
        shutil.rmtree(self._staging, ignore_errors=True)

    def _close(self) -> None:
        if self._current is not None:
            self._current[1].close()
            self._current = None


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _damaged(message: str) -> Error:
    return Error(grpc.StatusCode.DATA_LOSS, "DOWNLOAD_DAMAGED", f"{message} Nothing was written.")
