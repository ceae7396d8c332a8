"""Frees what nothing uses. Whatever digest a tag, a pool, an adapter or any other record holds is in use.

A record or a manifest that may name something in use, and is damaged or too new, stops the collection.
"""

import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from builder_service.job.cache import BUILD_KEYS, built_records
from service_core.digests import DIGEST, hex_of
from service_core.errors import NotFound
from service_core.store import Store
from service_core.store.artifacts import LABELS, MANIFESTS, PUBLICATIONS, TAGS
from service_core.store.backend import Entry
from service_core.store.blobs import BLOBS, DAMAGED
from service_core.store.leases import LEASES
from service_core.store.pieces import PIECES
from service_core.store.pools import POOLS, REPLICAS, ModelRecord, pool_records
from service_core.store.records import PARALLEL_READS, RECORDS, SUFFIX, Records
from service_core.store.uploads import UPLOAD_SCHEME, UPLOADS, find_upload

T = TypeVar("T")

# These describe artifacts and blobs without keeping them alive.
_NOT_ROOTS = (BUILD_KEYS, PUBLICATIONS, LABELS, LEASES, REPLICAS, UPLOADS)
_UPLOADS = f"{RECORDS}/{UPLOADS}"
# Each holds files named by a digest. Blobs go last, so that a crash leaves nothing that names a missing one.
_FOLDERS = (_UPLOADS, f"{RECORDS}/{LABELS}", f"{RECORDS}/{PUBLICATIONS}", MANIFESTS, PIECES, BLOBS, DAMAGED)
_ABANDONED_SECONDS = 24 * 3600


class Collected(msgspec.Struct, frozen=True):
    artifacts: int
    blobs: int
    freed_bytes: int


class _Garbage(NamedTuple):
    digest: str
    folder: str
    entry: Entry


def collect_garbage(store: Store, locations_in_use: Collection[str], min_age: float, dry_run: bool) -> Collected:
    """Looks twice: the first look tells which writers must wait, and only the second is safe from them."""
    cutoff = time.time() - min_age
    uploads = {text.replace(UPLOAD_SCHEME, "sha256:") for text in locations_in_use if text.startswith(UPLOAD_SCHEME)}
    garbage = _find(store, cutoff, uploads)
    if not dry_run:
        doomed = {one.digest for one in garbage}
        with store.leases.collecting(doomed) as lease:
            garbage = _find(store, cutoff, uploads, doomed) if doomed else []
            _forget_builds(store, {one.digest for one in garbage})
            for one in garbage:
                lease.check()
                store.backend.delete(one.entry.key)
        store.backend.tidy(before=time.time() - max(min_age, _ABANDONED_SECONDS))
    sizes = [one.entry.size for one in garbage if one.folder == BLOBS]
    return Collected(sum(one.folder == MANIFESTS for one in garbage), len(sizes), sum(sizes))


def _find(store: Store, cutoff: float, in_use: set[str], among: set[str] | None = None) -> list[_Garbage]:
    live = in_use | store.leases.held()
    stored = {folder: _by_digest(store, folder) for folder in _FOLDERS}
    for folder in (_UPLOADS, MANIFESTS, BLOBS):
        live |= {digest for digest, entry in stored[folder].items() if entry.modified > cutoff}
    if among is not None:
        live |= {digest for entries in stored.values() for digest in entries} - among
    live |= _roots(store, stored)

    def files_of(digest: str) -> list[str]:
        with suppress(NotFound):  # Another collector took it.
            if digest in stored[MANIFESTS]:
                return [file.digest for file in store.artifacts.manifest(digest).files]
            return [file.digest for file in find_upload(store, UPLOAD_SCHEME + hex_of(digest)).files]
        return []

    live |= _gather(files_of, live & (stored[MANIFESTS].keys() | stored[_UPLOADS].keys()))
    return [
        _Garbage(digest, folder, entry)
        for folder, entries in stored.items()
        for digest, entry in entries.items()
        if digest not in live
    ]


def _roots(store: Store, stored: dict[str, dict[str, Entry]]) -> set[str]:
    typed: dict[str, Records[Any]] = {TAGS: store.artifacts.tags, POOLS: pool_records(store)}

    def exists(folder: str, digest: str) -> bool:
        if digest in stored[folder]:
            return True
        return bool(DIGEST.fullmatch(digest) and store.backend.stat(f"{folder}/{hex_of(digest)}"))

    def digests_in(key: str) -> list[str]:
        if (data := store.backend.read(key)) is None:
            return []
        if key.endswith(SUFFIX):
            collection = key.split("/")[1]
            records = typed.get(collection) or store.records(collection, object)
            value = records.decode(key, data)
            # Damage can leave a record well formed, and naming something else.
            for folder, digest in _references(value) if collection in typed else ():
                if not exists(folder, digest):
                    raise records.damaged(key, f"it names {digest[:100]}, which the store lacks")
        return DIGEST.findall(data.decode(errors="replace"))

    keys = [entry.key for entry in store.backend.entries(RECORDS) if entry.key.split("/")[1] not in _NOT_ROOTS]
    return _gather(digests_in, keys)


def _references(record: ModelRecord | str) -> list[tuple[str, str]]:
    """Of a model or a tag: each digest, after the folder that must hold it."""
    if isinstance(record, str):
        return [(MANIFESTS, record)]
    references = (record.artifact, record.previous_artifact, record.canary.artifact if record.canary else "")
    artifacts = [reference.rpartition("@")[2] for reference in references if reference]
    return [(MANIFESTS, digest) for digest in artifacts] + [(BLOBS, one.digest) for one in record.adapters.values()]


def _forget_builds(store: Store, digests: set[str]) -> None:
    """A damaged key is only a miss in the build cache, and goes too."""
    records = built_records(store)

    def stale(key: str) -> list[str]:
        built = records.unless_damaged(key)
        return [key] if built is None or built.digest in digests else []

    for key in _gather(stale, records.versions()):
        records.purge(key)


def _by_digest(store: Store, folder: str) -> dict[str, Entry]:
    named = {f"sha256:{one.key.rpartition('/')[2].removesuffix(SUFFIX)}": one for one in store.backend.entries(folder)}
    return {digest: entry for digest, entry in named.items() if DIGEST.fullmatch(digest)}


def _gather(read: Callable[[T], list[str]], sources: Iterable[T]) -> set[str]:
    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        return {text for texts in threads.map(read, sources) for text in texts}
