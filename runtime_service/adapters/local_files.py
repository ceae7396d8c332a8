"""The bound adapters on this replica's disk. Those that no request pins go when there are too many bytes."""

import asyncio
import itertools
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from model_executors.protocol import TensorFile
from model_formats.adapters.fit import check_fit
from model_formats.adapters.stored import read_header
from runtime_service.adapters.tasks import Bind, Children
from runtime_service.models.instance import ModelInstance
from service_core.digests import digest_file
from service_core.errors import FailedPrecondition
from service_core.store import Store
from service_core.store.checked_folder import CheckedFolder
from service_core.store.files import link_or_copy

_MAX_BYTES = 32 << 30

# The digests of an artifact and of a stored adapter.
Key = tuple[str, str]


@dataclass(eq=False)
class _Entry:
    path: Path
    prepared: "asyncio.Task[TensorFile]"
    size: int
    pins: int = 0


class LocalFiles:
    def __init__(self, store: Store, children: Children, folder: Path, max_bytes: int = _MAX_BYTES) -> None:
        self._store, self._children, self._folder = store, children, folder
        self._room = max_bytes
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self._numbers = itertools.count()
        folder.mkdir(parents=True, exist_ok=True)

    async def pin(
        self, instance: ModelInstance, digest: str, size: int, copy: Path | None = None
    ) -> tuple[TensorFile, Callable[[], None]]:
        """The checked and bound file, and what releases it. `copy` saves fetching the adapter from the store."""
        key = instance.artifact.digest, digest
        known = self._entries.get(key)
        # A worker removes a file that it finds damaged, and one who puts it again may be mending it.
        if known and known.prepared.done() and (copy or not known.path.exists()):
            self._drop(key)
        entry = self._entries.get(key) or self._add(key, instance, size, copy)
        self._entries.move_to_end(key)
        entry.pins += 1
        try:
            file = await asyncio.shield(entry.prepared)
        except BaseException:
            self._release(key, entry)
            raise
        return file, lambda: self._release(key, entry)

    def discard(self, unwanted: Callable[[Key], bool]) -> None:
        """Each of these files goes as soon as its requests have ended."""
        for key in list(filter(unwanted, self._entries)):
            self._drop(key)

    def _add(self, key: Key, instance: ModelInstance, size: int, copy: Path | None) -> _Entry:
        path = self._folder / f"{next(self._numbers)}.safetensors"
        entry = _Entry(path, asyncio.create_task(self._prepare(instance, key[1], path, copy)), size)
        entry.prepared.add_done_callback(lambda _: self._settle(key, entry))
        self._room -= size
        while self._room < 0 and (idle := next((old for old, one in self._entries.items() if not one.pins), None)):
            self._drop(idle)
        self._entries[key] = entry
        return entry

    def _release(self, key: Key, entry: _Entry) -> None:
        entry.pins -= 1
        self._settle(key, entry)

    def _drop(self, key: Key) -> None:
        entry = self._entries.pop(key)
        self._room += entry.size
        self._settle(key, entry)

    def _settle(self, key: Key, entry: _Entry) -> None:
        """Forget a failure, so that the next request tries again, and remove a dropped file that nothing uses."""
        if not entry.prepared.done():
            return
        failed = entry.prepared.cancelled() or entry.prepared.exception()
        if self._entries.get(key) is entry:
            if failed:
                self._drop(key)
        elif not entry.pins:
            entry.path.unlink(missing_ok=True)

    async def _prepare(self, instance: ModelInstance, digest: str, path: Path, copy: Path | None) -> TensorFile:
        # A worker serves one artifact, so there the stored digest identifies the bound content too.
        stored = TensorFile(digest, str(path), checksum=digest)
        if not await asyncio.to_thread(self._fetch, instance, digest, path, copy):
            return stored
        if instance.spec.decoder.random_weights:
            raise FailedPrecondition(
                "NO_BASE_WEIGHTS", "This adapter depends on the base weights, and a random model stores none."
            )
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            base = await asyncio.to_thread(self.base_weights, instance, Path(scratch))
            bound = Path(scratch, "bound")
            task = Bind(stored=stored, checkpoint=str(base.folder / "checkpoint"), output=str(bound))
            await base.read(lambda: self._children.run(task))
            bound.replace(path)
        return TensorFile(digest, str(path), checksum=await asyncio.to_thread(digest_file, path))

    def _fetch(self, instance: ModelInstance, digest: str, path: Path, copy: Path | None) -> bool:
        """Returns whether the file has yet to be bound."""
        if copy:
            link_or_copy(copy, path)
        else:
            self._store.blobs.fetch(digest, path)
        header = read_header(path)
        check_fit(header, instance.spec, instance.artifact.manifest.limits)
        return header.needs_binding(instance.spec)

    def base_weights(self, instance: ModelInstance, scratch: Path) -> CheckedFolder:
        """An engine is served without the checkpoint's weights, so they may have to be fetched."""
        files = instance.artifact.manifest.select(["checkpoint"])
        if not has_base_weights(instance):
            raise FailedPrecondition(
                "NO_BASE_WEIGHTS", "This adapter depends on the base weights, and the artifact has only an engine."
            )
        if set(files) <= set(instance.files.files):
            return instance.files
        self._store.blobs.lay_out(files, scratch)
        return CheckedFolder(self._store.blobs, files, scratch)


def has_base_weights(instance: ModelInstance) -> bool:
    return any(file.path.endswith(".safetensors") for file in instance.artifact.manifest.select(["checkpoint"]))
