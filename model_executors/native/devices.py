"""Whether `native` can use this machine's GPU, and if not, why. A GPU can be present and of no use."""

import importlib.util
import os
from typing import Literal, NamedTuple

import torch

from model_executors.native.kernels.weight import has_fp8
from model_formats.spec.stack import ModelSpec
from service_core.errors import FailedPrecondition
from service_core.hardware.machine import visible_gpus

# The kernels need bfloat16 tensor cores.
_LEAST_CAPABILITY = (8, 0)


class DeviceChoice(NamedTuple):
    device: Literal["cpu", "cuda"]
    # Why it is the CPU, as a clause; empty for a GPU.
    reason: str = ""


def pick_device() -> DeviceChoice:
    """What `device=auto` comes to."""
    problem = _cuda_problem() or _card_problem(0)
    return DeviceChoice("cpu", problem) if problem else DeviceChoice("cuda")


def require_cuda() -> None:
    if problem := _cuda_problem():
        raise FailedPrecondition("NO_SUCH_DEVICE", f"device: a GPU is wanted, but {problem}.")


def require_card(index: int) -> None:
    if problem := _card_problem(index):
        raise FailedPrecondition("GPU_TOO_OLD", f"The model cannot run on GPU {index}: {problem}. Use device=cpu.")


def unapplied_quantization(spec: ModelSpec, device: torch.device) -> dict[str, str]:
    """The rounding that an artifact asks for and this device leaves out, by build option."""
    if device.type != "cuda":
        return {}
    stacks, card = spec.stacks.values(), f"the {torch.cuda.get_device_name(device)}"
    rounded = {format.rounds_inputs for stack in stacks for format in stack.weight_formats}
    lacking = ["NVFP4"] * ("nvfp4" in rounded) + ["FP8"] * ("fp8" in rounded and not has_fp8(device))
    unapplied = {}
    if lacking:
        names = " and ".join(lacking)
        unapplied["quantization"] = f"there are no {names} products on {card}, so those weights run as weight-only"
    if not has_fp8(device) and any(stack.fp8_cache for stack in stacks):
        unapplied["kv_cache_quantization"] = f"{card} has no FP8, so the cache is in {spec.decoder.dtype}"
    return unapplied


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


def _card_problem(index: int) -> str | None:
    present = torch.cuda.get_device_capability(index)
    card = f"the {torch.cuda.get_device_name(index)} has compute capability {present[0]}.{present[1]}"
    if present < _LEAST_CAPABILITY:
        return f"{card}, and the kernels need 8.0"
    return None
