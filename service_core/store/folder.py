"""The store in a folder. A file appears whole or not at all, and survives a power cut."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from service_core.store.backend import Advance, Entry
from service_core.store.files import disk_errors, link_or_copy, locked, sync

_INCOMING = "incoming"


class FolderBackend:
    empty_is_absent = False

    def __init__(self, root: Path) -> None:
        self._root = root
        with disk_errors(root):
            (root / _INCOMING).mkdir(parents=True, exist_ok=True)

    def read(self, key: str) -> bytes | None:
        with disk_errors(self._root), suppress(FileNotFoundError):
            return (self._root / key).read_bytes()
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._replacing(key) as draft:
            draft.write_bytes(data)

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        with disk_errors(self._root), locked(self._root / "lock"):
            old = self.read(key)
            new = change(old)
            if new == old:
                return
            if new is None:
                self.delete(key)
                sync((self._root / key).parent)
            else:
                self.write(key, new)

    def delete(self, key: str) -> None:
        with disk_errors(self._root):
            (self._root / key).unlink(missing_ok=True)

    def stat(self, key: str) -> Entry | None:
        with disk_errors(self._root), suppress(FileNotFoundError):
            return _entry(key, (self._root / key).stat())
        return None

    def entries(self, prefix: str) -> list[Entry]:
        # A folder that cannot be listed must not look empty, or garbage collection would miss its roots.
        def fail_unless_missing(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        found = []
        with disk_errors(self._root):
            for folder, _, names in os.walk(self._root / prefix, onerror=fail_unless_missing):
                # A `Path` for each file would cost several times as much as its `stat`.
                start = "".join(f"{part}/" for part in Path(folder).relative_to(self._root).parts)
                for name in names:
                    with suppress(FileNotFoundError):
                        found.append(_entry(start + name, os.stat(f"{folder}/{name}")))  # noqa: PTH116
        return sorted(found)

    def folders(self, prefix: str) -> list[str]:
        with disk_errors(self._root), suppress(FileNotFoundError), os.scandir(self._root / prefix) as found:
            return [entry.name for entry in found if entry.is_dir()]
        return []

    def upload(self, key: str, path: Path) -> None:
        with self._replacing(key) as draft:
            link_or_copy(path, draft)
            os.utime(draft)
            draft.chmod(0o444)

    def download(self, entry: Entry, destination: Path, advance: Advance) -> None:
        with disk_errors(self._root):
            link_or_copy(self._root / entry.key, destination)
        advance(entry.size)

    def forget(self, entry: Entry) -> None:
        """A folder is read in place."""

    def tidy(self, before: float) -> None:
        for entry in self.entries(_INCOMING):
            if entry.modified < before:
                self.delete(entry.key)

    @contextmanager
    def _replacing(self, key: str) -> Iterator[Path]:
        draft, path = self._root / _INCOMING / uuid.uuid4().hex, self._root / key
        with disk_errors(self._root):
            try:
                yield draft
                sync(draft)
                self._make_folder(path.parent)
                draft.replace(path)
                sync(path.parent)
            finally:
                draft.unlink(missing_ok=True)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            sync(folder.parent)


def _entry(key: str, status: os.stat_result) -> Entry:
    return Entry(key, status.st_size, status.st_mtime, f"{status.st_ino}-{status.st_mtime_ns}")
