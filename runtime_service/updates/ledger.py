"""Which models this replica has updated. That outlives the weights themselves, so their loss is never silent."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from service_core.store.files import disk_errors, sync


class Entry(msgspec.Struct, frozen=True):
    model: str
    # What the updates were made to, as `name@sha256:...`.
    artifact: str
    version: str
    # The stored tensors that differ from the artifact's.
    tensors: frozenset[str]


class Ledger:
    def __init__(self, folder: Path, process: Path) -> None:
        """`process` is this one's working folder. The entries of those beside it that have ended become its own."""
        self._folder, self._owner = folder, process.name
        self.entries: dict[str, Entry] = {}
        for path in sorted(folder.glob("*.json")):
            if not (process.parent / path.name.partition(".")[0]).exists():
                # Another process that starts may take it first.
                with suppress(FileNotFoundError):
                    entry = msgspec.json.decode(path.read_bytes(), type=Entry)
                    path.replace(self._path(entry.model))
                    self.entries[entry.model] = entry

    def write(self, entry: Entry) -> None:
        """To the disk alone, which blocks. It counts here once it is among `entries`."""
        with disk_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = self._path(entry.model).with_suffix(".partial")
            partial.write_bytes(msgspec.json.encode(entry))
            sync(partial)
            partial.replace(self._path(entry.model))
            sync(self._folder)

    def forget(self, model: str) -> None:
        self.entries.pop(model, None)
        self._path(model).unlink(missing_ok=True)

    def _path(self, model: str) -> Path:
        return self._folder / f"{self._owner}.{hashlib.sha256(model.encode()).hexdigest()}.json"
