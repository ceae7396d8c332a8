"""Local files as chunks to upload."""

import fnmatch
import hashlib
import io
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import grpc

from enginehouse.encoding import as_array
from enginehouse.errors import Error, invalid
from enginehouse.v1.common_pb2 import FileChunk, ResumableUpload

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""

CHUNK_BYTES = 1 << 20
# Hidden files and a trainer's state, which is often larger than the model.
_NOT_SENT = (".*", "checkpoint-[0-9]*", "optimizer.pt", "scheduler.pt", "rng_state*.pth", "training_args.bin")
# The indexes of torch_dist and zarr checkpoints.
_HIDDEN_BUT_SENT = (".metadata", ".zarray")
_PEFT_CONFIG = "adapter_config.json"
_PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER = (
    *("tokenizer*", "*_tokens*.json", "tekken.json", "vocab.*", "merges.txt", "*.model"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "*processor_config.json"),
)
# What sentence-transformers saves beside an adapter, which the server compares with the model.
_SENTENCE_FILES = ("modules.json", "*sentence_*.json", "[0-9]*_*/*", "tokenizer.json")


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
        self._sizes = {
            name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files.items()
        }
        self.size = sum(self._sizes.values())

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

    def resumable(self) -> ResumableUpload:
        """The same for the same files, so that another process can resume this one's upload."""
        marks = [
            (
                name,
                self._sizes[name],
                digest_start(file, len(file)) if isinstance(file, bytes) else file.stat().st_mtime_ns,
            )
            for name, file in self._files.items()
        ]
        return ResumableUpload(id=hashlib.sha256(repr(marks).encode()).hexdigest(), size=self.size)

    def openings(self, received: int) -> list[FileChunk]:
        """Each file's first chunk, without its data, for a server that has `received` bytes."""
        chunks = []
        for name, file in self._files.items():
            offset = min(received, self._sizes[name])
            received -= offset
            chunks.append(
                FileChunk(path=name, offset=offset, prefix_digest=digest_start(file, offset) if offset else "")
            )
        return chunks

    def chunks(self, progress: Progress | None = None, openings: list[FileChunk] | None = None) -> Iterator[FileChunk]:
        openings = openings or self.openings(0)
        done = sum(chunk.offset for chunk in openings)
        for chunk in openings:
            with _open(self._files[chunk.path]) as stream:
                stream.seek(chunk.offset)
                chunk.data = stream.read(CHUNK_BYTES)
                while True:  # an empty file still takes one chunk
                    yield chunk
                    done += len(chunk.data)
                    if progress:
                        progress(done, self.size)
                    if not (chunk := FileChunk(path=chunk.path, data=stream.read(CHUNK_BYTES))).data:
                        break


def _chosen_files(path: Path, with_tokenizer: bool) -> dict[str, Path]:
    """Of a PEFT adapter, named by its folder or either file: its config, one file of weights, maybe its tokenizer."""
    folder = path.parent if path.name in (_PEFT_CONFIG, *_PEFT_WEIGHTS) else path
    weights = [name for name in (path.name, *_PEFT_WEIGHTS) if name in _PEFT_WEIGHTS and (folder / name).is_file()]
    if weights and path.exists() and (folder / _PEFT_CONFIG).is_file() and not (path / "config.json").is_file():
        patterns = _TOKENIZER * with_tokenizer + _SENTENCE_FILES * (folder / "modules.json").is_file()
        others = [file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file()]
        chosen = [folder / _PEFT_CONFIG, folder / weights[0], *others]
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


def digest_start(file: Path | bytes, size: int) -> str:
    """The digest of a file's first `size` bytes."""
    state = hashlib.sha256()
    with _open(file) as stream:
        while data := stream.read(min(size, CHUNK_BYTES)):
            state.update(data)
            size -= len(data)
    return f"sha256:{state.hexdigest()}"


def _open(file: Path | bytes) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")
