"""Each replica notes in the store what it runs, so that any of them can say whether the pool has converged."""

import asyncio
import contextlib
import logging
import threading
import time

import msgspec

from runtime_service.models.catalog import Models
from runtime_service.models.served import Served, State
from service_core.digests import digest_bytes, hex_of
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.store import Store
from service_core.store.pools import REPLICAS, ModelRecord

log = logging.getLogger(__name__)

_BEAT_SECONDS = 10.0
# A replica that has been silent for this long no longer counts, and much later its note is removed.
_SILENT_SECONDS = 30.0
_ABANDONED_SECONDS = 3600.0
_LEAVE_SECONDS = 2.0


class Standing(msgspec.Struct, frozen=True, kw_only=True):
    """Of one model on one replica."""

    state: State = "loading"
    artifact: str = ""
    canary_artifact: str = ""
    error: Failure | None = None
    # The `goal` of the record that it has caught up with.
    reached: str = ""


class _Note(msgspec.Struct, frozen=True):
    name: str
    time: float
    models: dict[str, Standing]


def goal(record: ModelRecord) -> str:
    return hex_of(digest_bytes(msgspec.json.encode([record.version, record.canary])))


class Replicas:
    def __init__(self, store: Store, models: Models, own_name: str) -> None:
        self._stored = store.records(REPLICAS, _Note)
        self._models = models
        self._name = own_name
        # By its name, so that a restart replaces the note of a process that was killed.
        self._key = f"{models.pool.name}/{hex_of(digest_bytes(own_name.encode()))}"
        self._seen: dict[str, tuple[str, _Note | None]] = {}
        # A write goes on in its thread after `report` is cancelled, and must not bring back the note of one that left.
        self._writing = threading.Lock()
        self._left = False

    async def standings(self, model: str) -> dict[str, Standing]:
        """By each live replica's name."""
        notes = [*await asyncio.to_thread(self._others), self._own()]
        return {note.name: note.models.get(model, Standing()) for note in sorted(notes, key=lambda note: note.name)}

    async def report(self) -> None:
        """Runs until it is cancelled. A replica that cannot write to the store serves all the same."""
        last, warned = _Note("", 0.0, {}), False
        while True:
            changed, note = self._models.changed, self._own()
            if note.models != last.models or note.time - last.time > _BEAT_SECONDS:
                try:
                    await asyncio.to_thread(self._write, note, tidy=not last.time)
                    warned = False
                except (ServiceError, OSError) as error:
                    if not warned:
                        log.warning("Other replicas cannot see this one: %s", error)
                    warned = True
                last = note
            await changed.wait()

    async def leave(self) -> None:
        def remove() -> None:
            with self._writing:
                self._stored.purge(self._key)

        self._left = True
        with contextlib.suppress(ServiceError, OSError, asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(remove), _LEAVE_SECONDS)

    def _own(self) -> _Note:
        return _Note(self._name, time.time(), {served.name: _standing(served) for served in self._models.listed()})

    def _write(self, note: _Note, tidy: bool) -> None:
        with self._writing:
            if self._left:
                return
            self._stored.put(self._key, note)
        for key, other in self._read_all().items() if tidy else ():
            if other is None or note.time - other.time > _ABANDONED_SECONDS:
                self._stored.purge(key)

    def _others(self) -> list[_Note]:
        notes = (note for key, note in self._read_all().items() if note and key != self._key)
        return [note for note in notes if time.time() - note.time < _SILENT_SECONDS]

    def _read_all(self) -> dict[str, _Note | None]:
        known = self._seen
        self._seen = seen = {
            key: known[key]
            if key in known and known[key][0] == version
            else (version, self._stored.unless_damaged(key))
            for key, version in self._stored.versions(self._models.pool.name).items()
        }
        return {key: note for key, (_, note) in seen.items()}


def _standing(served: Served) -> Standing:
    stable, canary, record = served.stable.ready, served.canary.ready, served.record
    return Standing(
        state=served.state,
        artifact=stable.artifact.reference if stable else "",
        canary_artifact=canary.artifact.reference if canary else "",
        error=served.stable.failure or served.canary.failure,
        reached=goal(record) if record and served.converged else "",
    )
