"""A folder for one process, beside those of other replicas that share the home."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from service_core.store.files import disk_errors, locked


@contextlib.contextmanager
def own_scratch(parent: Path) -> Iterator[Path]:
    """Also removes the folders of processes that were killed; a live one holds its folder's lock."""
    with contextlib.ExitStack() as stack:
        with disk_errors(parent):
            parent.mkdir(parents=True, exist_ok=True)
            with locked(parent / "lock"):
                for lock in parent.glob("*/lock"):
                    with contextlib.suppress(OSError), locked(lock, wait=False):
                        shutil.rmtree(lock.parent)
                folder = Path(tempfile.mkdtemp(prefix="replica-", dir=parent))
                stack.enter_context(locked(folder / "lock"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder
