"""The operations of a transformer step: `triton` kernels, `llvm` kernels, and `reference` kernels in plain PyTorch."""

from importlib import metadata
from typing import cast

import torch

from model_executors.native.kernels import reference
from model_executors.native.kernels.protocol import Kernels

# A narrower model is a toy, whose steps would not earn back the second that compiling takes.
_LEAST_COMPILED_WIDTH = 256
# As in pyproject.toml. An image may hold an older one for numba, whose LLVM cannot read the kernels.
_OLDEST_LLVMLITE = (0, 45)


def kernels_for(device: torch.device, hidden_size: int = 0) -> Kernels:
    """`hidden_size` is given for a model's layers. Triton and llvmlite are each installed only where they run."""
    if device.type == "cuda":
        from model_executors.native.kernels.triton import dispatch as triton

        return triton
    if uses_llvm(device, hidden_size):
        from model_executors.native.kernels.llvm import dispatch as llvm

        return cast(Kernels, llvm)
    return reference


def uses_llvm(device: torch.device, hidden_size: int) -> bool:
    if device.type != "cpu" or hidden_size < _LEAST_COMPILED_WIDTH:
        return False
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and _has_llvmlite()


def _has_llvmlite() -> bool:
    try:
        return tuple(map(int, metadata.version("llvmlite").split(".")[:2])) >= _OLDEST_LLVMLITE
    except metadata.PackageNotFoundError:
        return False
