"""Files that arrive as a stream of chunks. What has come of a resumable upload outlives its connection."""

import asyncio
import hashlib
import os
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from enginehouse.files import digest_start
from enginehouse.v1.common_pb2 import FileChunk, ResumableUpload
from service_core.errors import Aborted, InvalidArgument, ResourceExhausted, ServiceError, Unavailable
from service_core.rpc.caller import present_tenant
from service_core.store.files import disk_errors, link_or_copy, locked
from service_core.store.references import check_relative_path
from service_core.store.uploads import file_or_folder

MAX_UPLOAD_FILES = 100_000
KEPT_SECONDS = 24 * 3600
# A call whose client has vanished must give way to the one that resumes it.
STALL_SECONDS = 30


class Incoming:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        """`folder` holds unfinished uploads. The servers of one machine may share it."""
        self._folder = folder
        self._max_bytes = max_bytes
        self._remove_old()

    def received(self, upload_id: str) -> int:
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in self._kept(upload_id).rglob("*") if path.is_file())
        return 0

    @asynccontextmanager
    async def receive(
        self, chunks: AsyncIterator[FileChunk], resumable: ResumableUpload, scratch: Path
    ) -> AsyncIterator[Path]:
        """Gives the empty `scratch` with the files in it, or the file if one came alone.

        Use them inside the block: if the caller goes, or the work is worth another try, the upload is kept.
        """
        if not resumable.id:
            yield file_or_folder(scratch, await self._write(chunks, scratch))
            return
        self._check_size(resumable.size, 0)
        await asyncio.to_thread(self._remove_old)
        kept = self._kept(resumable.id)
        try:
            async with self._turn(kept):
                paths = await self._write(_unless_stalled(chunks), kept)
                # A broken stream can look like one that has ended.
                if (size := await asyncio.to_thread(_link, paths, kept, scratch)) != resumable.size:
                    message = f"{size} bytes came, of an upload of {resumable.size}. Has a file changed meanwhile?"
                    raise Unavailable("UPLOAD_INCOMPLETE", message)
            yield file_or_folder(scratch, paths)
        except ServiceError as error:
            if not isinstance(error, Unavailable):
                await asyncio.to_thread(self._remove, kept)
            raise
        await asyncio.to_thread(self._remove, kept)

    async def _write(self, chunks: AsyncIterator[FileChunk], folder: Path) -> list[str]:
        paths: dict[str, None] = {}
        size = 0
        with disk_errors(folder), ExitStack() as opened:
            async for chunk in chunks:
                if not paths or chunk.path != next(reversed(paths)):
                    if chunk.path in paths:
                        raise _clash(chunk.path)
                    opened.close()
                    file = opened.enter_context(await _open(folder, chunk))
                    paths[chunk.path] = None
                    size += chunk.offset
                elif chunk.offset or chunk.prefix_digest:
                    raise InvalidArgument(
                        "INVALID_UPLOAD", f"Only the first piece of {chunk.path!r} may have an offset."
                    )
                size += len(chunk.data)
                self._check_size(size, len(paths))
                if chunk.data and not file.writable():
                    raise _out_of_step(chunk.path)
                if chunk.data:
                    await asyncio.to_thread(file.write, chunk.data)
        if not paths:
            raise InvalidArgument("EMPTY_UPLOAD", "The upload held no file.")
        return list(paths)

    def _check_size(self, size: int, files: int) -> None:
        if size > self._max_bytes or files > MAX_UPLOAD_FILES:
            raise ResourceExhausted(
                "UPLOAD_TOO_LARGE",
                f"An upload may hold {self._max_bytes} bytes in {MAX_UPLOAD_FILES} files, and this one is larger.",
            )

    def _kept(self, upload_id: str) -> Path:
        return self._folder / "files" / hashlib.sha256(f"{present_tenant()}/{upload_id}".encode()).hexdigest()

    def _lock(self, kept: Path) -> Path:
        # Lock files can never be deleted safely, so uploads share a fixed number of them.
        return self._folder / f"{kept.name[:3]}.lock"

    @asynccontextmanager
    async def _turn(self, kept: Path) -> AsyncIterator[None]:
        with disk_errors(self._folder), ExitStack() as held:
            self._folder.mkdir(parents=True, exist_ok=True)
            while True:
                with suppress(BlockingIOError):
                    held.enter_context(locked(self._lock(kept), wait=False))
                    break
                await asyncio.sleep(0.1)
            kept.mkdir(parents=True, exist_ok=True)
            held.callback(os.utime, kept)
            yield

    def _remove(self, kept: Path) -> None:
        with suppress(OSError), locked(self._lock(kept), wait=False):
            shutil.rmtree(kept)

    def _remove_old(self) -> None:
        for kept in self._folder.glob("files/*"):
            with suppress(FileNotFoundError):
                if time.time() - kept.stat().st_mtime > KEPT_SECONDS:
                    self._remove(kept)


async def _unless_stalled(chunks: AsyncIterator[FileChunk]) -> AsyncIterator[FileChunk]:
    try:
        while (chunk := await asyncio.wait_for(anext(chunks, None), STALL_SECONDS)) is not None:
            yield chunk
    except asyncio.TimeoutError:
        raise Unavailable("UPLOAD_STALLED", f"No piece has come for {STALL_SECONDS} s. Resume the upload.") from None


async def _open(folder: Path, first: FileChunk) -> BinaryIO:
    """A file that has other links may be a blob of the store by now, and is never written to."""
    path = folder / check_relative_path(first.path)
    if not first.offset:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            return path.open("xb")
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise _clash(first.path) from None
    if path.is_file() and 0 < first.offset <= (status := path.stat()).st_size:
        same = await asyncio.to_thread(digest_start, path, first.offset) == first.prefix_digest
        if same and status.st_nlink == 1:
            path.chmod(0o644)
            os.truncate(path, first.offset)
            return path.open("ab")
        if same and first.offset == status.st_size:
            return path.open("rb")
    raise _out_of_step(first.path)


def _link(paths: list[str], kept: Path, scratch: Path) -> int:
    """Returns the files' size."""
    for path in paths:
        (scratch / path).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(kept / path, scratch / path)
    return sum((scratch / path).stat().st_size for path in paths)


def _out_of_step(path: str) -> Aborted:
    return Aborted(
        "UPLOAD_OUT_OF_STEP", f"This server cannot continue {path!r} from there. Send the whole upload again."
    )


def _clash(path: str) -> InvalidArgument:
    return InvalidArgument(
        "INVALID_PATH", f"{path!r} clashes with an earlier file. Send each file once, with its pieces together."
    )
