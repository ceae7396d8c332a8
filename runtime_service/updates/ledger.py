"""Which models this replica has updated. That outlives the weights themselves, so their loss is never silent.

Each process keeps its own files, under its own name. Runtimes may share a home, and none can tell which of those that
have ended it replaces. So the entries of all of them are merged into shared files, and every runtime that starts takes
a copy of those.
"""

import hashlib
from pathlib import Path

import msgspec

from service_core.processes.scratch import living
from service_core.store.files import disk_errors, locked, sync

# The owner of the shared files.
_ENDED = "ended"
# A model and an artifact.
_Key = tuple[str, str]


class Entry(msgspec.Struct, frozen=True):
    model: str
    # What the updates were made to, as `name@sha256:...`.
    artifact: str
    version: str
    # The stored tensors that differ from the artifact's.
    tensors: frozenset[str]

    @property
    def key(self) -> _Key:
        return self.model, self.artifact

    def on_top_of(self, earlier: "Entry | None") -> "Entry":
        return msgspec.structs.replace(self, tensors=self.tensors | earlier.tensors) if earlier else self


class Ledger:
    def __init__(self, folder: Path, process: Path) -> None:
        """`process` is this one's working folder."""
        self._folder, self._owner = folder, process.name
        self.entries: dict[_Key, Entry] = {}
        with disk_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder / "lock"):
                self._inherit(living(process.parent))
        self._inherited = set(self.entries)

    def write(self, entry: Entry) -> None:
        """To the disk alone, which blocks. It counts here once it is among `entries`."""
        with disk_errors(self._folder):
            self._write(self._owner, entry)

    def forget(self, key: _Key) -> None:
        self.entries.pop(key, None)
        self._path(self._owner, key).unlink(missing_ok=True)
        if key in self._inherited:
            self._inherited.remove(key)
            with locked(self._folder / "lock"):
                self._path(_ENDED, key).unlink(missing_ok=True)

    def _inherit(self, alive: set[str]) -> None:
        left = {path for path in self._folder.glob("*.json") if path.name.partition(".")[0] not in alive}
        # The latest update gives its version to the merged entry.
        for path in sorted(left, key=lambda path: (not path.name.startswith(_ENDED), path.stat().st_mtime_ns)):
            entry = msgspec.json.decode(path.read_bytes(), type=Entry)
            self.entries[entry.key] = entry.on_top_of(self.entries.get(entry.key))
        for entry in self.entries.values():
            left.discard(self._write(_ENDED, entry))
            self._write(self._owner, entry)
        for path in left:
            path.unlink()

    def _write(self, owner: str, entry: Entry) -> Path:
        path = self._path(owner, entry.key)
        partial = path.with_suffix(".partial")
        partial.write_bytes(msgspec.json.encode(entry))
        sync(partial)
        partial.replace(path)
        sync(self._folder)
        return path

    def _path(self, owner: str, key: _Key) -> Path:
        return self._folder / f"{owner}.{hashlib.sha256(msgspec.json.encode(key)).hexdigest()}.json"
