"""Turns a location (hub id, server path, `s3://` prefix or upload) into local files. Every call blocks."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from service_core.digests import digest_file, digest_value
from service_core.errors import InvalidArgument, NotFound, PermissionDenied
from service_core.locations import headers, paths
from service_core.locations.hub import Download
from service_core.locations.hub_cache import CachedRepo
from service_core.locations.known_digests import KnownDigests, fingerprint
from service_core.progress import Progress, Tally, no_progress
from service_core.store import Store
from service_core.store.references import check_relative_path
from service_core.store.s3 import S3Backend
from service_core.store.uploads import UPLOAD_SCHEME, file_or_folder, find_upload

# Picks, from the relative paths of all files at a location, those that are needed.
Wanted = Callable[[list[str]], Sequence[str]]
Kind = Literal["hub", "path", "s3", "upload"]

_log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_PARALLEL_FILES = 4


class Fetched(NamedTuple):
    # A folder, or a file if the location is one. For reading only. It holds just the files below, so that a reader
    # can open none that was not allowed and hashed.
    path: Path
    # The digest of each wanted file, by its relative path.
    files: dict[str, str]
    # The hub's commit.
    revision: str = ""

    @property
    def digest(self) -> str:
        """Equal for equal files, wherever they came from."""
        return digest_value(self.files)


class Locations:
    def __init__(
        self, store: Store, cache_folder: Path, allowed_roots: Sequence[Path], allowed_buckets: Sequence[str]
    ) -> None:
        """`allowed_buckets` holds bucket names or `s3://` prefixes."""
        self._store = store
        self._known = KnownDigests(cache_folder / "digests")
        self._roots = [root.expanduser().resolve() for root in allowed_roots]
        self._buckets = [f"s3://{bucket.removeprefix('s3://').rstrip('/')}/" for bucket in allowed_buckets]

    def check(self, location: str, revision: str = "") -> Kind:
        """Refuse what can be refused without a download."""
        kind = _kind(location)
        if revision and kind != "hub":
            raise InvalidArgument("INVALID_LOCATION", f"Only a hub id has a revision, and {location!r} is none.")
        if kind == "path":
            paths.check_allowed(Path(location), self._roots)
        elif kind == "upload":
            find_upload(self._store, location)
        elif kind == "s3":
            check_relative_path(location.removeprefix("s3://").rstrip("/"))
            if not f"{location}/".startswith(tuple(self._buckets)):
                raise PermissionDenied(
                    "BUCKET_NOT_ALLOWED",
                    f"This server may not read {location}. Add it to the server's --allowed-buckets.",
                )
        return kind

    def fetch(
        self,
        location: str,
        scratch: Path,
        *,
        revision: str = "",
        wanted: Wanted = list,
        progress: Progress = no_progress,
        log: Callable[[str], None] = _log.warning,
        preview: bool = False,
        patient: bool = True,
    ) -> Fetched:
        """`scratch` is a folder for downloads and links, which the caller removes when done with the files.

        The last three are for the hub: see `Download`. Only the `patient` wait for its rate limit to end.
        """
        kind = self.check(location, revision)
        if kind == "upload":
            return self._fetch_upload(location, scratch, wanted, progress)
        if kind == "s3":
            return self._fetch_s3(location.rstrip("/"), scratch, wanted, progress)
        if kind == "hub":
            folder, names = Download(location, revision, wanted, progress, log, preview).run(patient)
            view = paths.link_files(folder, names, scratch / location.rpartition("/")[2])
            return Fetched(view, self._digest_local(view, names, no_progress), folder.name)
        path = Path(location)
        folder, names = (path, list(wanted(paths.list_files(path)))) if path.is_dir() else (path.parent, [path.name])
        paths.check_files(folder, names, self._roots)
        view = paths.link_files(folder, names, scratch / folder.resolve().name)
        return Fetched(view if path.is_dir() else view / path.name, self._digest_local(view, names, progress))

    def tensor_names(self, location: str, name: str, revision: str = "") -> list[str]:
        """Of one safetensors file in a folder, without fetching its weights. Empty if its header cannot be read."""
        kind = self.check(location, revision)
        if kind == "hub":
            return headers.names_on_hub(location, name, revision)
        if kind == "path":
            paths.check_files(Path(location), [name], self._roots)
            return headers.names_in_file(Path(location, name))
        if kind == "s3":
            backend = S3Backend(location, self._store.cache)
            if entry := backend.stat(name):
                return headers.names_in(partial(backend.read_range, entry), entry.size)
        return []

    def _digest_local(self, folder: Path, names: Sequence[str], progress: Progress) -> dict[str, str]:
        tally = Tally(sum((folder / name).stat().st_size for name in names), progress)

        def digest_one(name: str) -> str:
            path = folder / name
            return self._known.get(fingerprint(path), lambda: digest_file(path, tally.advance))

        with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
            return dict(zip(names, threads.map(digest_one, names), strict=True))

    def _fetch_upload(self, location: str, scratch: Path, wanted: Wanted, progress: Progress) -> Fetched:
        files = {file.path: file for file in find_upload(self._store, location).files}
        path = file_or_folder(scratch, list(files))
        names = wanted(list(files)) if path == scratch else list(files)
        scratch.mkdir(parents=True, exist_ok=True)
        self._store.blobs.materialize([files[name] for name in names], scratch, progress)
        return Fetched(path, {name: files[name].digest for name in names})

    def _fetch_s3(self, url: str, scratch: Path, wanted: Wanted, progress: Progress) -> Fetched:
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        backend = S3Backend(f"s3://{bucket}", self._store.cache)
        below = [entry for entry in backend.entries(prefix) if entry.key != prefix]
        # Consoles mark a folder with an empty object.
        folders = {entry.key.rpartition("/")[0] for entry in below}
        entries = {one.key.removeprefix(f"{prefix}/"): one for one in below if one.key not in folders}
        if entries:
            path, names = scratch, list(wanted(list(entries)))
        elif prefix and (single := backend.stat(prefix)):
            path = scratch / prefix.rpartition("/")[2]
            entries, names = {path.name: single}, [path.name]
        else:
            raise NotFound("SOURCE_NOT_FOUND", f"There is nothing at {url}.")
        scratch.mkdir(parents=True, exist_ok=True)
        tally = Tally(sum(entries[name].size for name in names), progress)

        def fetch_one(name: str) -> str:
            entry, target = entries[name], scratch / check_relative_path(name)
            target.parent.mkdir(parents=True, exist_ok=True)
            backend.download(entry, target, tally.advance)
            digest = digest_file(target)
            if digest == self._known.get(f"{bucket}/{entry.key} {entry.version}", lambda: digest):
                return digest
            # The cached copy has changed since it was downloaded.
            backend.forget(entry)
            backend.download(entry, target, tally.advance)
            return digest_file(target)

        with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
            return Fetched(path, dict(zip(names, threads.map(fetch_one, names), strict=True)))


def remove_abandoned_downloads(locations: Iterable[str]) -> None:
    """Clean up after a process that was killed as it fetched these."""
    for repo in filter(_HUB_ID.fullmatch, locations):
        CachedRepo(repo).remove_abandoned_downloads()


def _kind(location: str) -> Kind:
    if location.startswith(UPLOAD_SCHEME):
        return "upload"
    if location.startswith("s3://"):
        return "s3"
    if location.startswith("/") and "\0" not in location:
        return "path"
    if _HUB_ID.fullmatch(location) and ".." not in location:
        return "hub"
    raise InvalidArgument(
        "INVALID_LOCATION",
        f"{location[:200]!r} is not a hub id, an absolute path on the server, an s3:// prefix or an upload.",
    )
