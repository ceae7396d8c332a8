"""Sources on the Hugging Face hub, through its usual cache and `HF_*` variables."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from service_core.errors import InvalidArgument, NotFound, PermissionDenied, ServiceError, Unavailable
from service_core.locations.hub_cache import CachedRepo
from service_core.locations.paths import list_files
from service_core.progress import Progress
from service_core.store.files import disk_full

_PARALLEL_FILES = 8
_TIMEOUT_SECONDS = 20
# The hub counts requests in windows of 5 minutes.
_RATE_LIMIT_SECONDS = 330
_LONGEST_BACKOFF_SECONDS = 30


@dataclass(frozen=True)
class Download:
    repo: str
    revision: str
    wanted: Callable[[list[str]], Sequence[str]]
    progress: Progress
    # Hears of waits and fallbacks.
    log: Callable[[str], None]
    # A first look at a few files, which must not pass for the revision's snapshot afterwards.
    preview: bool

    def run(self, patient: bool) -> tuple[Path, Sequence[str]]:
        """Return the snapshot's folder, which is named after its commit, and the wanted files in it."""
        deadline, backoff = time.monotonic() + _RATE_LIMIT_SECONDS, 1
        while True:
            try:
                return self._attempt()
            except Unavailable as error:
                response, left = _response(error), deadline - time.monotonic()
                if not patient or response is None or response.status_code != 429 or left <= 0:
                    raise
                seconds = min(max(_seconds_to_reset(response), backoff), left)
            self.log(f"The hub limits this server's requests; waiting {seconds:.0f} s. An HF_TOKEN raises the limit.")
            time.sleep(seconds)
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)

    def _attempt(self) -> tuple[Path, Sequence[str]]:
        cache = CachedRepo(self.repo)
        # A commit never changes, so a whole snapshot of it spares a request to the hub.
        if re.fullmatch("[0-9a-f]{40}", self.revision) and (known := cache.listing(self.revision)):
            folder, names = cache.snapshot(self.revision), self.wanted(known)
            if names and all((folder / name).is_file() for name in names):
                return folder, names
        try:
            with self._errors():
                info = huggingface_hub.model_info(
                    self.repo, revision=self.revision or None, files_metadata=True, timeout=_TIMEOUT_SECONDS
                )
        except Unavailable as outage:
            return self._fall_back(cache, outage)
        commit, sizes = str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}
        listing = sorted(sizes)
        cache.save_listing(commit, listing)
        names = self.wanted(listing)
        if not names:
            raise InvalidArgument(
                "UNKNOWN_FORMAT", f"{self.repo} holds no usable file, only: {', '.join(listing[:20])}."
            )
        cache.remove_abandoned_downloads()
        with self._errors():
            self._download_files(cache, commit, {name: sizes[name] for name in names})
        if not self.preview:
            # Files were asked for by commit, so the cache has not learnt what the branch means, as it must offline.
            cache.move_ref(self.revision, commit)
        return cache.snapshot(commit), names

    def _fall_back(self, cache: CachedRepo, outage: Unavailable) -> tuple[Path, Sequence[str]]:
        """Only on a complete snapshot: an optional file, such as generation_config.json, changes the result."""
        if (commit := cache.commit_of(self.revision)) is None:
            raise outage
        folder, listing = cache.snapshot(commit), cache.listing(commit)
        if listing is None and constants.HF_HUB_OFFLINE:
            listing = list_files(folder)  # The operator vouches for the cache.
        if listing is None:
            advice = "The cached snapshot may lack files; if you know it to be whole, set HF_HUB_OFFLINE=1."
            raise Unavailable(outage.reason, f"{outage}\n{advice}") from outage
        names = self.wanted(listing)
        if missing := [name for name in names if not (folder / name).is_file()]:
            lack = f"The cached snapshot lacks {', '.join(missing[:20])}."
            raise Unavailable(outage.reason, f"{outage}\n{lack}") from outage
        if not self.preview:
            self.log(f"Using the cached commit {commit}. {outage}")
        return folder, names

    def _download_files(self, cache: CachedRepo, commit: str, sizes: dict[str, int]) -> None:
        total = sum(sizes.values())
        with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
            pending = {
                threads.submit(huggingface_hub.hf_hub_download, self.repo, name, revision=commit): size
                for name, size in sizes.items()
            }
            while wait(pending, timeout=0.25).not_done:
                done = sum(size for download, size in pending.items() if download.done())
                self.progress(min(done + cache.partial_bytes(), total), total)
            for download in pending:
                download.result()
        self.progress(total, total)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except errors.HFValidationError as error:
            raise InvalidArgument("INVALID_LOCATION", f"{self.repo!r} is not a valid hub id: {error}") from error
        except errors.GatedRepoError as error:
            message = f"{self.repo} is gated. Accept its terms on the hub, and give the server an HF_TOKEN."
            raise PermissionDenied("SOURCE_GATED", message) from error
        except errors.RevisionNotFoundError as error:
            raise NotFound("SOURCE_NOT_FOUND", f"{self.repo} has no revision {self.revision!r}.") from error
        except Exception as error:
            # The library's releases use different HTTP clients, which share no error type.
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> ServiceError:
        if (response := _response(error)) is None:
            summary = str(error).strip().partition("\n")[0]
            return disk_full(error) or Unavailable("HUB_UNAVAILABLE", f"Cannot get {self.repo} from the hub: {summary}")
        answer = f"HTTP {response.status_code} {response.headers.get('X-Error-Message', '')}".rstrip(" .")
        if response.status_code == 403:
            advice = "Give the server an HF_TOKEN with permission to read it."
            return PermissionDenied("SOURCE_DENIED", f"The hub denies access to {self.repo} ({answer}). {advice}")
        if response.status_code in (401, 404):
            return NotFound(
                "SOURCE_NOT_FOUND",
                f"The hub has no model {self.repo!r}{f' at {self.revision!r}' if self.revision else ''} ({answer}). "
                "If it is private, give the server a valid HF_TOKEN. If you meant a folder, it does not exist, or "
                "needs its absolute path.",
            )
        advice = " This server has used up its rate limit." if response.status_code == 429 else ""
        return Unavailable("HUB_UNAVAILABLE", f"Cannot get {self.repo} from the hub: {answer}.{advice}")


def _response(error: BaseException | None) -> Any:
    """The hub's answer behind an error. The library wraps most of them in advice to check the connection."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response
        error = error.__cause__
    return None


def _seconds_to_reset(response: Any) -> int:
    """From `RateLimit: "api";r=0;t=55`, or `Retry-After: 55`."""
    limit, retry = (response.headers.get(name, "") for name in ("RateLimit", "Retry-After"))
    found = re.search(r"\br=0\s*;\s*t=(\d+)", limit) or re.fullmatch(r"(\d+)", retry)
    return int(found[1]) if found else 0
