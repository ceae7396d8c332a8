"""Keeps a source's quantized matrices, by turning the family's rules for floats into rules for their parts."""

import dataclasses
from collections.abc import Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from builder_service.sources.base import Source
from builder_service.sources.quantized.matrix import Quantized, QuantizedMatrix, matrix_infos, with_formats
from model_executors.choice import engine_is_optional
from model_formats.adapters.fit import some
from model_formats.families.rules import Rule, Stack, Transform, rule_for
from model_formats.spec.attention import Attention
from model_formats.spec.base import TensorInfo
from model_formats.spec.feed_forward import Experts
from model_formats.spec.tensors import stack_tensors
from model_formats.spec.weight_formats import FP8_MAX, Fp8, Packed, WeightFormat
from model_formats.trtllm.config import exportable
from model_formats.trtllm.tensor_names import stage_tensors
from service_core.options.build import BuildOptions

# The parts of a matrix that belong to its inputs. The others have a row for each output.
_OF_INPUTS = ("group_index", "smoothing_scale", "input_scale")
_KEY_SCALES = ("kv_scale", "k_scale", "k_proj.k_scale", "k_proj.output_scale")
_VALUE_SCALES = ("kv_scale", "v_scale", "v_proj.v_scale", "v_proj.output_scale")
_FLOAT_CACHE = (
    "The cache stays in floats, since the source's FP8 cache scales are missing or cannot be used in this build. "
    'kv_cache_quantization="fp8" calibrates new ones.'
)


def keep_quantized(source: Source, options: BuildOptions, weight_only: bool = False) -> Source:
    """With `weight_only`, neither inputs nor the cache are rounded, so the model equals its expansion to floats."""
    if (quantized := source.quantized) is None:
        return source
    source = _with_matrices(source, quantized, options, weight_only)
    if quantized.has_cache and not (source.decoder.spec.fp8_cache or options.kv_cache_quantization):
        return dataclasses.replace(source, notes=[*source.notes, _FLOAT_CACHE])
    return source


def _with_matrices(source: Source, quantized: Quantized, options: BuildOptions, weight_only: bool) -> Source:
    source = dataclasses.replace(source, ignored=(*source.ignored, *quantized.spare))
    packer, method = _Packer(source, quantized), quantized.method
    as_static, for_engine = options.quantization in ("fp8", "none"), not engine_is_optional(options)
    # TensorRT-LLM has one scale for each product, and so have the options that pack nothing.
    may_round = as_static or for_engine
    if not (weight_only or options.merge_lora or source.encoder) and (as_static or not options.quantization):
        static = packer.static_fp8(source.decoder, may_round)
        if static:
            return packer.source(static, None, "The source's own FP8 scales are kept.")
    cause = next((name for name in ("quantization", "merge_lora") if getattr(options, name)), None)
    if cause or (for_engine and not weight_only):
        why = f"{cause} is set" if cause else "an engine is asked for"
        note = f"The build starts from the source's {method} weights in floats, since {why}."
        return dataclasses.replace(source, notes=[*source.notes, note])
    decoder = packer.packed(source.decoder, weight_only)
    encoder = source.encoder and packer.packed(source.encoder, weight_only)
    if not weight_only:
        decoder = packer.with_cache(decoder, may_round=False)
    return packer.source(decoder, encoder, f"The source's {method} values are kept.")


class _Packer:
    def __init__(self, source: Source, quantized: Quantized) -> None:
        self._source, self._quantized = source, quantized
        # Under names that no tensor of a source has.
        self._parts = {
            f"{module}:{suffix}": part
            for module, matrix in quantized.matrices.items()
            for suffix, part in {**matrix.parts, "tensor_scale": matrix.tensor_scale}.items()
            if part is not None
        } | dict(quantized.cache_scales)
        self._packed: set[str] = set()

    def source(self, decoder: Stack, encoder: Stack | None, note: str) -> Source:
        """The converter wants a use for every tensor, so floats that were replaced go, and only used parts come."""
        used = {name for stack in (decoder, encoder) if stack for name in _sources(stack)}
        replaced = {f"{module}.weight" for module in self._packed} - used
        tensors = {name: tensor for name, tensor in self._source.tensors.items() if name not in replaced}
        tensors |= {name: part for name, part in self._parts.items() if name in used}
        notes = [note]
        if floats := [
            module for module in self._quantized.matrices if f"{module}.weight" in used - self._static(decoder)
        ]:
            notes.append(f"These run in floats, so their values are expanded: {some(floats)}.")
        return dataclasses.replace(
            self._source, decoder=decoder, encoder=encoder, tensors=tensors, notes=[*self._source.notes, *notes]
        )

    def packed(self, stack: Stack, weight_only: bool) -> Stack:
        rules, formats = dict(stack.rules), {}
        for target, info in matrix_infos(stack.spec).items():
            if found := self._pack(stack, target, info):
                format, own_rules = found
                formats[target] = replace(format, inputs=None) if weight_only and isinstance(format, Packed) else format
                rules.update(own_rules)
        return Stack(with_formats(stack.spec, formats), rules, stack.config)

    def _pack(self, stack: Stack, target: str, info: TensorInfo) -> tuple[WeightFormat, dict[str, Rule]] | None:
        """None unless the rule only picks rows of quantized matrices, of one format for all experts."""
        rule = rule_for(stack.rules, f"{target}.weight")
        if len(rule.names) != 1:
            return None
        module = rule.names[0].removesuffix(".weight")
        modules = list(_for_experts(module, info))
        found = [self._quantized.matrices.get(name) for name in modules]
        kinds = {matrix and (matrix.format, matrix.shape) for matrix in found}
        if (matrix := found[0]) is None or len(kinds) > 1 or matrix.shape[1] != info.shape[-1]:
            return None
        if (pick := _row_picker(rule.transform, matrix.shape[0], self._quantized.transposed)) is None:
            return None
        self._packed.update(modules)
        return matrix.format, {
            f"{target}.{suffix}": Rule(f"{module}:{suffix}")
            if suffix in _OF_INPUTS
            else Rule(f"{module}:{suffix}", pick)
            for suffix in matrix.parts
        }

    def static_fp8(self, stack: Stack, may_round: bool) -> Stack | None:
        """In TensorRT-LLM's form, where matrices that it joins share their scales. None if it does not fit."""
        if stack.spec.blocks(Experts) or not exportable(stack.spec):
            return None
        rules, whole = dict(stack.rules), stack.spec.with_weights(Fp8())
        for group in stage_tensors(whole, 0).values():
            if not group[0].endswith(".weight_scale"):
                continue
            weights = {name.rpartition(".")[0]: rule_for(stack.rules, name.removesuffix("_scale")) for name in group}
            modules = [name.removesuffix(".weight") for rule in weights.values() for name in rule.names]
            if not all(_is_static_fp8(self._quantized.matrices.get(module)) for module in modules):
                return None
            scales, inputs = (
                tuple(f"{module}:{part}" for module in modules) for part in ("tensor_scale", "input_scale")
            )
            if not (may_round or (self._equal(scales) and self._equal(inputs))):
                return None
            for target, rule in weights.items():
                rules[f"{target}.weight"] = Rule((*rule.names, *scales), _requantized(rule.transform))
                rules[f"{target}.weight_scale"] = Rule(scales, _largest)
                rules[f"{target}.input_scale"] = Rule(inputs, _largest)
        static = self.with_cache(Stack(whole, rules, stack.config), may_round)
        return static if exportable(static.spec) else None

    def with_cache(self, stack: Stack, may_round: bool) -> Stack:
        """Unchanged if a layer lacks its scales. Unless `may_round`, values keep a scale of their own."""
        stored, spec, rules = self._quantized.cache_scales, stack.spec.with_kv_cache("fp8"), dict(stack.rules)
        mixers = {index: layer.mixer for index, layer in enumerate(spec.layers) if isinstance(layer.mixer, Attention)}
        wanted = [name for name in stack_tensors(spec) if name.endswith(".kv_scale")]
        own = {index: mixer for index, mixer in mixers.items() if mixer.kv_layer is None}
        if not stored or len(own) != len(wanted):
            return stack
        layers = list(spec.layers)
        for index, mixer in own.items():
            target = f"layers.{index}.attention"
            parent = rule_for(self._source.decoder.rules, f"{target}.k_proj.weight").names[0].rsplit(".", 2)[0]
            keys, values = (
                tuple(name for ending in endings if (name := f"{parent}.{ending}") in stored)
                for endings in (_KEY_SCALES, _VALUE_SCALES)
            )
            if not (keys and values):
                return stack
            # Values that are normed, or that other layers read, cannot be rescaled on their way to the cache.
            if may_round or self._equal(keys + values) or mixer.v_norm or len(own) < len(mixers):
                rules[f"{target}.kv_scale"] = Rule(keys + values, _largest)
            else:
                rules |= {f"{target}.kv_scale": Rule(keys, _largest), f"{target}.v_scale": Rule(values, _largest)}
                layers[index] = replace(layers[index], mixer=replace(mixer, value_scale=True))
        return Stack(replace(spec, layers=tuple(layers)), rules, stack.config)

    def _static(self, stack: Stack) -> set[str]:
        """Floats that are read only to be cast back to the FP8 that they came from."""
        return set(self._source.tensors) if Fp8() in stack.spec.weight_formats else set()

    def _equal(self, scales: tuple[str, ...]) -> bool:
        return len({self._parts[name].read().item() for name in scales}) == 1


def _sources(stack: Stack) -> Iterator[str]:
    for name, info in stack_tensors(stack.spec).items():
        for source in rule_for(stack.rules, name).names:
            yield from _for_experts(source, info)


def _for_experts(source: str, info: TensorInfo) -> Iterator[str]:
    return (source.replace("{e}", str(expert)) for expert in range(info.shape[0] if "{e}" in source else 1))


def _row_picker(transform: Transform, rows: int, transposed: bool) -> Transform | None:
    """What `transform` does, for any part with the matrix's rows. None if it does more than pick rows."""
    index = torch.arange(rows, dtype=torch.float64)
    probe = torch.stack([index, index.square() + 0.5], 1)
    try:
        result = transform(probe.T if transposed else probe)
        picked = result[:, 0].long()
        if not torch.equal(probe[picked], result):
            return None
    except (RuntimeError, IndexError, ValueError):
        return None
    return (lambda part: part) if torch.equal(result, probe) else lambda part: part[picked]


def _is_static_fp8(matrix: QuantizedMatrix | None) -> bool:
    if matrix is None or not isinstance(format := matrix.format, Packed):
        return False
    return (format.codes, format.inputs, format.smoothed) == ("fp8", "static", False) and bool(matrix.tensor_scale)


def _largest(*scales: Tensor) -> Tensor:
    return torch.cat(scales).amax(0, keepdim=True)


def _requantized(transform: Transform) -> Transform:
    return lambda weight, *scales: (
        (transform(weight).float() / _largest(*scales)).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    )
