"""What all Triton kernels share: overlapped launches, and the cast of a result."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from model_executors.native.kernels.weight import FP8
from model_formats.spec.weight_formats import FP8_MAX

_FP8_MAX = tl.constexpr(FP8_MAX)
# Gluon's interface still changes, so it is only used with the versions that are known to compile our kernel.
HAS_GLUON = (3, 6) <= tuple(map(int, triton.__version__.split(".")[:2])) <= (3, 9)


@cache
def overlap(device: torch.device) -> dict[str, Any]:
    """Launch arguments. From Hopper on, a kernel starts while the one before it still runs."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@cache
def is_hopper(device: torch.device) -> bool:
    """Kernels that use its TMA are sized for its shared memory."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


@cache
def multiprocessors(device: torch.device) -> int:
    """Triton's interpreter has none, and runs its programs in turn."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Every program calls this before it touches anything but weights, and before it returns."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


def warps_for(block: int) -> int:
    """For a program that holds so many numbers at once."""
    return min(max(block // 512, 1), 16)


def new_result(like: Tensor, width: int, fp8_scale: float | None) -> Tensor:
    return like.new_empty(len(like), width, dtype=like.dtype if fp8_scale is None else FP8)


def inverse(fp8_scale: float | None) -> float:
    return 1.0 if fp8_scale is None else 1 / fp8_scale


@triton.jit
def narrow(value, pointer, inverse_scale):
    return narrow_to(value, pointer.dtype.element_ty, inverse_scale)


@triton.jit
def narrow_to(value, dtype: tl.constexpr, inverse_scale):
    """A float32 value in `dtype`; scaled and saturated if that is FP8."""
    if dtype == tl.float8e4nv:
        value = tl.clamp(value * inverse_scale, -_FP8_MAX, _FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    return value.to(dtype)
