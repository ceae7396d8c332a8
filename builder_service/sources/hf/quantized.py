"""Checkpoints that are already FP8, as written by llm-compressor, AutoFP8, ModelOpt and transformers.

Static scales with one number per matrix are what TensorRT-LLM runs, so those are kept. Any other FP8 weights are
expanded to floats, from which the build can quantize again.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.registry import unsupported_quantization
from model_formats.families.rules import Rule, Stack, Transform, rule_for
from model_formats.spec.feed_forward import Experts
from model_formats.spec.weight_formats import FP8_MAX, Fp8, Mxfp4
from model_formats.tensor_files import LazyTensor
from model_formats.trtllm.config import exportable
from model_formats.trtllm.tensor_names import stage_tensors
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from service_core.textfiles import read_json

_FP8 = torch.float8_e4m3fn
_PACKED = (torch.int32, torch.int8, torch.uint8)
_SCALES = ("*.weight_scale", "*.weight_scale_inv", "*.input_scale", "*.input_scale_ub", "*.[qkv]_scale", "*.kv_scale")
_CACHE_SCALES = ("kv_scale", "k_scale", "v_scale", "k_proj.k_scale", "v_proj.v_scale")


def read_quantized(
    folder: Path, config: HfConfig, mapped: Mapped, stored: Tensors, options: BuildOptions
) -> tuple[Mapped, Tensors, list[str]]:
    """The family's mapping and the tensors as the converter should see them, and notes for the user."""
    block = _settings(folder, config)
    if Mxfp4() in mapped.decoder.spec.weight_formats:
        return mapped, stored, []
    if block.values and _holds(stored, _PACKED):
        method = block.values.get("quant_method") or block.values.get("quant_algo")
        # Its first configs name no method.
        raise unsupported_quantization(method or "bitsandbytes")
    quantized = {name.removesuffix(".weight") for name, tensor in stored.items() if tensor.dtype == _FP8}
    if not quantized:
        note = "The config describes a quantization, but the weights are plain floats, and are read as such."
        return mapped, stored, [note] if block.values else []
    tile = block.get("weight_block_size", tuple[int, int], (128, 128))
    tensors = {**stored, **{f"{module}.weight": _expanded(module, stored, tile) for module in quantized}}
    mapped = dataclasses.replace(mapped, ignored=(*mapped.ignored, *_SCALES))
    wanted = options.quantization in (None, "fp8") and not options.merge_lora
    if wanted and not mapped.encoder and (kept := _keeping_scales(mapped.decoder, stored)):
        return dataclasses.replace(mapped, decoder=kept), tensors, ["The source's own FP8 scales are kept."]
    return mapped, tensors, ['The FP8 weights are expanded to floats; quantization="fp8" calibrates them anew.']


def is_quantized(folder: Path, stored: Tensors) -> bool:
    """The config alone may describe what the weights once were. MXFP4 does not count: it expands exactly."""
    described = _settings(folder, HfConfig(read_json(folder / "config.json"))).values
    return bool(described) and described.get("quant_method") != "mxfp4" and _holds(stored, (*_PACKED, _FP8))


def _settings(folder: Path, config: HfConfig) -> HfConfig:
    if (folder / "hf_quant_config.json").exists():
        return HfConfig(read_json(folder / "hf_quant_config.json")).section("quantization")
    return config.section("quantization_config")


def _holds(stored: Tensors, dtypes: Sequence[torch.dtype]) -> bool:
    """Older checkpoints keep their attention masks as bytes, under the name `bias`."""
    return any(tensor.dtype in dtypes for name, tensor in stored.items() if not name.endswith(".bias"))


def _expanded(module: str, stored: Tensors, tile: tuple[int, int]) -> LazyTensor:
    """There is one scale for the matrix, for each row, or for each tile."""
    weight = stored.get(f"{module}.weight")
    scale = stored.get(f"{module}.weight_scale") or stored.get(f"{module}.weight_scale_inv")
    if weight is None or scale is None or weight.ndim != 2:
        raise InvalidArgument("MISSING_TENSOR", f"{module} is FP8, but is not a matrix with a weight_scale.")
    rows, columns = weight.shape
    tiled = (-(-rows // tile[0]), -(-columns // tile[1]))
    if scale.shape not in ((), (1,), (1, 1), (rows,), (rows, 1), tiled):
        raise InvalidArgument("UNSUPPORTED_QUANTIZATION", f"{module} has scales of shape {list(scale.shape)}.")

    def expand(values: torch.Tensor) -> torch.Tensor:
        factors = scale.read().float()
        if scale.shape == tiled:
            factors = factors.repeat_interleave(tile[0], 0)[:rows].repeat_interleave(tile[1], 1)[:, :columns]
            return values.float() * factors
        return values.float() * factors.reshape(-1, 1)

    return weight.map(expand, dtype=torch.float32)


def _keeping_scales(stack: Stack, stored: Tensors) -> Stack | None:
    """None unless every linear map in the layers has one weight scale and one input scale."""
    if stack.spec.blocks(Experts) or not exportable(stack.spec):
        return None
    rules = dict(stack.rules)
    whole = stack.spec.with_weights(Fp8())
    for group in stage_tensors(whole, 0).values():
        if not group[0].endswith(".weight_scale"):
            continue
        modules = [name.removesuffix(".weight_scale") for name in group]
        scales = {
            kind: tuple(source for module in modules for source in rule_for(stack.rules, f"{module}.{kind}").names)
            for kind in ("weight_scale", "input_scale")
        }
        if not all(_is_scalar(stored.get(name)) for names in scales.values() for name in names):
            return None
        for module in modules:
            weight = rule_for(stack.rules, f"{module}.weight")
            rules[f"{module}.weight"] = Rule((*weight.names, *scales["weight_scale"]), _requantized(weight.transform))
            rules |= {f"{module}.{kind}": Rule(names, _largest) for kind, names in scales.items()}
    cache = dict(_cache_rules(stack, stored))
    has_cache = all(rule.names for rule in cache.values())
    return Stack(whole.with_kv_cache("fp8" if has_cache else None), rules | cache, stack.config)


def _cache_rules(stack: Stack, stored: Tensors) -> Iterator[tuple[str, Rule]]:
    for layer in range(stack.spec.num_layers):
        attention = rule_for(stack.rules, f"layers.{layer}.attention.k_proj.weight").names[0].rsplit(".", 2)[0]
        names = tuple(name for ending in _CACHE_SCALES if _is_scalar(stored.get(name := f"{attention}.{ending}")))
        yield f"layers.{layer}.attention.kv_scale", Rule(names, _largest)


def _is_scalar(tensor: LazyTensor | None) -> bool:
    return tensor is not None and math.prod(tensor.shape) == 1


def _largest(*scales: torch.Tensor) -> torch.Tensor:
    """Maps that are stored as one matrix share a scale, which must fit them all."""
    return torch.cat([scale.float().reshape(1) for scale in scales]).amax(0, keepdim=True)


def _requantized(transform: Transform) -> Transform:
    return lambda weight, *scales: (transform(weight) / _largest(*scales)).clamp(-FP8_MAX, FP8_MAX).to(_FP8)
