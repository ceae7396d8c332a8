"""A size-bounded folder of downloaded objects, shared by the processes of one machine."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from service_core.digests import digest_bytes, hex_of
from service_core.store.backend import Advance
from service_core.store.files import disk_errors, link_or_copy, locked

ReadRange = Callable[[int, int], bytes]

PART_BYTES = 16 << 20
_PARALLEL_PARTS = 8


class DownloadCache:
    """Readers get hard links, so evicting an object never disturbs them.

    Each object has a folder: `data`, and while that is incomplete, `parts` with one flag for each part.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes

    def fetch(self, identity: str, size: int, read: ReadRange, destination: Path, advance: Advance) -> None:
        """Copy out the object, first downloading whatever parts of it are missing."""
        slot = self._slot(identity)
        with disk_errors(self._folder):
            (self._folder / "locks").mkdir(parents=True, exist_ok=True)
            with locked(self._lock(slot)):
                if (slot / "data").exists() and not (slot / "parts").exists():
                    advance(size)
                else:
                    self._evict_down_to(self._max_bytes - size)
                    _download(slot, size, read, advance)
                os.utime(slot)
                link_or_copy(slot / "data", destination)
            self._evict_down_to(self._max_bytes)

    def forget(self, identity: str) -> None:
        slot = self._slot(identity)
        with disk_errors(self._folder), locked(self._lock(slot)):
            _remove(slot)

    def _slot(self, identity: str) -> Path:
        return self._folder / "objects" / hex_of(digest_bytes(identity.encode()))

    def _lock(self, slot: Path) -> Path:
        # Lock files can never be deleted safely, so objects share a fixed number of them.
        return self._folder / "locks" / slot.name[:3]

    def _evict_down_to(self, limit: int) -> None:
        slots = []
        for slot in self._folder.glob("objects/*"):
            with suppress(FileNotFoundError):
                slots.append((slot.stat().st_mtime, (slot / "data").stat().st_size, slot))
        used = sum(size for _, size, _ in slots)
        for _, size, slot in sorted(slots):
            if used <= limit:
                return
            with suppress(BlockingIOError), locked(self._lock(slot), wait=False):
                _remove(slot)
                used -= size


def _remove(slot: Path) -> None:
    # In this order, no crash leaves incomplete data without its flags.
    (slot / "data").unlink(missing_ok=True)
    (slot / "parts").unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        slot.rmdir()


def _download(slot: Path, size: int, read: ReadRange, advance: Advance) -> None:
    slot.mkdir(parents=True, exist_ok=True)
    starts = range(0, size, PART_BYTES)
    if not (slot / "data").exists():
        (slot / "parts").write_bytes(bytes(len(starts)))
        (slot / "data").touch()
    with (slot / "data").open("r+b", buffering=0) as data, (slot / "parts").open("r+b", buffering=0) as parts:
        data.truncate(size)
        present = parts.read()

        def fetch_part(index: int) -> None:
            start, end = starts[index], min(starts[index] + PART_BYTES, size)
            if not present[index]:
                _write_at(data.fileno(), read(start, end), start)
                os.fsync(data.fileno())
                _write_at(parts.fileno(), b"\1", index)
            advance(end - start)

        with ThreadPoolExecutor(_PARALLEL_PARTS) as threads:
            list(threads.map(fetch_part, range(len(starts))))
    (slot / "data").chmod(0o444)
    (slot / "parts").unlink()


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)
