"""Gives a device's memory back and takes it again, with every tensor at its old address, so graphs stay valid."""

import torch

from model_executors.native.placement import Placement
from model_executors.native.sleep.memory import CpuMemory, Memory
from service_core.errors import FailedPrecondition
from service_core.options.load import LoadOptions


def memory_for(device: torch.device, placement: Placement, options: LoadOptions) -> Memory:
    # NCCL may register a graph's buffers with the other ranks, which would go on using the memory given back.
    if len(placement.devices) > 1:
        return Memory()
    if not placement.on_gpu:
        return CpuMemory()
    if not options.may_sleep:
        return Memory()
    try:
        from model_executors.native.sleep.driver import Driver
    except ImportError as error:
        raise FailedPrecondition(
            "OPTION_UNSUPPORTED", f"allow_sleep and idle_seconds need cuda-bindings, as torch 2.10 brings it: {error}."
        ) from None
    from model_executors.native.sleep.cuda_memory import CudaMemory

    return CudaMemory(device, Driver(device))
