"""What a rank asks of its memory in order to sleep, and how the CPU does it."""

import contextlib
import ctypes
import mmap

from msgspec.structs import replace
from torch import Tensor

from model_executors.native.runner.cuda_graphs import Graphs
from model_executors.protocol import Footprint
from service_core.errors import Unimplemented


class Memory:
    """This one is torch's own, which cannot sleep. Call everything inside `Rank.active`."""

    def __init__(self) -> None:
        self._disposable: list[Tensor] = []

    def lasting(self) -> contextlib.AbstractContextManager[None]:
        """What outlives a step is allocated inside this. It must not nest, nor hold a graph's capture."""
        return contextlib.nullcontext()

    def adopt(self, graphs: Graphs | None) -> None:
        """Before any of them is captured."""

    def dispose_of(self, tensor: Tensor) -> None:
        """A sleep need not keep the content of this whole allocation."""
        self._disposable.append(tensor)

    def footprint(self, sized: Footprint, host_tier_bytes: int) -> Footprint:
        """`sized` is what the cache's sizing expects. A sleeper keeps its cache's host tier beside its weights."""
        return replace(sized, host=None)

    def sleep(self) -> None:
        """A `ServiceError` from this or from `wake` leaves the memory as it was."""
        raise Unimplemented("OPTION_UNSUPPORTED", "As it is loaded, this model cannot sleep in host memory.")

    def wake(self) -> None:
        pass

    def close(self) -> None:
        pass


class CpuMemory(Memory):
    """The weights are in host memory already. The rest goes back to the system, until it is next touched."""

    def footprint(self, sized: Footprint, host_tier_bytes: int) -> Footprint:
        return replace(sized, host=(sized.host or 0) + host_tier_bytes)

    def sleep(self) -> None:
        libc = ctypes.CDLL(None)
        for tensor in self._disposable:
            before = -tensor.data_ptr() % mmap.PAGESIZE
            if (pages := (tensor.nbytes - before) // mmap.PAGESIZE) > 0:
                start, size = ctypes.c_void_p(tensor.data_ptr() + before), ctypes.c_size_t(pages * mmap.PAGESIZE)
                libc.madvise(start, size, mmap.MADV_DONTNEED)
