"""Frees what nothing uses. Whatever digest a tag, a pool, an adapter or any other record holds is in use."""

import time
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from builder_service.job.cache import BUILD_KEYS, built_records
from service_core.digests import DIGEST, hex_of
from service_core.errors import NotFound
from service_core.store import Store
from service_core.store.artifacts import MANIFESTS, PUBLICATIONS
from service_core.store.backend import Entry
from service_core.store.blobs import BLOBS
from service_core.store.leases import LEASES
from service_core.store.records import PARALLEL_READS, RECORDS, record_key
from service_core.store.uploads import UPLOAD_SCHEME, UPLOADS, Upload

# These describe artifacts and blobs without keeping them alive.
_NOT_ROOTS = (BUILD_KEYS, PUBLICATIONS, LEASES, UPLOADS)
_ABANDONED_SECONDS = 24 * 3600


class Collected(msgspec.Struct, frozen=True):
    artifacts: int
    blobs: int
    freed_bytes: int


def collect_garbage(store: Store, locations_in_use: Collection[str], min_age: float, dry_run: bool) -> Collected:
    cutoff = time.time() - min_age
    with store.leases.collecting() as (lease, held):
        manifests, blobs = _by_digest(store, MANIFESTS), _by_digest(store, BLOBS)
        young = {digest for digest, entry in (manifests | blobs).items() if entry.modified > cutoff}
        stale_uploads, uploaded = _sort_uploads(store, locations_in_use, cutoff)
        live = held | young | uploaded | _roots(store)
        live |= _files_of(store, live & manifests.keys())
        dead_manifests, dead_blobs = manifests.keys() - live, [blobs[digest] for digest in blobs.keys() - live]
        if not dry_run:
            stale_builds = [key for key, built in built_records(store).items().items() if built.digest not in live]
            # Blobs go last, so that a crash leaves nothing that names a missing one.
            for key in [
                *(record_key(BUILD_KEYS, key) for key in stale_builds),
                *(record_key(UPLOADS, key) for key in stale_uploads),
                *(record_key(PUBLICATIONS, hex_of(digest)) for digest in dead_manifests),
                *(manifests[digest].key for digest in dead_manifests),
                *(entry.key for entry in dead_blobs),
            ]:
                lease.check()
                store.backend.delete(key)
            store.backend.tidy(before=time.time() - max(min_age, _ABANDONED_SECONDS))
    return Collected(len(dead_manifests), len(dead_blobs), sum(entry.size for entry in dead_blobs))


def _sort_uploads(store: Store, locations_in_use: Collection[str], cutoff: float) -> tuple[set[str], set[str]]:
    """The keys of the uploads that can go, and the blobs of the others."""
    uploads = store.records(UPLOADS, Upload).items()
    kept = {key for key, upload in uploads.items() if upload.time > cutoff or UPLOAD_SCHEME + key in locations_in_use}
    return uploads.keys() - kept, {file.digest for key in kept for file in uploads[key].files}


def _by_digest(store: Store, folder: str) -> dict[str, Entry]:
    entries = {f"sha256:{entry.key.rpartition('/')[2]}": entry for entry in store.backend.entries(folder)}
    return {digest: entry for digest, entry in entries.items() if DIGEST.fullmatch(digest)}


def _roots(store: Store) -> set[str]:
    keys = [entry.key for entry in store.backend.entries(RECORDS) if entry.key.split("/")[1] not in _NOT_ROOTS]
    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        texts = [(data or b"").decode(errors="replace") for data in threads.map(store.backend.read, keys)]
    return {digest for text in texts for digest in DIGEST.findall(text)}


def _files_of(store: Store, artifacts: Iterable[str]) -> set[str]:
    """A manifest that is damaged or too new stops the collection, since its files cannot be known."""

    def files(digest: str) -> list[str]:
        try:
            return [file.digest for file in store.artifacts.manifest(digest).files]
        except NotFound:  # Another collector took it.
            return []

    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        return {digest for digests in threads.map(files, artifacts) for digest in digests}
