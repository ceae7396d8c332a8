"""CUDA's virtual memory calls and copies, on plain addresses. torch has made the device's context current."""

from typing import Any

import torch
from cuda.bindings import driver as cuda


class Driver:
    """Raises `MemoryError` where the device or the host has no room. Copies are queued on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._properties = cuda.CUmemAllocationProp()
        self._properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = cuda.CUmemAccessDesc()
        self._access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granularity = int(_result(cuda.cuMemGetAllocationGranularity(self._properties, least)))

    def reserve(self, size: int) -> int:
        return int(_result(cuda.cuMemAddressReserve(size, self.granularity, 0, 0)))

    def unreserve(self, address: int, size: int) -> None:
        _result(cuda.cuMemAddressFree(address, size))

    def map(self, address: int, size: int) -> None:
        """Put new memory behind reserved addresses."""
        handle = _result(cuda.cuMemCreate(size, self._properties, 0))
        try:
            _result(cuda.cuMemMap(address, size, 0, handle, 0))
        finally:
            # The mapping holds the memory from here on, so unmapping frees it.
            _result(cuda.cuMemRelease(handle))
        try:
            _result(cuda.cuMemSetAccess(address, size, [self._access], 1))
        except MemoryError:
            self.unmap(address, size)
            raise

    def unmap(self, address: int, size: int) -> None:
        """Unlike `cudaFree`, this does not wait for queued work."""
        _result(cuda.cuMemUnmap(address, size))

    def pin(self, size: int) -> int:
        """torch's own pinned memory would round the size up to a power of two."""
        return int(_result(cuda.cuMemHostAlloc(size, 0)))

    def unpin(self, address: int) -> None:
        _result(cuda.cuMemFreeHost(address))

    def download(self, host: int, address: int, size: int) -> None:
        _result(cuda.cuMemcpyDtoHAsync(host, address, size, self._stream()))

    def upload(self, address: int, host: int, size: int) -> None:
        _result(cuda.cuMemcpyHtoDAsync(address, host, size, self._stream()))

    def zero(self, address: int, size: int) -> None:
        _result(cuda.cuMemsetD8Async(address, 0, size, self._stream()))

    def synchronize(self) -> None:
        """Waits for all streams."""
        _result(cuda.cuCtxSynchronize())

    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self._device).cuda_stream)


def _result(answer: tuple[Any, ...]) -> Any:
    status, *values = answer
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("CUDA is out of memory")
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"A call of CUDA's driver failed: {status!r}")
    return values[0] if values else None
