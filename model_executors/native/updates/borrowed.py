"""The tensors that a trainer lends by CUDA IPC."""

import math
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Annotated

import msgspec
import torch

from enginehouse import cuda_ipc
from model_executors.native.cache.budget import GIB
from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.buffers import check_shape
from model_formats.tensor_files.safetensors_file import DTYPES
from service_core.errors import FailedPrecondition, InvalidArgument

# Of the device's free memory, a copy of lent tensors leaves this much to running steps, or half if that is less.
_SPARE_BYTES = 8 * GIB


class _Loan(msgspec.Struct, forbid_unknown_fields=True):
    dtype: str
    shape: tuple[int, ...]
    handle: Annotated[bytes, msgspec.Meta(min_length=cuda_ipc.HANDLE_BYTES, max_length=cuda_ipc.HANDLE_BYTES)]
    offset: Annotated[int, msgspec.Meta(ge=0)]

    def __post_init__(self) -> None:
        check_shape(self.shape)
        if self.dtype not in DTYPES or self.offset % DTYPES[self.dtype].itemsize or not math.prod(self.shape):
            raise ValueError("a tensor is empty, or has an unknown type or an offset that does not suit it")


class _Index(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(default_factory=dict, name="__metadata__")


def borrowed_tensors(file: memoryview, device: torch.device, held: ExitStack) -> dict[str, LazyTensor]:
    """Those that a sound safetensors file lists in its metadata. They are valid until `held` is closed."""
    try:
        metadata = msgspec.json.decode(file[8 : 8 + int.from_bytes(file[:8], "little")], type=_Index).metadata
        loans = msgspec.json.decode(metadata.get(cuda_ipc.METADATA_KEY, "{}"), type=dict[str, _Loan])
    except msgspec.DecodeError as error:
        raise InvalidArgument("INVALID_STATE_DICT", f"The list of lent tensors cannot be read: {error}.") from None
    if not loans:
        return {}
    if device.type != "cuda":
        raise _unavailable("the model runs on the CPU")
    try:
        allocations = {handle: _borrow(handle, held) for handle in {loan.handle for loan in loans.values()}}
    except (OSError, RuntimeError) as error:
        raise _unavailable(str(error)) from None
    held.callback(torch.cuda.synchronize, device)
    return {name: LazyTensor.of(_tensor(name, loan, allocations[loan.handle])) for name, loan in loans.items()}


def require_room(device: torch.device, size: int) -> None:
    """For a copy of lent tensors. After this refusal, the SDK sends their values."""
    torch.cuda.empty_cache()
    needed, (free, _) = size + min(size, _SPARE_BYTES), torch.cuda.mem_get_info(device)
    if needed > free:
        raise _unavailable(f"it needs {needed / GIB:.1f} GiB of {device}, which has {free / GIB:.1f} GiB free")


def _borrow(handle: bytes, held: ExitStack) -> torch.Tensor:
    address, size = cuda_ipc.borrow(handle)
    held.callback(cuda_ipc.give_back, address)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))


def _tensor(name: str, loan: _Loan, allocation: torch.Tensor) -> torch.Tensor:
    dtype = DTYPES[loan.dtype]
    if (end := loan.offset + math.prod(loan.shape) * dtype.itemsize) > len(allocation):
        raise InvalidArgument("INVALID_STATE_DICT", f"{name} reaches beyond the memory that was lent.")
    return allocation[loan.offset : end].view(dtype).view(loan.shape)


def _unavailable(why: str) -> FailedPrecondition:
    return FailedPrecondition("SHARING_UNAVAILABLE", f"CUDA IPC cannot be used: {why}. Send the tensors' values.")
