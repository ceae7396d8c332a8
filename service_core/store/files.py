"""Local file operations that the backends share."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from service_core.errors import ResourceExhausted, ServiceError, Unavailable

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def disk_full(error: Exception) -> ServiceError | None:
    if not isinstance(error, OSError) or error.errno not in _FULL:
        return None
    where = f" at {error.filename}" if error.filename else ""
    return ResourceExhausted("DISK_FULL", f"No room on the disk{where} ({error.strerror}). Free some and try again.")


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_full(error) or Unavailable("STORE_UNAVAILABLE", f"Cannot use {folder}: {error}.") from error


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Exclude other threads and processes; the lock ends with its holder. Raises `BlockingIOError` if not to wait."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def link_or_copy(source: Path, destination: Path) -> None:
    destination.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), destination)
    except OSError:
        shutil.copyfile(source, destination)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
