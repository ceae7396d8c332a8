"""Sources on the Hugging Face hub, through its usual cache and `HF_*` variables."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from service_core.errors import InvalidArgument, NotFound, PermissionDenied, ServiceError, Unavailable
from service_core.locations.paths import list_files
from service_core.progress import Progress
from service_core.store.files import disk_full
from service_core.store.references import check_relative_path

_PARALLEL_FILES = 8
_TIMEOUT_SECONDS = 20


def download(
    repo: str, revision: str, wanted: Callable[[list[str]], Sequence[str]], progress: Progress
) -> tuple[Path, Sequence[str]]:
    """Return the snapshot's folder, which is named after its commit, and the wanted files in it."""
    try:
        with _hub_errors(repo, revision):
            info = huggingface_hub.model_info(
                repo, revision=revision or None, files_metadata=True, timeout=_TIMEOUT_SECONDS
            )
    except Unavailable:
        if (folder := _cached_snapshot(repo, revision)) is None:
            raise
        return folder, wanted(list_files(folder))
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    names = wanted(sorted(sizes))
    if not names:
        raise InvalidArgument("UNKNOWN_FORMAT", f"{repo} holds no usable file, only: {', '.join(sorted(sizes)[:20])}.")
    with _hub_errors(repo, revision):
        folder = _download_files(repo, str(info.sha), {name: sizes[name] for name in names}, progress)
    _remember_commit(repo, revision or "main", folder.name)
    return folder, names


def _download_files(repo: str, commit: str, sizes: dict[str, int], progress: Progress) -> Path:
    folder = _repo_folder(repo) / "snapshots" / commit
    with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
        pending = {
            threads.submit(huggingface_hub.hf_hub_download, repo, name, revision=commit): size
            for name, size in sizes.items()
        }
        while wait(pending, timeout=0.25).not_done:
            done = sum(size for download, size in pending.items() if download.done())
            progress(min(done + _partial_bytes(repo), sum(sizes.values())), sum(sizes.values()))
        for download in pending:
            download.result()
    progress(sum(sizes.values()), sum(sizes.values()))
    return folder


def _partial_bytes(repo: str) -> int:
    total = 0
    for path in _repo_folder(repo).glob("blobs/*.incomplete"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def _repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _remember_commit(repo: str, revision: str, commit: str) -> None:
    """Files were asked for by commit, so the cache has not learnt what the branch means, as it must offline."""
    if revision != commit:
        with suppress(OSError):
            ref = _repo_folder(repo) / "refs" / check_relative_path(revision)
            if not ref.exists() or ref.read_text() != commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    ref = _repo_folder(repo) / "refs" / check_relative_path(revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision
    folder = _repo_folder(repo) / "snapshots" / commit
    return folder if commit and folder.is_dir() else None


@contextmanager
def _hub_errors(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise InvalidArgument("INVALID_LOCATION", f"{repo!r} is not a valid hub id: {error}") from error
    except errors.GatedRepoError as error:
        message = f"{repo} is gated. Accept its terms on the hub, and give the server an HF_TOKEN."
        raise PermissionDenied("SOURCE_GATED", message) from error
    except errors.RevisionNotFoundError as error:
        raise NotFound("SOURCE_NOT_FOUND", f"{repo} has no revision {revision!r}.") from error
    except Exception as error:
        # The library's releases use different HTTP clients, which share no error type.
        raise _explain(error, repo, revision) from error


def _explain(error: Exception, repo: str, revision: str) -> ServiceError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return NotFound(
            "SOURCE_NOT_FOUND",
            f"The hub has no model {repo!r}{f' at {revision!r}' if revision else ''}. If it is private, give the "
            "server an HF_TOKEN. If you meant a folder, it does not exist, or needs its absolute path.",
        )
    summary = str(error).strip().partition("\n")[0]
    return disk_full(error) or Unavailable("HUB_UNAVAILABLE", f"Cannot get {repo} from the hub: {summary}")
