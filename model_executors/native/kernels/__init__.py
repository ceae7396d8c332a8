"""The operations of a transformer step, as Triton kernels (`fused`) and as their plain PyTorch `twins`."""

import torch

from model_executors.native.kernels import reference as twins
from model_executors.native.kernels.protocol import Kernels


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return twins
    # Imported late, since an install for the CPU has no Triton.
    from model_executors.native.kernels.triton import dispatch as fused

    return fused
