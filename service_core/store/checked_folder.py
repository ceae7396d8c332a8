"""Blobs as files that another process reads. They may be links into the store, so each read is checked anew."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from service_core.errors import DataLoss, ServiceError
from service_core.store.blobs import Blobs
from service_core.store.manifest import File

_READS = 3


class CheckedFolder:
    def __init__(self, blobs: Blobs, files: Sequence[File], folder: Path) -> None:
        """The files have been laid out below `folder`."""
        self.files = files
        self.folder = folder
        self._blobs = blobs
        self._checking = threading.Lock()

    async def read(self, reader: Callable[[], Awaitable[None]]) -> None:
        """Trust what `reader` made of the files only once this has returned. It may be cancelled, and run again.

        Hashing takes about as long as loading, so the two run side by side.
        """
        for _ in range(_READS):
            before = await asyncio.to_thread(self._versions)
            reading = asyncio.ensure_future(reader())
            try:
                await asyncio.to_thread(self._check)
                with suppress(ServiceError):
                    await reading
                # The check replaces a damaged copy, and would miss a write to a part that it had passed.
                if await asyncio.to_thread(self._versions) == before:
                    return reading.result()
            finally:
                reading.cancel()
                await asyncio.gather(reading, return_exceptions=True)
        raise DataLoss("BLOB_CORRUPTED", "The artifact's files keep changing. Something else is writing to the store.")

    def _check(self) -> None:
        with self._checking:
            self._blobs.check(self.files, self.folder)

    def _versions(self) -> dict[str, tuple[int, int, int]]:
        versions = {}
        for file in self.files:
            with suppress(FileNotFoundError):
                status = (self.folder / file.path).stat()
                versions[file.path] = status.st_ino, status.st_size, status.st_mtime_ns
        return versions
