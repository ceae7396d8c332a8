"""CUDA IPC: one process lends device memory to another on its machine.

This calls the driver itself. PyTorch's own handles travel as pickles, and name a file that their receiver writes to.
"""

import ctypes
import functools

HANDLE_BYTES = 64
# In a safetensors file's metadata: JSON that gives each lent tensor's dtype, shape, handle and offset.
METADATA_KEY = "cuda_ipc"
_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


def lend(address: int) -> tuple[bytes, int]:
    """The handle of the allocation that holds `address`, and the offset in it.

    As all of these, it needs the device's context to be current, and raises `OSError`.
    """
    base, handle = _allocation(address)[0], _Handle()
    _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(base))
    return bytes(handle), address - base


def borrow(handle: bytes) -> tuple[int, int]:
    """The allocation's address in this process, and its size."""
    address = ctypes.c_uint64()
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return _allocation(address.value)


def give_back(address: int) -> None:
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(address))


def _allocation(address: int) -> tuple[int, int]:
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    _call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address))
    return base.value, size.value


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_driver(), function)(*arguments):
        raise OSError(f"{function} gave CUDA error {code}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
