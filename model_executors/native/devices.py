"""Whether `native` can use this machine's GPU, and if not, why. A GPU can be present and of no use."""

import importlib.util
import os
from typing import Literal, NamedTuple

import torch

from model_formats.spec.stack import ModelSpec
from model_formats.spec.weight_formats import Fp8
from service_core.errors import FailedPrecondition
from service_core.hardware.machine import visible_gpus

# The kernels need bfloat16 tensor cores, and FP8 ones for FP8.
_LEAST_CAPABILITY = (8, 0)
_FP8_CAPABILITY = (8, 9)


class DeviceChoice(NamedTuple):
    device: Literal["cpu", "cuda"]
    # Why it is the CPU, as a clause; empty for a GPU.
    reason: str = ""


def pick_device(spec: ModelSpec | None = None) -> DeviceChoice:
    """What `device=auto` comes to for this model, or without one, for a model that is not quantized."""
    problem = _cuda_problem() or _card_problem(spec, 0)
    return DeviceChoice("cpu", problem) if problem else DeviceChoice("cuda")


def require_cuda() -> None:
    if problem := _cuda_problem():
        raise FailedPrecondition("NO_SUCH_DEVICE", f"device: a GPU is wanted, but {problem}.")


def require_card(spec: ModelSpec, index: int) -> None:
    if problem := _card_problem(spec, index):
        raise FailedPrecondition("GPU_TOO_OLD", f"The model cannot run on GPU {index}: {problem}. Use device=cpu.")


def _cuda_problem() -> str | None:
    if not torch.version.cuda:
        return f"this build of torch ({torch.__version__}) has no CUDA"
    try:
        # `device_count` asks NVML, which also counts GPUs whose driver is too old.
        torch.cuda.init()
    except RuntimeError as error:
        return _why_cuda_fails(error)
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    return None


def _why_cuda_fails(error: RuntimeError) -> str:
    said = str(error).strip().partition("\n")[0].partition(" Please ")[0].rstrip(".")
    if gpus := visible_gpus():
        return f"torch, built for CUDA {torch.version.cuda}, cannot use the {gpus[0].name}: {said}"
    if (selection := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"no NVIDIA GPU is visible with CUDA_VISIBLE_DEVICES={selection!r} ({said})"
    return f"no NVIDIA GPU is visible ({said}; in a container, libcuda.so.1 must be on the library path)"


def _card_problem(spec: ModelSpec | None, index: int) -> str | None:
    present = torch.cuda.get_device_capability(index)
    card = f"the {torch.cuda.get_device_name(index)} has compute capability {present[0]}.{present[1]}"
    if present < _LEAST_CAPABILITY:
        return f"{card}, and the kernels need 8.0"
    if spec and _uses_fp8(spec) and present < _FP8_CAPABILITY:
        return f"{card}, and FP8 needs 8.9 (int8 runs on it)"
    return None


def _uses_fp8(spec: ModelSpec) -> bool:
    return any(stack.fp8_cache or Fp8() in stack.weight_formats for stack in spec.stacks.values())
