"""Each process's working folder. Its lock tells the others on this machine whether the process lives."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from service_core.store.files import disk_errors, locked

_LOCK = "lock"


@contextmanager
def own_folder(parent: Path) -> Iterator[Path]:
    """The folder's name identifies this process."""
    folder = parent / uuid.uuid4().hex
    with ExitStack() as stack:
        with disk_errors(parent):
            parent.mkdir(parents=True, exist_ok=True)
            with locked(parent / _LOCK):
                folder.mkdir()
                stack.enter_context(locked(folder / _LOCK))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def remove_abandoned(parent: Path) -> list[str]:
    """Remove the folders of processes that have died, and return their names."""
    dead = [name for name, alive in _survey(parent).items() if not alive]
    for name in dead:
        shutil.rmtree(parent / name, ignore_errors=True)
    return dead


def living(parent: Path) -> set[str]:
    """The names of the folders whose processes still run."""
    return {name for name, alive in _survey(parent).items() if alive}


def _survey(parent: Path) -> dict[str, bool]:
    """Whether each folder's process lives."""
    alive = {}
    with disk_errors(parent), locked(parent / _LOCK):
        for folder in filter(Path.is_dir, parent.iterdir()):
            try:
                with suppress(FileNotFoundError), locked(folder / _LOCK, wait=False):
                    alive[folder.name] = False
            except BlockingIOError:
                alive[folder.name] = True
    return alive
