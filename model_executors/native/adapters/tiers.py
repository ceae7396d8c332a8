"""Moves adapters from their files to host memory, and on into device slots, on background threads."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext

import torch

from model_executors.native.adapters.layout import HostAdapter, SlotLayout
from model_executors.native.kernels.batch import Site
from model_executors.native.kernels.lora import LoraBank
from model_executors.native.model.group import Followers
from model_executors.protocol import TensorFile
from service_core.errors import DataLoss

_THREADS = 4


class HostTier:
    """The most recently read adapters, up to a number of bytes."""

    def __init__(self, layout: SlotLayout, budget: int) -> None:
        self._layout = layout
        self._room = budget
        self._adapters: OrderedDict[str, HostAdapter] = OrderedDict()
        self._lock = threading.Lock()

    def digests(self) -> tuple[str, ...]:
        with self._lock:
            return tuple(self._adapters)

    def get(self, file: TensorFile) -> HostAdapter:
        with self._lock:
            if file.digest in self._adapters:
                self._adapters.move_to_end(file.digest)
                return self._adapters[file.digest]
        try:
            with file.reading() as path:
                adapter = self._layout.read(path)
        except OSError as error:
            raise DataLoss("ADAPTER_DAMAGED", f"Adapter {file.digest} cannot be read: {error}") from error
        self._keep(file.digest, adapter)
        return adapter

    def _keep(self, digest: str, adapter: HostAdapter) -> None:
        with self._lock:
            if self._adapters.setdefault(digest, adapter) is adapter:
                self._room -= adapter.nbytes
            while self._room < 0:
                self._room += self._adapters.popitem(last=False)[1].nbytes


class SlotLoader:
    """Only the thread that launches steps calls these methods; none of them waits."""

    def __init__(self, bank: LoraBank, host: HostTier, followers: Followers | None) -> None:
        self._bank, self._host, self._followers = bank, host, followers
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="lora-loader")
        self._device = bank.values.device
        self._stream = torch.cuda.Stream(self._device) if bank.values.is_cuda else None
        self._last_use: dict[int, torch.cuda.Event] = {}
        # Each slot's latest load, which gives the sites that its adapter changes, and the file that it reads.
        self.loads: dict[int, Future[frozenset[Site]]] = {}
        self.files: dict[int, TensorFile] = {}

    def fence(self, slot: int) -> None:
        """The slot's next load waits for the steps that have been launched so far."""
        if self._stream is not None:
            self._last_use[slot] = torch.cuda.Event(blocking=True)
            self._last_use[slot].record(torch.cuda.current_stream(self._device))

    def fill(self, slot: int, file: TensorFile) -> None:
        previous, last_use = self.loads.get(slot), self._last_use.get(slot)
        self.files[slot] = file
        self.loads[slot] = self._pool.submit(self._load, slot, file, previous, last_use)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    @torch.inference_mode()
    def _load(
        self,
        slot: int,
        file: TensorFile,
        previous: Future[frozenset[Site]] | None,
        last_use: torch.cuda.Event | None,
    ) -> frozenset[Site]:
        # An abandoned load may still be writing to this slot.
        if previous is not None:
            wait([previous])
        with self._followers.filling(slot, file) if self._followers else nullcontext():
            return self._copy(slot, self._host.get(file), last_use)

    def _copy(self, slot: int, adapter: HostAdapter, last_use: torch.cuda.Event | None) -> frozenset[Site]:
        if last_use is not None:
            last_use.synchronize()
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            self._bank.values[slot, : len(adapter.values)].copy_(adapter.values)
            self._bank.index[slot].copy_(adapter.index)
        return adapter.sites
