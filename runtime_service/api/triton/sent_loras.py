"""LoRA adapters that come inside a call. Each is put under its `lora_task_id`, which later calls may give alone."""

import asyncio
import hashlib
import weakref
from pathlib import Path

import numpy as np

from model_formats.adapters.files import PACKED_CONFIG, PACKED_WEIGHTS
from model_formats.adapters.fit import require_lora
from runtime_service.adapters.registry import AdapterRegistry
from runtime_service.api.triton.rows import Row
from runtime_service.api.triton.tensors import Array, bad_tensor
from runtime_service.models.catalog import Models
from service_core.errors import PermissionDenied
from service_core.rpc.caller import caller
from service_core.store.pools import adapter_key

_TENSORS = {"lora_weights": PACKED_WEIGHTS, "lora_config": PACKED_CONFIG}
_REMEMBERED = 4096


class SentLoras:
    def __init__(self, models: Models, registry: AdapterRegistry) -> None:
        self._models = models
        self._registry = registry
        self._locks: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = weakref.WeakValueDictionary()
        # Many clients send the tensors with every call. This maps their hash to the stored adapter's digest.
        self._digests: dict[bytes, str] = {}

    async def references(self, model: str, rows: list[Row]) -> list[str]:
        """What each prompt gives as its `lora`."""
        keys = [(str(row.one("lora_task_id", "")), _place(row)) for row in rows]
        found: dict[tuple[str, int | None], str] = {}
        for name, place in dict.fromkeys(keys):
            # A call with the id alone also waits here, for the tensors that an earlier one brought.
            async with self._locks.setdefault((model, adapter_key(name, caller().tenant)), asyncio.Lock()):
                if place is None:
                    found[name, place] = name
                else:
                    _require_role()
                    arrays = {file: _tables(rows[0].arrays[tensor])[place] for tensor, file in _TENSORS.items()}
                    found[name, place] = f"{name}@{await self._put(model, name, arrays)}"
        return [found[key] for key in keys]

    async def _put(self, model: str, name: str, arrays: dict[str, Array]) -> str:
        fingerprint = await asyncio.to_thread(_fingerprint, arrays)
        record, key = (await self._models.find(model)).record, adapter_key(name, caller().tenant)
        if record and key in record.adapters and record.adapters[key].digest == self._digests.get(fingerprint):
            return record.adapters[key].digest
        with self._registry.scratch() as folder:
            for file, array in arrays.items():
                await asyncio.to_thread(np.save, Path(folder, file), array)
            instance = await self._models.latest(model)
            require_lora(instance.artifact.manifest.limits)
            digest = (await self._registry.put(model, instance, "lora", key, Path(folder), "", {})).digest
        if len(self._digests) >= _REMEMBERED:
            del self._digests[next(iter(self._digests))]
        self._digests[fingerprint] = digest
        return digest


def _require_role() -> None:
    try:
        caller().require("adapt")
    except PermissionDenied as error:
        raise PermissionDenied(error.reason, f"`lora_weights` puts an adapter. {error.message}") from None


def _place(row: Row) -> int | None:
    """Which of the call's adapters is this prompt's, if it brings any."""
    given = [name for name in _TENSORS if name in row.arrays]
    if not given:
        return None
    if len(given) < len(_TENSORS) or "lora_task_id" not in row.arrays:
        raise bad_tensor(given[0], "is one of three that go together: `lora_task_id`, `lora_weights`, `lora_config`")
    count = len(_tables(row.arrays["lora_weights"]))
    for name in given:
        tables = _tables(row.arrays[name])
        if tables.ndim != 3 or len(tables) != count or count not in (1, row.count):
            raise bad_tensor(name, "must have the shape [prompts, modules, values]")
    return row.index % count


def _tables(array: Array) -> Array:
    return array if array.ndim >= 3 else array[None]


def _fingerprint(arrays: dict[str, Array]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
