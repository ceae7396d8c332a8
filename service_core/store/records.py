"""Small JSON values that change by compare-and-swap."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Generic, TypeVar

import msgspec

from service_core.errors import DataLoss, FailedPrecondition
from service_core.store.backend import Backend
from service_core.store.references import check_name

T = TypeVar("T")

RECORDS = "records"
PARALLEL_READS = 16
SUFFIX = ".json"


class _Header(msgspec.Struct):
    format_version: int


class _Envelope(_Header):
    value: msgspec.Raw


def record_key(collection: str, key: str) -> str:
    return _path(collection, key) + SUFFIX


def _path(collection: str, key: str) -> str:
    return "/".join([RECORDS, collection, *map(check_name, key.split("/"))])


def check_version(data: bytes, supported: int, subject: str, remedy: str = "") -> None:
    """Refuse JSON whose `format_version` is of a later release."""
    found = decode(data, _Header, subject, remedy).format_version
    if found > supported:
        raise FailedPrecondition(
            "FORMAT_TOO_NEW",
            f"{subject} has format version {found}, and this Enginehouse reads up to version {supported}. "
            "Upgrade Enginehouse.",
        )


def decode(data: bytes, kind: type[T], subject: str, remedy: str = "") -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if str(error).startswith("Object contains unknown field"):
            message = f"{subject} was written by a later Enginehouse: {error}. Upgrade Enginehouse."
            raise FailedPrecondition("FORMAT_TOO_NEW", message) from error
        raise _damaged(subject, error, remedy) from error


def _damaged(subject: str, cause: object, remedy: str) -> DataLoss:
    return DataLoss("RECORD_CORRUPTED", f"{subject} is damaged: {cause}. {remedy}".rstrip())


class Records(Generic[T]):
    """One collection. A key is one or more names joined by `/`."""

    def __init__(self, backend: Backend, collection: str, kind: type[T], version: int = 1, remedy: str = "") -> None:
        """`remedy` tells a user how to mend a damaged record. A value's own `format_version` may be below `version`."""
        self._backend = backend
        self._collection = collection
        self._folder = f"{RECORDS}/{collection}"
        self._kind = kind
        self._version = version
        self._remedy = remedy

    def get(self, key: str) -> T | None:
        path = record_key(self._collection, key)
        return None if (data := self._backend.read(path)) is None else self.decode(path, data)

    def unless_damaged(self, key: str) -> T | None:
        with suppress(DataLoss):
            return self.get(key)
        return None

    def put(self, key: str, value: T) -> None:
        """Write, whatever was there, unless that is of a later format."""
        self.update(key, lambda _: value, over_damage=True)

    def update(self, key: str, change: Callable[[T | None], T | None], over_damage: bool = False) -> T | None:
        """Store and return what `change` makes of the value. None means absent or, with `over_damage`, damaged.

        `change` runs again if another writer got in between, and must not itself update a record. What it
        raises comes through, with nothing written.
        """
        path = record_key(self._collection, key)
        result: T | None = None

        def change_bytes(data: bytes | None) -> bytes | None:
            nonlocal result
            old = None
            with suppress(DataLoss) if over_damage else nullcontext():
                old = None if data is None else self.decode(path, data)
            result = change(old)
            if result is None:
                return None
            version = getattr(result, "format_version", self._version)
            return msgspec.json.encode({"format_version": version, "value": result})

        self._backend.update(path, change_bytes)
        return result

    def delete(self, key: str) -> None:
        """Also a record that cannot be read."""
        self._backend.update(record_key(self._collection, key), lambda _: None)

    def purge(self, key: str) -> None:
        """Delete without a trace, for a key that nobody else can be writing."""
        self._backend.delete(record_key(self._collection, key))

    def groups(self) -> list[str]:
        """The first names of the keys that have several, in order. A group may be empty."""
        return sorted(self._backend.folders(self._folder))

    def versions(self, under: str = "") -> dict[str, str]:
        """The keys below `under`, each with a token that changes with its value. Costs one listing."""
        entries = self._backend.entries(_path(self._collection, under) if under else self._folder)
        return {
            entry.key[len(self._folder) + 1 : -len(SUFFIX)]: entry.version
            for entry in entries
            if entry.key.endswith(SUFFIX) and (entry.size or not self._backend.empty_is_absent)
        }

    def decode(self, path: str, data: bytes) -> T:
        """`path` is where the backend holds the record."""
        subject = f"The store's {path}"
        check_version(data, self._version, subject, self._remedy)
        return decode(bytes(decode(data, _Envelope, subject, self._remedy).value), self._kind, subject, self._remedy)

    def damaged(self, path: str, cause: str) -> DataLoss:
        return _damaged(f"The store's {path}", cause, self._remedy)
