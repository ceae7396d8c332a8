"""Files that arrive as a stream of chunks, and uploads kept in the store for a later build."""

import asyncio
import time
from collections.abc import AsyncIterable
from pathlib import Path
from typing import BinaryIO

import msgspec

from service_core.digests import DIGEST, hex_of
from service_core.errors import InvalidArgument, NotFound, ResourceExhausted
from service_core.store import Store
from service_core.store.files import disk_errors
from service_core.store.manifest import File, digest_files
from service_core.store.records import Records
from service_core.store.references import check_relative_path

UPLOADS = "uploads"
UPLOAD_SCHEME = "upload:"
MAX_UPLOAD_FILES = 100_000


class Upload(msgspec.Struct, frozen=True):
    time: float
    files: tuple[File, ...]


async def receive_files(chunks: AsyncIterable[tuple[str, bytes]], folder: Path, max_bytes: int) -> Path:
    """Write `(path, data)` pieces below the empty `folder`. Return it, or the file if one came alone."""
    received: list[str] = []
    file: BinaryIO | None = None
    size = 0
    with disk_errors(folder):
        try:
            async for path, data in chunks:
                size += len(data)
                if file is None or path != received[-1]:
                    if file:
                        file.close()
                    file = _create(folder, path)
                    received.append(path)
                if size > max_bytes or len(received) > MAX_UPLOAD_FILES:
                    raise ResourceExhausted(
                        "UPLOAD_TOO_LARGE",
                        f"An upload may hold {max_bytes} bytes in {MAX_UPLOAD_FILES} files, and this one is larger.",
                    )
                await asyncio.to_thread(file.write, data)
        finally:
            if file:
                file.close()
    if not received:
        raise InvalidArgument("EMPTY_UPLOAD", "The upload held no file.")
    return file_or_folder(folder, received)


def file_or_folder(folder: Path, paths: list[str]) -> Path:
    return folder / paths[0] if len(paths) == 1 and "/" not in paths[0] else folder


def _create(folder: Path, path: str) -> BinaryIO:
    target = folder / check_relative_path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        return target.open("xb")
    except (FileExistsError, NotADirectoryError):
        raise InvalidArgument(
            "INVALID_PATH", f"{path!r} clashes with an earlier file. Send each file once, with its pieces together."
        ) from None


def save_upload(store: Store, folder: Path) -> str:
    """Keep a received folder in the store, and return its location."""
    files = store.blobs.describe(folder)
    digest = digest_files(files)
    with store.hold([digest, *(file.digest for file in files)]):
        store.blobs.put(files, folder)
        _records(store).put(hex_of(digest), Upload(time.time(), files))
    return UPLOAD_SCHEME + hex_of(digest)


def _records(store: Store) -> Records[Upload]:
    return store.records(UPLOADS, Upload, remedy="Upload the files again.")


def find_upload(store: Store, location: str) -> Upload:
    key = location.removeprefix(UPLOAD_SCHEME)
    upload = _records(store).get(key) if DIGEST.fullmatch(f"sha256:{key}") else None
    if upload is None:
        raise NotFound("SOURCE_NOT_FOUND", f"The store has no {location[:200]}. Upload the files again.")
    return upload
