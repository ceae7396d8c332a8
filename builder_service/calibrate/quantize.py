"""The quantize stage: rewrites a converted checkpoint in place.

Int8 and int4 only mark the spec, since each executor packs the float weights for its own kernels. FP8 stores
cast weights, with scales for them, for their inputs and for the KV cache. `int4-gptq` and `fp8-dynamic` are packed.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from builder_service.calibrate.calibration import gptq_prompts
from builder_service.calibrate.gptq_layers import round_layers
from builder_service.sources.quantized.matrix import matrix_infos, with_formats
from model_formats.checkpoint.reader import open_stack
from model_formats.checkpoint.spec_file import read_spec, write_stack_spec
from model_formats.checkpoint.writer import stack_bytes, write_stack
from model_formats.conversion.rounding import by_rows, in_static_fp8, sharing_scales, static_scale
from model_formats.spec.stack import ModelSpec, StackSpec
from model_formats.spec.tensors import matrix_formats, stack_tensors
from model_formats.spec.weight_formats import FORMATS, Float, Mxfp4, Packed
from model_formats.tensor_files import LazyTensor
from model_formats.trtllm.config import CONFIG_FILE
from service_core.options.build import BuildOptions
from service_core.progress import Progress, Tally, no_progress
from service_core.textfiles import read_json

# The largest magnitude that calibration met, by "encoder" or "decoder" and the name of its scale.
Ranges = Mapping[tuple[str, str], float]

# Real traffic exceeds a calibration set. Clipping hurts much, and room to spare costs a float format little.
_HEADROOM = 2.0


def needs_quantizing(spec: ModelSpec, options: BuildOptions) -> bool:
    """False also where the source came quantized as asked."""
    return any(_quantized(stack, options) != stack for stack in spec.stacks.values())


def quantize(
    checkpoint: Path, options: BuildOptions, calibrate: Callable[[], Ranges], progress: Progress = no_progress
) -> None:
    """`calibrate` is called at most once: after weights are packed, and before any are cast to static FP8."""
    spec = read_spec(checkpoint)
    if isinstance(FORMATS[options.quantization], Packed):
        _pack(checkpoint, spec, options, progress)
    stacks = read_spec(checkpoint).stacks
    targets = {key: _quantized(stack, options) for key, stack in stacks.items()}
    rescaled = [key for key in stacks if stack_tensors(targets[key]) != stack_tensors(stacks[key])]
    ranges = calibrate() if rescaled else {}
    tally = Tally(sum(stack_bytes(targets[key]) for key in rescaled), progress)
    for key, target in targets.items():
        folder = checkpoint / key
        if key in rescaled:
            write_stack(
                folder, target, _fp8_tensors(target, open_stack(folder), ranges), _config(folder), tally.advance
            )
        else:
            write_stack_spec(folder, target, _config(folder))


def _config(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}


def _quantized(stack: StackSpec, options: BuildOptions) -> StackSpec:
    stack = _with_weights(stack, options)
    return stack if stack.fp8_cache else stack.with_kv_cache(options.kv_cache_quantization)


def _with_weights(stack: StackSpec, options: BuildOptions) -> StackSpec:
    if not stack.weight_formats <= {Float(), Mxfp4()}:
        return stack
    format = FORMATS[options.quantization]
    # A byte holds two 4-bit codes of one row.
    odd = [
        name for name, info in matrix_infos(stack).items() if info.shape[-1] % 2 and options.quantization == "int4-gptq"
    ]
    return with_formats(stack.with_floats_as(format), dict.fromkeys(odd, Float()))


def _pack(checkpoint: Path, spec: ModelSpec, options: BuildOptions, progress: Progress) -> None:
    targets = {key: _with_weights(stack, options) for key, stack in spec.stacks.items()}
    if targets == spec.stacks:
        return
    with tempfile.TemporaryDirectory(dir=checkpoint.parent.parent) as scratch:
        rounded = {}
        if options.quantization == "int4-gptq":
            prompts = gptq_prompts(checkpoint.parent, spec, options.calibration_prompts)
            rounded = round_layers(checkpoint, spec, targets, prompts, Path(scratch), progress)
        tally = Tally(sum(map(stack_bytes, targets.values())), progress)
        for key, target in targets.items():
            stored = open_stack(checkpoint / key)
            packed = rounded[key] if rounded else _by_rows(target, stored)
            write_stack(checkpoint / key, target, stored | packed, _config(checkpoint / key), tally.advance)


def _by_rows(spec: StackSpec, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    packed: dict[str, LazyTensor] = {}
    for name, format in matrix_formats(spec).items():
        if isinstance(format, Packed):
            packed |= by_rows(name, stored[f"{name}.weight"], format)
    return packed


def _fp8_tensors(spec: StackSpec, stored: Mapping[str, LazyTensor], ranges: Ranges) -> dict[str, LazyTensor]:
    lacking: dict[str, list[str]] = defaultdict(list)
    for name in stack_tensors(spec):
        if name not in stored:
            module, _, kind = name.rpartition(".")
            lacking[kind].append(module)
    tensors = dict(stored)
    for kind, modules in ((kind, group) for kind, names in lacking.items() for group in sharing_scales(names)):
        if kind == "weight_scale":
            tensors |= in_static_fp8({module: stored[f"{module}.weight"] for module in modules})
        else:
            peaks = [torch.tensor([_HEADROOM * ranges[spec.role, f"{module}.{kind}"]]) for module in modules]
            tensors |= dict.fromkeys((f"{m}.{kind}" for m in modules), LazyTensor.of(static_scale(modules[0], peaks)))
    return tensors
