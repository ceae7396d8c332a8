"""The operations of a transformer step, as `triton` kernels and as `reference` kernels in plain PyTorch."""

import torch

from model_executors.native.kernels import reference
from model_executors.native.kernels.protocol import Kernels


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return reference
    # Imported late, since an install for the CPU has no Triton.
    from model_executors.native.kernels.triton import dispatch

    return dispatch
