"""The quantize stage: rewrites a converted checkpoint in place.

Int8 and int4 only mark the spec, since each executor packs the float weights for its own kernels. FP8 stores
cast weights, with scales for them, for their inputs and for the KV cache.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

from model_formats.checkpoint.reader import open_stack
from model_formats.checkpoint.spec_file import read_spec, write_stack_spec
from model_formats.checkpoint.writer import stack_bytes, write_stack
from model_formats.spec.stack import ModelSpec, StackSpec
from model_formats.spec.tensors import stack_tensors
from model_formats.spec.weight_formats import FORMATS, FP8_MAX, Float, Mxfp4
from model_formats.tensor_files import LazyTensor
from model_formats.trtllm.config import CONFIG_FILE
from service_core.errors import FailedPrecondition
from service_core.options.build import BuildOptions
from service_core.progress import Progress, Tally, no_progress
from service_core.textfiles import read_json

# The largest magnitude that calibration met, by "encoder" or "decoder" and the name of its scale.
Ranges = Mapping[tuple[str, str], float]

_FP8 = torch.float8_e4m3fn
# Real traffic exceeds a calibration set. Clipping hurts much, and room to spare costs a float format little.
_HEADROOM = 2.0
_SMALLEST_PEAK = 1e-6
# Maps that run as one product, and so share their scales.
_JOINED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "a_proj": "z_proj", "b_proj": "z_proj"}


def needs_quantizing(spec: ModelSpec, options: BuildOptions) -> bool:
    """False also where the source came quantized as asked."""
    return any(_quantized(stack, options) != stack for stack in spec.stacks.values())


def quantize(
    checkpoint: Path, options: BuildOptions, calibrate: Callable[[], Ranges], progress: Progress = no_progress
) -> None:
    """`calibrate` is called at most once, before anything is rewritten."""
    stacks = read_spec(checkpoint).stacks
    targets = {key: _quantized(stack, options) for key, stack in stacks.items()}
    rescaled = [key for key in stacks if stack_tensors(targets[key]) != stack_tensors(stacks[key])]
    ranges = calibrate() if rescaled else {}
    tally = Tally(sum(stack_bytes(targets[key]) for key in rescaled), progress)
    for key, target in targets.items():
        folder = checkpoint / key
        config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}
        if key in rescaled:
            write_stack(folder, target, _fp8_tensors(target, open_stack(folder), ranges), config, tally.advance)
        else:
            write_stack_spec(folder, target, config)


def _quantized(stack: StackSpec, options: BuildOptions) -> StackSpec:
    if stack.weight_formats <= {Float(), Mxfp4()}:
        stack = stack.with_floats_as(FORMATS[options.quantization])
    return stack if stack.fp8_cache else stack.with_kv_cache(options.kv_cache_quantization)


def _fp8_tensors(spec: StackSpec, stored: Mapping[str, LazyTensor], ranges: Ranges) -> dict[str, LazyTensor]:
    sharing: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name in stack_tensors(spec):
        if name not in stored:
            parent, module, kind = name.rsplit(".", 2)
            sharing[parent, _JOINED_WITH.get(module, module), kind].append(f"{parent}.{module}")
    tensors, stack = dict(stored), spec.role
    for (_, _, kind), modules in sharing.items():
        if kind == "weight_scale":
            scale = _scale(modules[0], [_weight_peak(stored[f"{module}.weight"]) for module in modules])
            for name in (f"{module}.weight" for module in modules):
                tensors[name] = _in_fp8(stored[name], scale)
        else:
            scale = _scale(modules[0], [torch.tensor([_HEADROOM * ranges[stack, f"{m}.{kind}"]]) for m in modules])
        tensors |= {f"{module}.{kind}": LazyTensor.of(scale) for module in modules}
    return tensors


def _weight_peak(weight: LazyTensor) -> torch.Tensor:
    """[1], or [experts, 1]."""
    matrices = weight.slices() if weight.ndim > 2 else [weight.read()]
    peaks = [torch.maximum(matrix.amax(), -matrix.amin()) for matrix in matrices]
    return torch.stack(peaks).float().view(*weight.shape[:-2], 1)


def _in_fp8(weight: LazyTensor, scale: torch.Tensor) -> LazyTensor:
    if weight.ndim > 2:
        return LazyTensor.stacked(weight.shape, _FP8, lambda: map(_cast, weight.slices(), scale))
    return weight.map(partial(_cast, scale=scale), dtype=_FP8)


def _scale(module: str, peaks: list[torch.Tensor]) -> torch.Tensor:
    peak = torch.stack(peaks).amax(0)
    if not math.isfinite(peak.max()):
        raise FailedPrecondition(
            "NON_FINITE_ACTIVATIONS",
            f"Calibration met values that are not finite at {module}. If the dtype is float16, build with "
            "dtype=bfloat16; otherwise the weights may be damaged.",
        )
    return peak.clamp(min=_SMALLEST_PEAK) / FP8_MAX


def _cast(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (values / scale[..., None]).clamp_(-FP8_MAX, FP8_MAX).to(_FP8)
