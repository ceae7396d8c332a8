"""Small JSON values that change by compare-and-swap."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import msgspec

from service_core.errors import DataLoss, FailedPrecondition
from service_core.store.backend import Backend
from service_core.store.references import check_name

T = TypeVar("T")

RECORDS = "records"
PARALLEL_READS = 16
_SUFFIX = ".json"


class _Header(msgspec.Struct):
    format_version: int


class _Envelope(_Header):
    value: msgspec.Raw


def record_key(collection: str, key: str) -> str:
    return _path(collection, key) + _SUFFIX


def _path(collection: str, key: str) -> str:
    return "/".join([RECORDS, collection, *map(check_name, key.split("/"))])


def check_version(data: bytes, supported: int, subject: str) -> None:
    """Refuse JSON whose `format_version` is of a later release."""
    found = decode(data, _Header, subject).format_version
    if found > supported:
        raise FailedPrecondition(
            "FORMAT_TOO_NEW",
            f"{subject} has format version {found}, and this Enginehouse reads up to version {supported}. "
            "Upgrade Enginehouse.",
        )


def decode(data: bytes, kind: type[T], subject: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise DataLoss("RECORD_CORRUPTED", f"{subject} is damaged: {error}.") from error


class Records(Generic[T]):
    """One collection. A key is one or more names joined by `/`."""

    def __init__(self, backend: Backend, collection: str, kind: type[T], version: int = 1) -> None:
        self._backend = backend
        self._collection = collection
        self._folder = f"{RECORDS}/{collection}"
        self._kind = kind
        self._version = version

    def get(self, key: str) -> T | None:
        return self._decode(key, self._backend.read(record_key(self._collection, key)))

    def put(self, key: str, value: T) -> None:
        """Write, whatever was there."""
        self.update(key, lambda _: value)

    def update(self, key: str, change: Callable[[T | None], T | None]) -> T | None:
        """Store and return what `change` makes of the value; None means absent.

        `change` runs again if another writer got in between, and must not itself update a record. What it
        raises comes through, with nothing written.
        """
        result: T | None = None

        def change_bytes(data: bytes | None) -> bytes | None:
            nonlocal result
            result = change(self._decode(key, data))
            if result is None:
                return None
            return msgspec.json.encode({"format_version": self._version, "value": result})

        self._backend.update(record_key(self._collection, key), change_bytes)
        return result

    def delete(self, key: str) -> None:
        self.update(key, lambda _: None)

    def purge(self, key: str) -> None:
        """Delete without a trace, for a key that nobody else can be writing."""
        self._backend.delete(record_key(self._collection, key))

    def versions(self, under: str = "") -> dict[str, str]:
        """The keys below `under`, each with a token that changes with its value. Costs one listing."""
        entries = self._backend.entries(_path(self._collection, under) if under else self._folder)
        return {
            entry.key[len(self._folder) + 1 : -len(_SUFFIX)]: entry.version
            for entry in entries
            if entry.size and entry.key.endswith(_SUFFIX)
        }

    def items(self, under: str = "") -> dict[str, T]:
        keys = list(self.versions(under))
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            values = threads.map(self.get, keys)
        return {key: value for key, value in zip(keys, values, strict=True) if value is not None}

    def _decode(self, key: str, data: bytes | None) -> T | None:
        if data is None:
            return None
        subject = f"The store's {record_key(self._collection, key)}"
        check_version(data, self._version, subject)
        return decode(bytes(decode(data, _Envelope, subject).value), self._kind, subject)
