"""What the store needs from a folder or a bucket."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

Advance = Callable[[int], None]


class Entry(NamedTuple):
    key: str
    size: int
    # Seconds since the epoch.
    modified: float
    # Changes when the content does.
    version: str


class Backend(Protocol):
    """Every write is atomic and durable. A fault is a `ServiceError`."""

    # Whether an empty entry is what `update` leaves of a value that it removed. If not, it is damage.
    empty_is_absent: bool

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, data: bytes) -> None: ...

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        """Replace the value by what `change` makes of it, with no write in between. None means absent."""

    def delete(self, key: str) -> None:
        """Remove a key for good, if present. Never mix this with `update` on a key that others update."""

    def stat(self, key: str) -> Entry | None: ...

    def entries(self, prefix: str) -> list[Entry]:
        """Everything below the folder `prefix`, ordered by key."""

    def folders(self, prefix: str) -> list[str]:
        """The names of the folders directly in the folder `prefix`."""

    def upload(self, key: str, path: Path) -> None:
        """Store a file that nobody will change again: it may be linked rather than copied."""

    def download(self, entry: Entry, destination: Path, advance: Advance) -> None:
        """Make `destination` a file with the entry's content, which its reader must not change."""

    def forget(self, entry: Entry) -> None:
        """Drop any local copy, so that the next download reads the original."""

    def tidy(self, before: float) -> None:
        """Remove what writers that crashed before this time left behind."""
