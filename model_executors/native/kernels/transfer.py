"""Copies between the host and the device. Those of a step do not wait for the device's queue."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

# Weights of this size or more reach a GPU through pinned memory, in pieces of about this size.
PINNED_PIECE_BYTES = 16 << 20


def staged(values: NDArray[Any] | Sequence[Any], device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """`values` in host memory from which `device` can fetch them in its own time."""
    tensor = torch.from_numpy(np.asarray(values, dtype=dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any] | Sequence[Any], device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result may be read only after the stream has reached this point."""
    return tensor.to("cpu", non_blocking=True)


def copy_weights(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, where the driver would read a mapped file on one core.

    Here all cores read a piece, while the piece before it goes to the device.
    """
    if not (target.is_cuda and source.is_cpu) or source.nbytes < PINNED_PIECE_BYTES:
        return target.copy_(source)
    rows = max(1, PINNED_PIECE_BYTES * len(source) // source.nbytes)
    for place, piece in zip(target.split(rows), source.split(rows), strict=True):
        place.copy_(torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True).copy_(piece), non_blocking=True)
    # Pinned memory is reused only once the device has read it.
    torch.cuda.current_stream(target.device).synchronize()
    return target
