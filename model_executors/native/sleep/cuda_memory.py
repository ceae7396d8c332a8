"""A GPU's memory that can sleep: torch's caching allocator takes the segments of some pools from `Segments`.

What a step allocates outside its graph stays with torch's default pool, which is simply emptied.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace

from model_executors.native.cache.budget import GIB, PROCESS_BYTES, reserved_bytes
from model_executors.native.runner.cuda_graphs import Graphs
from model_executors.native.sleep.memory import Memory
from model_executors.native.sleep.segments import Segments, Span, total_bytes
from model_executors.protocol import Footprint
from service_core.errors import ResourceExhausted
from service_core.hardware.memory import host_memory

if TYPE_CHECKING:
    from model_executors.native.sleep.driver import Driver

log = logging.getLogger(__name__)

# The functions of a `CUDAPluggableAllocator`. Their last arguments are the device and the stream.
ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
# torch holds bare pointers to these, and calls them for as long as any tensor lives.
_immortal: list[object] = []


class CudaMemory(Memory):
    def __init__(self, device: torch.device, driver: Driver) -> None:
        super().__init__()
        self._device = device
        self._segments = Segments(driver)
        self._allocator = _allocator(self._segments)
        self._graph_pools: list[Any] = []
        # The most that the default pool has given back, which steps will ask for again.
        self._working_bytes = 0

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        """The pool ends with the block, since only that frees a load's temporaries. Its tensors live on."""
        pool = torch.cuda.MemPool(self._allocator)
        with torch.cuda.use_mem_pool(pool, self._device):
            yield
        del pool

    def adopt(self, graphs: Graphs | None) -> None:
        if graphs:
            self._graph_pools.append(pool := torch.cuda.MemPool(self._allocator))
            graphs.pool = pool.id

    def footprint(self, sized: Footprint, host_tier_bytes: int) -> Footprint:
        return replace(sized, asleep=PROCESS_BYTES, host=total_bytes(self._kept()) + host_tier_bytes)

    def sleep(self) -> None:
        before = reserved_bytes(self._device)
        torch.cuda.empty_cache()
        self._working_bytes = max(self._working_bytes, before - reserved_bytes(self._device))
        kept = self._kept()
        # Pinning more than there is would end in the kernel's killing a process, not in an error.
        if total_bytes(kept) - self._segments.host_bytes <= host_memory().available:
            with contextlib.suppress(MemoryError):
                return self._segments.sleep(kept)
        raise ResourceExhausted("OUT_OF_MEMORY", f"The host cannot pin {total_bytes(kept) / GIB:.1f} GiB of weights.")

    def wake(self) -> None:
        needed, (free, _) = self._segments.unmapped_bytes + self._working_bytes, torch.cuda.mem_get_info(self._device)
        if needed <= free:
            with contextlib.suppress(MemoryError):
                return self._segments.wake()
        raise ResourceExhausted(
            "OUT_OF_MEMORY",
            f"To wake, the model needs {needed / GIB:.1f} GiB of {self._device}, which has {free / GIB:.1f} GiB free. "
            "Unload another model, or load that with allow_sleep.",
        )

    def close(self) -> None:
        # Not left to the garbage collector: a pool that ends during any graph's capture aborts the process.
        self._graph_pools.clear()
        self._segments.release_host()

    def _kept(self) -> dict[int, list[Span]]:
        """The blocks that tensors hold, with neighbours joined, by segment."""
        disposable = {tensor.untyped_storage().data_ptr() for tensor in self._disposable}
        kept: dict[int, list[Span]] = {}
        for segment in torch.cuda.memory_snapshot():
            if (address := segment["address"]) not in self._segments:
                continue
            spans = kept[address] = []
            for block in segment["blocks"]:
                if block["state"] == "active_allocated" and address not in disposable:
                    start, size = spans.pop() if spans and sum(spans[-1]) == address else (address, 0)
                    spans.append((start, size + block["size"]))
                address += block["size"]
        return kept


def _allocator(segments: Segments) -> Any:
    def allocate(size: int, device: int, stream: int | None) -> int | None:
        """An exception cannot cross into torch, which takes a null pointer for a lack of memory."""
        try:
            return segments.allocate(size)
        except BaseException as error:
            if not isinstance(error, MemoryError):
                log.exception("Memory that can sleep could not be allocated")
            return None

    functions = ALLOCATE(allocate), FREE(lambda address, *_: segments.free(address))
    # `CUDAPluggableAllocator` makes this call with the functions of a compiled library.
    allocator = torch._C._cuda_customAllocator(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))
    _immortal.append((functions, allocator))
    return allocator
