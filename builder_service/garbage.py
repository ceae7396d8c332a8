"""Frees what nothing uses. Whatever digest a tag, a pool, an adapter or any other record holds is in use."""

import time
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from builder_service.job.cache import BUILD_KEYS, built_records
from service_core.digests import DIGEST
from service_core.errors import NotFound
from service_core.store import Store
from service_core.store.artifacts import MANIFESTS, PUBLICATIONS
from service_core.store.backend import Entry
from service_core.store.blobs import BLOBS
from service_core.store.leases import LEASES, Lease
from service_core.store.records import RECORDS
from service_core.store.uploads import UPLOAD_SCHEME, UPLOADS, Upload

# These describe artifacts and blobs without keeping them alive.
_NOT_ROOTS = (BUILD_KEYS, PUBLICATIONS, LEASES, UPLOADS)
_ABANDONED_SECONDS = 24 * 3600
_PARALLEL_READS = 16


class Collected(msgspec.Struct, frozen=True):
    artifacts: int
    blobs: int
    freed_bytes: int


def collect_garbage(store: Store, locations_in_use: Collection[str], min_age: float, dry_run: bool) -> Collected:
    cutoff = time.time() - min_age
    with store.leases.collecting() as (lease, held):
        manifests, blobs = _by_digest(store, MANIFESTS), _by_digest(store, BLOBS)
        uploads = store.records(UPLOADS, Upload).items()
        stale = [
            key for key, one in uploads.items() if one.time <= cutoff and UPLOAD_SCHEME + key not in locations_in_use
        ]
        live = (
            held | _roots(store) | {digest for digest, entry in (manifests | blobs).items() if entry.modified > cutoff}
        )
        live |= {file.digest for key in uploads.keys() - stale for file in uploads[key].files}
        live |= _files_of(store, live & manifests.keys())
        dead_manifests, dead_blobs = manifests.keys() - live, [blobs[digest] for digest in blobs.keys() - live]
        if not dry_run:
            # Manifests go first, so that a crash leaves none without its blobs.
            keys = [key for digest in dead_manifests for key in (manifests[digest].key, _publication_key(digest))]
            keys += [f"{RECORDS}/{UPLOADS}/{key}.json" for key in stale]
            _delete(store, lease, [*keys, *(entry.key for entry in dead_blobs)])
            _forget_builds(store, lease, live)
            store.backend.tidy(before=time.time() - max(min_age, _ABANDONED_SECONDS))
    return Collected(len(dead_manifests), len(dead_blobs), sum(entry.size for entry in dead_blobs))


def _by_digest(store: Store, folder: str) -> dict[str, Entry]:
    entries = {f"sha256:{entry.key.rpartition('/')[2]}": entry for entry in store.backend.entries(folder)}
    return {digest: entry for digest, entry in entries.items() if DIGEST.fullmatch(digest)}


def _roots(store: Store) -> set[str]:
    keys = [entry.key for entry in store.backend.entries(RECORDS) if entry.key.split("/")[1] not in _NOT_ROOTS]
    with ThreadPoolExecutor(_PARALLEL_READS) as threads:
        texts = [(data or b"").decode(errors="replace") for data in threads.map(store.backend.read, keys)]
    return {digest for text in texts for digest in DIGEST.findall(text)}


def _files_of(store: Store, artifacts: Iterable[str]) -> set[str]:
    """A manifest that is damaged or too new stops the collection, since its files cannot be known."""

    def files(digest: str) -> list[str]:
        try:
            return [file.digest for file in store.artifacts.manifest(digest).files]
        except NotFound:  # Another collector took it.
            return []

    with ThreadPoolExecutor(_PARALLEL_READS) as threads:
        return {digest for digests in threads.map(files, artifacts) for digest in digests}


def _publication_key(digest: str) -> str:
    return f"{RECORDS}/{PUBLICATIONS}/{digest.removeprefix('sha256:')}.json"


def _delete(store: Store, lease: Lease, keys: Iterable[str]) -> None:
    for key in keys:
        lease.check()
        store.backend.delete(key)


def _forget_builds(store: Store, lease: Lease, live: set[str]) -> None:
    stale = [key for key, built in built_records(store).items().items() if built.digest not in live]
    _delete(store, lease, (f"{RECORDS}/{BUILD_KEYS}/{key}.json" for key in stale))
