"""Copies between the host and the device that do not wait for the device's queue."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor


def staged(values: NDArray[Any] | Sequence[Any], device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """`values` in host memory from which `device` can fetch them in its own time."""
    tensor = torch.from_numpy(np.asarray(values, dtype=dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any] | Sequence[Any], device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result may be read only after the stream has reached this point."""
    return tensor.to("cpu", non_blocking=True)
