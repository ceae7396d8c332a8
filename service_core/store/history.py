"""Earlier versions of a model and of its adapters. Garbage collection spares them, as it does all that a record names.

They are kept beside the model's record, which release 0.1 can therefore still read.
"""

import logging
from datetime import datetime, timezone

import msgspec
from msgspec.structs import replace

from service_core.errors import ServiceError
from service_core.options.load import LoadOptions
from service_core.store import Store
from service_core.store.pools import AdapterRecord, ModelRecord, Version

log = logging.getLogger(__name__)


class ModelVersion(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    artifact: str
    options: LoadOptions
    # None if a replica that keeps no history loaded it.
    load_time: datetime | None = None


class _Past(msgspec.Struct, frozen=True, kw_only=True):
    """Oldest first. The model's list ends with its present version, and an adapter's just before that."""

    model: list[ModelVersion] = []
    adapters: dict[str, list[AdapterRecord]] = {}


class History:
    """Every call blocks."""

    def __init__(self, store: Store, pool: str, kept: int) -> None:
        """`kept` counts the versions before the present one."""
        self._stored = store.records("history", _Past, remedy="The model's next change starts it afresh.")
        self._pool = pool
        self._kept = kept

    def of_model(self, model: str, record: ModelRecord) -> list[ModelVersion]:
        """Newest first, as are an adapter's."""
        return _up_to(record, self._read(model).model)[::-1]

    def of_adapters(self, model: str, record: ModelRecord) -> dict[str, list[AdapterRecord]]:
        past = self._read(model).adapters
        return {
            key: [present, *(one for one in reversed(past.get(key, [])) if one.version < present.version)]
            for key, present in record.adapters.items()
        }

    def note(self, model: str, old: ModelRecord | None, new: ModelRecord | None) -> None:
        """Follow a change of the model's record. That stands, even if this fails."""
        old, new = old or ModelRecord(), new or ModelRecord()
        gone = {key for key in old.adapters if key not in new.adapters}
        replaced = {key: one for key, one in old.adapters.items() if new.adapters.get(key, one).digest != one.digest}
        if old.version == new.version and not gone and not replaced:
            return

        def change(past: _Past | None) -> _Past | None:
            past = past or _Past()
            adapters = {key: versions for key, versions in past.adapters.items() if key not in gone}
            for key, one in replaced.items():
                versions = sorted([*adapters.get(key, []), one], key=lambda each: each.version)
                adapters[key] = versions[max(len(versions) - self._kept, 0) :]
            loads = past.model if new.artifact else []
            if new.artifact and old.version != new.version:
                loads = _up_to(new, _up_to(old, loads) if old.artifact else [])
                loads[-1] = replace(loads[-1], load_time=datetime.now(timezone.utc))
            return _Past(model=loads[-self._kept - 1 :], adapters=adapters) if loads or adapters else None

        try:
            self._stored.update(f"{self._pool}/{model}", change, over_damage=True)
        except ServiceError as error:
            log.error("The history lacks a change: %s", error, extra={"model": model})

    def _read(self, model: str) -> _Past:
        return self._stored.get(f"{self._pool}/{model}") or _Past()


def _up_to(record: ModelRecord, known: list[ModelVersion]) -> list[ModelVersion]:
    """Adds what the record tells of and the history has not seen."""
    versions = list(known)
    earlier = [Version(record.previous_artifact, record.previous_options)] if record.previous_artifact else []
    for one in [*([] if known else earlier), record.version]:
        if not versions or Version(versions[-1].artifact, versions[-1].options) != one:
            number = versions[-1].version + 1 if versions else 1
            versions.append(ModelVersion(version=number, artifact=one.artifact, options=one.options))
    return versions
