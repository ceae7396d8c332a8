"""Uploads, kept in the store for a later build."""

import time
from pathlib import Path

import msgspec

from service_core.digests import DIGEST, hex_of
from service_core.errors import NotFound
from service_core.store import Store
from service_core.store.manifest import File, digest_files
from service_core.store.records import Records

UPLOADS = "uploads"
UPLOAD_SCHEME = "upload:"


class Upload(msgspec.Struct, frozen=True):
    time: float
    files: tuple[File, ...]


def file_or_folder(folder: Path, paths: list[str]) -> Path:
    return folder / paths[0] if len(paths) == 1 and "/" not in paths[0] else folder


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
