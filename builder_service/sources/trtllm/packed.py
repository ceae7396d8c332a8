"""ModelOpt's formats in TensorRT-LLM's checkpoint, which is what a qnemo archive holds."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from builder_service.sources.quantized.matrix import with_formats
from builder_service.sources.quantized.reading import read_modules
from builder_service.sources.quantized.schemes import read_quantization
from model_formats.checkpoint.layout import rank_file
from model_formats.checkpoint.reader import merge_ranks
from model_formats.families.hf_config import HfConfig
from model_formats.nemo.archive import Archive
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import stack_tensors
from model_formats.spec.weight_formats import WeightFormat
from model_formats.tensor_files import LazyTensor
from model_formats.tensor_files.safetensors_file import read_safetensors
from model_formats.trtllm.config import from_config
from model_formats.trtllm.tensor_names import stage_tensors
from service_core.errors import InvalidArgument

Tensors = dict[str, LazyTensor]
_MIXED = "MIXED_PRECISION"
_ALGORITHMS = ("W4A16_AWQ", "NVFP4", "NVFP4_AWQ", _MIXED)
# As ModelOpt names them in Hugging Face's format.
_SUFFIXES = {
    "weights_scaling_factor": "weight_scale",
    "weights_scaling_factor_2": "weight_scale_2",
    "activation_scaling_factor": "input_scale",
    "prequant_scaling_factor": "pre_quant_scale",
}


def in_floats(config: Mapping[str, Any]) -> StackSpec | None:
    """The spec that the checkpoint would have with float weights; None unless it is packed in a way that we read."""
    block = config.get("quantization")
    if not isinstance(block, dict) or block.get("has_zero_point"):
        return None
    partly_fp8 = block.get("quant_algo") == "FP8" and "transformer.layers." in str(block.get("exclude_modules"))
    if block.get("quant_algo") not in _ALGORITHMS and not partly_fp8:
        return None
    try:
        spec = from_config({**config, "quantization": {"kv_cache_quant_algo": block.get("kv_cache_quant_algo")}})
    except InvalidArgument:
        return None
    return None if any(len(info.shape) > 2 for info in stack_tensors(spec).values()) else spec


def merge_packed(floats: StackSpec, config: Mapping[str, Any], archive: Archive) -> tuple[StackSpec, Tensors, Tensors]:
    """The spec with each matrix's format, its whole tensors, and the tensors that have no place in it."""
    mixed = config["quantization"]["quant_algo"] == _MIXED
    quantization = read_quantization(HfConfig(archive.json("quant_cfg.json") if mixed else config["quantization"]))
    formats: dict[str, WeightFormat] = {}

    @cache
    def read(file: str) -> tuple[Tensors, dict[str, WeightFormat]]:
        stored = {}
        for name, tensor in read_safetensors(archive.data(file), archive.describe(file)).items():
            module, _, suffix = name.rpartition(".")
            stored[f"{module}.{_SUFFIXES[suffix]}" if suffix in _SUFFIXES else name] = tensor
        tensors, matrices = read_modules(stored, quantization)
        inner = {module: matrix for module, matrix in matrices.items() if module.startswith("transformer.layers.")}
        tensors |= {f"{module}.{suffix}": part for module in inner for suffix, part in inner[module].parts.items()}
        return tensors, {module: matrix.format for module, matrix in inner.items()}

    for stage in range(floats.sharding.pp):
        own = read(rank_file(floats, stage, 0))[1]
        for stored, parts in stage_tensors(floats, stage).items():
            if stored.endswith(".weight") and (format := own.get(stored.removesuffix(".weight"))):
                formats |= {part.removesuffix(".weight"): format for part in parts}
    spec = with_formats(floats, formats)
    infos = stack_tensors(spec)

    def naming(_: StackSpec, stage: int) -> dict[str, list[str]]:
        names = stage_tensors(floats, stage, implicit_relative=True)
        for stored, parts in list(names.items()):
            modules = [part.removesuffix(".weight") for part in parts]
            for suffix, _info in formats[modules[0]].tensors(infos[parts[0]]) if modules[0] in formats else ():
                names[f"{stored.removesuffix('.weight')}.{suffix}"] = [f"{module}.{suffix}" for module in modules]
        return names

    merged = merge_ranks(spec, lambda file: read(file)[0], naming)
    surplus: Tensors = {}
    for stage in range(spec.sharding.pp):
        known = naming(spec, stage).keys() | stage_tensors(floats, stage).keys()
        surplus |= {name: t for name, t in read(rank_file(spec, stage, 0))[0].items() if name not in known}
    return spec, merged, surplus
