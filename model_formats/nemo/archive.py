"""The files of a NeMo checkpoint: a folder, or a tar that is read where it lies."""

import gzip
import mmap
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from model_formats.nemo.documents import NEMO1_CONFIG, NEMO2_CONFIG
from model_formats.tensor_files.buffers import BufferFile, damaged, map_file, truncated
from service_core.errors import InvalidArgument, ResourceExhausted
from service_core.locations.paths import list_files
from service_core.textfiles import as_mapping, decode_text, parse_json, parse_yaml

MAX_MEMBERS = 1_000_000
# Weights hardly compress, so a gzip archive that grows this much is not a checkpoint.
MAX_EXPANSION = 20
_ALWAYS_UNPACKED_BYTES = 256 * 2**20
_MAX_NAME_BYTES = 255
_GZIP_MAGIC = b"\x1f\x8b"
_ROOT_MARKERS = (NEMO1_CONFIG, NEMO2_CONFIG, "rank0.safetensors")


@dataclass(frozen=True)
class Archive:
    label: str
    # Relative paths, with forward slashes.
    names: Collection[str]
    read: Callable[[str], memoryview]

    @classmethod
    def of_file(cls, path: Path) -> "Archive":
        return cls(path.parent.name, {path.name}, lambda _: map_file(path))

    def data(self, name: str) -> memoryview:
        if name not in self.names:
            raise InvalidArgument("FILE_NOT_FOUND", f"{self.label} has no {name}. Copy the whole checkpoint.")
        return self.read(name)

    def describe(self, name: str) -> str:
        return f"{name} in {self.label}"

    def text(self, name: str) -> str:
        return decode_text(self.data(name), self.describe(name))

    def json(self, name: str) -> dict[str, Any]:
        return as_mapping(parse_json(self.text(name), self.describe(name)), self.describe(name))

    def yaml(self, name: str) -> dict[str, Any]:
        return as_mapping(parse_yaml(self.text(name), self.describe(name)), self.describe(name))

    def under(self, folder: str) -> "Archive":
        prefix = f"{folder}/"
        names = {name.removeprefix(prefix) for name in self.names if name.startswith(prefix)}
        return Archive(f"{self.label}/{folder}", names, lambda name: self.read(prefix + name))

    def extract(self, names: Collection[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.data(name))


def is_tar(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(512)
    return start.startswith(_GZIP_MAGIC) or start[257:262] == b"ustar"


def open_archive(path: Path) -> Archive:
    if path.is_dir():
        return Archive(path.name, set(list_files(path)), lambda name: map_file(path / name))
    data = map_file(path)
    members = _tar_members(_decompress(data, path.name) if bytes(data[:2]) == _GZIP_MAGIC else data, path.name)
    return _without_outer_folder(Archive(path.name, members.keys(), members.__getitem__))


def member_name(name: str, label: str) -> str:
    """The plain form of a path that a checkpoint names, which must stay inside it."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise InvalidArgument("UNSAFE_ARCHIVE", f"{label} names {name!r}, which lies outside its folder.")
    if any(len(part.encode(errors="replace")) > _MAX_NAME_BYTES for part in path.parts):
        raise damaged(label, f"no file can have the name {name[:60]!r}...")
    return path.as_posix()


def _tar_members(data: memoryview, label: str) -> dict[str, memoryview]:
    members = {}
    try:
        with tarfile.open(fileobj=BufferFile(data), mode="r:") as tar:
            for count, member in enumerate(tar):
                if count >= MAX_MEMBERS:
                    raise InvalidArgument("ARCHIVE_TOO_LARGE", f"{label} has over {MAX_MEMBERS:,} members, the limit.")
                name = member_name(member.name, label)
                if not member.isdir():
                    members[name] = _content(member, data, label)
                if tar.offset <= member.offset:
                    raise ValueError("a negative size leads back to an earlier member")
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        if "unexpected end" in str(error) or len(data) < tarfile.BLOCKSIZE:
            raise truncated(label, f"it ends after {len(data)} bytes") from None
        raise damaged(label, f"it is not a readable tar archive ({error})") from None
    return members


def _content(member: tarfile.TarInfo, data: memoryview, label: str) -> memoryview:
    if not member.isfile() or member.issparse():
        raise InvalidArgument(
            "UNSAFE_ARCHIVE",
            f"{label} holds {member.name!r}, a link or special file, which could lead outside its folder. "
            "Pack plain files (`tar --dereference --hard-dereference`).",
        )
    if not 0 <= member.size <= len(data) - member.offset_data:
        raise truncated(label, f"it ends inside {member.name}")
    return data[member.offset_data : member.offset_data + member.size]


def _decompress(data: memoryview, label: str) -> memoryview:
    """Into a nameless temporary file, which lasts as long as its mapping."""
    limit = max(_ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * len(data))
    with tempfile.TemporaryFile() as target, gzip.GzipFile(fileobj=BufferFile(data), mode="rb") as source:
        try:
            while block := source.read(2**22):
                target.write(block)
                if target.tell() > limit:
                    raise InvalidArgument(
                        "ARCHIVE_TOO_LARGE",
                        f"{label} unpacks to over {MAX_EXPANSION} times its size, the limit. Unpack it yourself.",
                    )
            target.flush()
        except EOFError:
            raise truncated(label, "its gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise damaged(label, error) from None
        except OSError as error:
            raise ResourceExhausted(
                "DISK_FULL", f"{label} cannot be unpacked: {error.strerror}. Point TMPDIR at a larger disk."
            ) from None
        return memoryview(mmap.mmap(target.fileno(), 0, access=mmap.ACCESS_COPY) if target.tell() else b"")


def _without_outer_folder(archive: Archive) -> Archive:
    """`tar cf model.nemo model/` puts everything one level down."""
    for top in sorted({name.partition("/")[0] for name in archive.names}):
        inside = any(f"{top}/{marker}" in archive.names for marker in _ROOT_MARKERS)
        if inside and not any(marker in archive.names for marker in _ROOT_MARKERS):
            return archive.under(top)
    return archive
