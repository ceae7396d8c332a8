"""One repository in the hub's cache on this machine, which other programs share."""

import json
import uuid
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from service_core.store.files import locked
from service_core.store.references import check_relative_path

# Each holds a `COMMIT.json` whose `files` names all of that commit's files: ours, and recent `hf download`'s.
_LISTINGS = ("enginehouse", "trees")


class CachedRepo:
    """Writes may fail without harm: a cache can be mounted read-only."""

    def __init__(self, repo: str) -> None:
        self._folder = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        ref = self._ref(revision)
        commit = ref.read_text().strip() if ref.is_file() else revision
        return commit if commit and self.snapshot(commit).is_dir() else None

    def move_ref(self, revision: str, commit: str) -> None:
        if revision != commit:
            _write(self._ref(revision), commit)

    def listing(self, commit: str) -> list[str] | None:
        """A snapshot holds only what somebody has fetched, so it cannot tell what it lacks."""
        for kind in _LISTINGS:
            with suppress(OSError, ValueError, LookupError, TypeError):
                return sorted(json.loads((self._folder / kind / f"{commit}.json").read_bytes())["files"])
        return None

    def save_listing(self, commit: str, names: list[str]) -> None:
        _write(self._folder / _LISTINGS[0] / f"{commit}.json", json.dumps({"files": names}))

    def partial_bytes(self) -> int:
        total = 0
        for path in self._folder.glob("blobs/*.incomplete"):
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def remove_abandoned_downloads(self) -> None:
        """A killed download leaves `ETAG.RANDOM.incomplete`, which nothing resumes. A live one holds the etag's lock.

        Older releases of huggingface_hub write `ETAG.incomplete`, and do resume it.
        """
        locks = self._folder.parent / ".locks" / self._folder.name
        for path in self._folder.glob("blobs/*.*.incomplete"):
            with suppress(OSError), locked(locks / f"{path.name.partition('.')[0]}.lock", wait=False):
                path.unlink()

    def _ref(self, revision: str) -> Path:
        return self._folder / "refs" / check_relative_path(revision or "main")


def _write(path: Path, text: str) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text)
            draft.replace(path)
