"""Remembers the digests of source files, so that an unchanged source is not read again."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from service_core.digests import DIGEST, digest_bytes, hex_of

# Some file systems keep whole seconds, so a file this young can change again without its times changing.
_SETTLING_SECONDS = 2


def fingerprint(path: Path) -> str | None:
    """Changes whenever the file does, even if its size and modification time are put back."""
    status = path.stat()
    if time.time() - status.st_ctime < _SETTLING_SECONDS:
        return None
    return f"{path.resolve()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class KnownDigests:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, identity: str | None, compute: Callable[[], str]) -> str:
        if identity is None:
            return compute()
        note = self._folder / hex_of(digest_bytes(identity.encode(errors="surrogateescape")))
        with suppress(OSError):
            if DIGEST.fullmatch(digest := note.read_text(errors="replace")):
                return digest
        digest = compute()
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
        return digest
