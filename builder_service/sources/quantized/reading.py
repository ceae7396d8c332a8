"""Finds the quantized modules among a source's tensors."""

from collections.abc import Mapping
from pathlib import Path

import torch

from builder_service.sources.quantized import bitsandbytes
from builder_service.sources.quantized.fused import experts_apart, halves
from builder_service.sources.quantized.layouts import read_matrix
from builder_service.sources.quantized.matrix import Quantized, QuantizedMatrix
from builder_service.sources.quantized.module import Module
from builder_service.sources.quantized.schemes import Quantization, read_quantization, read_settings
from model_formats.families.hf_config import HfConfig
from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument

Tensors = Mapping[str, LazyTensor]
_PACKED_NAMES = (".qweight", ".weight_packed", *(f".{state}" for state in bitsandbytes.STATES))
_CACHE_SCALES = (".kv_scale", ".k_scale", ".v_scale", ".k_proj.output_scale", ".v_proj.output_scale")
_EXPONENT = torch.float8_e8m0fnu


def read_quantized(folder: Path, config: HfConfig, stored: Tensors) -> tuple[Tensors, Quantized | None, list[str]]:
    """The tensors as if the model were in floats, what is quantized among them, and notes for the user."""
    settings = read_settings(folder, config)
    if not any(_is_code(name, tensor) or name.endswith(_CACHE_SCALES) for name, tensor in stored.items()):
        note = "The config describes a quantization, but the weights are plain floats, and are read as such."
        return stored, None, [note] if settings.values else []
    quantization = read_quantization(settings)
    if quantization.method == "MXFP4":
        return stored, None, []
    transposed = config.values.get("model_type") == "gpt2"
    apart, joined = experts_apart(_with_float_scales(stored))
    tensors, matrices = read_modules(apart, quantization, transposed)
    for module in joined:
        del tensors[f"{module}.weight"]
        for name, half in halves(module, matrices.pop(module)).items():
            matrices[name], tensors[f"{name}.weight"] = half, half.expanded()
    if quantization.method == "bitsandbytes":
        return tensors, None, ["The bitsandbytes weights are expanded to floats; quantization packs them anew."]
    cache = {name: Module(name.rpartition(".")[0], stored) for name in stored if name.endswith(_CACHE_SCALES)}
    if not (matrices or cache):
        return stored, None, []
    # AutoGPTQ gave every module a bias, of zeros where the model has none.
    biases = [name for module in matrices if (name := f"{module}.bias") in stored and quantization.method == "GPTQ"]
    scales = {} if quantization.cache == "other" else cache
    quantized = Quantized(
        method=quantization.method,
        matrices=matrices,
        cache_scales={name: module.scalar(name.rpartition(".")[2]) for name, module in scales.items()},
        has_cache=bool(cache or quantization.cache),
        transposed=transposed,
        spare=[name for name in biases if not stored[name].read().any()],
    )
    # The cache alone is FP8 here, so scales of queries and of attention's weights have nothing to scale.
    tensors = {
        name: t for name, t in tensors.items() if name not in cache and not name.endswith((".q_scale", ".prob_scale"))
    }
    inputs = {scheme.inputs for scheme in quantization.named.values() if scheme.codes == "mxfp4"}
    return tensors, quantized, ["The MXFP4 weights run as weight-only: inputs are not rounded."] * any(inputs)


def read_modules(
    stored: Tensors, quantization: Quantization, transposed: bool = False
) -> tuple[dict[str, LazyTensor], dict[str, QuantizedMatrix]]:
    """The tensors, with a float `weight` in place of each quantized module's; and those modules."""
    names = dict.fromkeys(filter(None, (_module_of(name, tensor) for name, tensor in stored.items())))
    tensors, matrices = dict(stored), {}
    for name, scheme in quantization.schemes(names).items():
        if scheme is None:
            raise InvalidArgument("INVALID_CONFIG", f"{name} is quantized, but the config gives it no scheme.")
        module = Module(name, stored)
        if scheme.layout == "bitsandbytes":
            weight = bitsandbytes.expanded(module)
        else:
            matrices[name] = read_matrix(module, scheme)
            weight = matrices[name].expanded()
        for taken in module.taken:
            tensors.pop(taken, None)
        tensors[f"{name}.weight"] = weight.transpose() if transposed and name != "lm_head" else weight
    return tensors, matrices


def _with_float_scales(stored: Tensors) -> Tensors:
    """With `scale_fmt` "ue8m0", a scale may be only an exponent, typed as such or as a byte. bfloat16 holds each."""
    return {
        name: tensor.map(lambda bits: bits.view(_EXPONENT).bfloat16(), dtype=torch.bfloat16)
        if name.endswith("_scale_inv") and tensor.dtype in (_EXPONENT, torch.uint8)
        else tensor
        for name, tensor in stored.items()
    }


def _module_of(name: str, tensor: LazyTensor) -> str | None:
    if name.endswith(".weight") and tensor.dtype.itemsize == 1:
        return name.removesuffix(".weight")
    return next((name.removesuffix(ending) for ending in _PACKED_NAMES if name.endswith(ending)), None)


def _is_code(name: str, tensor: LazyTensor) -> bool:
    """Older checkpoints keep their attention masks as bytes, under the name `bias`."""
    small = tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool
    return (small or tensor.dtype in (torch.int32, torch.int16)) and not name.endswith(".bias")
