"""A GPU in host memory: the driver's calls with their rules, and as much of torch's caching allocator as uses them."""

import contextlib
import ctypes
import itertools
from types import SimpleNamespace

import torch

from model_executors.native.sleep.cuda_memory import ALLOCATE, FREE

GRAIN = 4096


class Driver:
    """Copies happen only at `synchronize`, and memory that is new or unmapped holds garbage."""

    granularity = GRAIN

    def __init__(self, capacity):
        self.capacity, self.host_is_full = capacity, False
        self.reserved, self.mapped, self.pinned, self.queued, self.pins = {}, {}, {}, [], 0

    @property
    def used(self):
        return sum(self.mapped.values())

    def reserve(self, size):
        assert size % GRAIN == 0
        return _buffer(self.reserved, size)

    def unreserve(self, address, size):
        assert address not in self.mapped
        assert len(self.reserved.pop(address)) == size

    def map(self, address, size):
        assert address not in self.mapped
        assert len(self.reserved[address]) == size
        if self.used + size > self.capacity:
            raise MemoryError
        self.mapped[address] = size
        ctypes.memset(address, 0xFF, size)

    def unmap(self, address, size):
        assert not self.queued
        assert self.mapped.pop(address) == size
        ctypes.memset(address, 0xEE, size)

    def pin(self, size):
        if self.host_is_full:
            raise MemoryError
        self.pins += 1
        return _buffer(self.pinned, size)

    def unpin(self, address):
        assert not self.queued
        del self.pinned[address]

    def download(self, host, address, size):
        self._queue(ctypes.memmove, host, address, size, device=address, host=host)

    def upload(self, address, host, size):
        self._queue(ctypes.memmove, address, host, size, device=address, host=host)

    def zero(self, address, size):
        self._queue(ctypes.memset, address, 0, size, device=address)

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()

    def _queue(self, call, target, source, size, device, host=None):
        assert any(start <= device and device + size <= start + length for start, length in self.mapped.items())
        assert not host or any(start <= host and host + size <= start + len(own) for start, own in self.pinned.items())
        self.queued.append(lambda: call(target, source, size))


def _buffer(buffers, size):
    buffer = ctypes.create_string_buffer(size)
    buffers[ctypes.addressof(buffer)] = buffer
    return ctypes.addressof(buffer)


class CachingAllocator:
    """Stands in for `torch.cuda`. It reaches a custom allocator only through its C function pointers."""

    def __init__(self, driver, monkeypatch):
        self.driver, self.pools, self.segments, self.active = driver, {}, [], None
        # What the default pool has cached.
        self.cached = 0
        ids, torch_cuda = itertools.count(1), self

        class MemPool:
            def __init__(self, allocator):
                self.id = (0, next(ids))
                torch_cuda.pools[self.id] = SimpleNamespace(allocator=allocator, ended=False)

            def __del__(self):
                torch_cuda.pools[self.id].ended = True
                torch_cuda.release()

        def custom(allocate, free):
            return SimpleNamespace(allocate=ALLOCATE(allocate), free=FREE(free))

        monkeypatch.setattr(torch._C, "_cuda_customAllocator", custom, raising=False)
        monkeypatch.setattr(torch.cuda, "MemPool", MemPool)
        for name in ("use_mem_pool", "memory_snapshot", "memory_stats_as_nested_dict", "empty_cache", "mem_get_info"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))

    def tensors(self, *sizes, pool=None):
        """Neighbours in one new segment."""
        pool = self.pools[pool or self.active]
        if not (address := pool.allocator.allocate(sum(sizes), 0, None)):
            raise torch.OutOfMemoryError
        blocks = [{"size": size, "state": "active_allocated"} for size in sizes]
        self.segments.append({"address": address, "total_size": sum(sizes), "blocks": blocks, "pool": pool})
        spans = zip(itertools.accumulate(sizes, initial=address), sizes, strict=False)
        return [torch.frombuffer((ctypes.c_char * size).from_address(at), dtype=torch.uint8) for at, size in spans]

    def delete(self, tensor):
        for segment in self.segments:
            starts = itertools.accumulate((block["size"] for block in segment["blocks"]), initial=segment["address"])
            for block, start in zip(segment["blocks"], starts, strict=False):
                if start == tensor.data_ptr():
                    block["state"] = "inactive"

    def release(self):
        """Only a pool that has ended gives back its free segments."""
        for segment in list(self.segments):
            if segment["pool"].ended and all(block["state"] == "inactive" for block in segment["blocks"]):
                self.segments.remove(segment)
                segment["pool"].allocator.free(segment["address"], segment["total_size"], 0, None)

    @contextlib.contextmanager
    def use_mem_pool(self, pool, device):
        assert self.active is None
        self.active = pool.id
        try:
            yield
        finally:
            self.active = None

    def memory_snapshot(self):
        default_pool = {"address": 1, "blocks": [{"size": 512, "state": "active_allocated"}]}
        return [default_pool, *self.segments]

    def memory_stats_as_nested_dict(self, device):
        reserved = self.cached + sum(segment["total_size"] for segment in self.segments)
        return {"reserved_bytes": {"all": {"current": reserved}}}

    def empty_cache(self):
        self.cached = 0
        self.release()

    def mem_get_info(self, device):
        return self.driver.capacity - self.driver.used - self.cached, self.driver.capacity
