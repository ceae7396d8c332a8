"""What a checkpoint's config says of its quantization. Which modules stayed in floats, their tensors show."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from model_formats.families.hf_config import HfConfig
from model_formats.spec.weight_formats import MXFP4_GROUP, NVFP4_GROUP, Codes
from service_core.errors import InvalidArgument
from service_core.processes.bounded import call_bounded
from service_core.textfiles import read_json

# The first tools kept their settings beside config.json, and ModelOpt still does.
SETTINGS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
# Part of the name of some tensor of every packed format.
_PACKED_MARKS = ("qweight", "codes", "weight_scale", ".scales", "._scale", "packed", "W_q", "trellis", "quant")
_INPUT_GROUPS = (32, 64, 128)
_MATCHING_SECONDS = 20
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_Group = Annotated[int, msgspec.Meta(ge=-1, le=2**24)]


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How one module is quantized."""

    # Whose tensors these are.
    layout: Literal["fp8", "compressed-tensors", "gptq", "gptq_v2", "awq", "modelopt", "bitsandbytes"]
    codes: Codes | Literal["mxfp4"]
    # The rows and the columns that share a scale; None for all.
    rows: int | None = 1
    group: int | None = None
    zero_points: bool = False
    # GPTQ stores zero points even where all of them are the middle of the range.
    symmetric: bool = False
    act_order: bool = False
    inputs: Literal["static", "token", "group"] | None = None


@dataclass(frozen=True)
class Quantization:
    method: str
    default: Scheme | None = None
    # By a module's name or that of its layer's experts, and else by the first pattern that matches its start.
    named: Mapping[str, Scheme] = field(default_factory=dict)
    patterns: Mapping[str, Scheme] = field(default_factory=dict)
    # The quantized cache that the config declares: "fp8" has one scale for a layer's keys and one for its values.
    cache: Literal["fp8", "other"] | None = None

    def schemes(self, modules: Collection[str]) -> dict[str, Scheme | None]:
        def match() -> list[str | None]:
            return [next((pattern for pattern in self.patterns if re.match(pattern, name)), None) for name in modules]

        found = call_bounded(match, list[str | None], _MATCHING_SECONDS) if self.patterns else match()
        if found is None:
            raise InvalidArgument("INVALID_CONFIG", "A pattern in the quantization config is not valid, or too slow.")
        matched = (self.default if pattern is None else self.patterns[pattern] for pattern in found)
        return {
            name: self.named.get(name) or self.named.get(f"{name.partition('.experts.')[0]}.experts", scheme)
            for name, scheme in zip(modules, matched, strict=True)
        }


class UnsupportedQuantization(InvalidArgument):
    def __init__(self, what: str) -> None:
        super().__init__(
            "UNSUPPORTED_QUANTIZATION",
            f"The source is quantized with {what}, which is not read. Build from the unquantized model, with the "
            "option quantization, or from a release in FP8, compressed-tensors, GPTQ, AWQ, ModelOpt or bitsandbytes.",
        )


def read_settings(folder: Path, config: HfConfig) -> HfConfig:
    """Empty if the source describes no quantization."""
    settings = (
        config.section("quantization_config").values
        or config.section("text_config").section("quantization_config").values
        or config.section("compression_config").values
    )
    for name, method in SETTINGS_FILES.items():
        if (method == "modelopt" or not settings) and (folder / name).exists():
            file = HfConfig(read_json(folder / name), label=name)
            settings = {"quant_method": method, **(file.section("quantization").values or file.values)}
    if settings.get("quant_method") == "bitnet":
        # Its maps round as they run, so its files may hold floats, which would pass for an unquantized model.
        raise UnsupportedQuantization("bitnet")
    return HfConfig(settings, label="The quantization config")


def read_quantization(settings: HfConfig) -> Quantization:
    """Raises `UnsupportedQuantization`."""
    # The first configs of ModelOpt and of bitsandbytes name no method.
    unnamed = "modelopt" if "quant_algo" in settings.values else "bitsandbytes" if settings.values else "fp8"
    method = settings.get("quant_method", str, unnamed).lower()
    if method not in _METHODS:
        raise UnsupportedQuantization(method)
    return _METHODS[method](settings)


def refuse_unsupported(folder: Path, config: HfConfig, tensor_names: Callable[[], Collection[str]]) -> None:
    """Only if the names show packed weights: a model that was saved again in floats often keeps its old config."""
    settings = read_settings(folder, config)
    try:
        read_quantization(settings)
    except InvalidArgument:
        if any(mark in name for name in tensor_names() for mark in _PACKED_MARKS):
            raise


def _fp8(settings: HfConfig) -> Quantization:
    """Of transformers and AutoFP8. The shapes of the scales say whether the blocks apply."""
    _require(settings, "fp8", fmt=("e4m3", "float8_e4m3fn"), activation_scheme=("static", "dynamic"))
    _require(settings, "fp8", scale_fmt=("float", "ue8m0"))
    rows, group = settings.get("weight_block_size", tuple[_Size, _Size], (128, 128))
    scheme = Scheme(layout="fp8", codes="fp8", rows=rows, group=group)
    if settings.values.get("activation_scheme") == "static":
        scheme = replace(scheme, inputs="static")
    elif settings.values.get("quant_method") == "fp8":
        scheme = replace(scheme, inputs="group" if group in _INPUT_GROUPS else "token")
    return Quantization("FP8", scheme)


def _quark(settings: HfConfig) -> Quantization:
    """Its FP8, whose tensors are AutoFP8's."""
    whole, layers = settings.section("global_quant_config"), settings.section("layer_quant_config")
    for part in (whole, *map(layers.section, layers.values)):
        _require(part.section("weight"), "Quark", dtype=("fp8_e4m3",), qscheme=("per_tensor", "per_channel"))
        for rounded in ("input_tensors", "output_tensors"):
            _require(part.section(rounded), "Quark", dtype=("fp8_e4m3",), qscheme=("per_tensor", "per_channel"))
    dynamic = whole.section("input_tensors").flag("is_dynamic", False)
    return Quantization("Quark FP8", Scheme(layout="fp8", codes="fp8", inputs="token" if dynamic else None))


def _gptq(settings: HfConfig) -> Quantization:
    def scheme(settings: HfConfig) -> Scheme:
        _require(
            settings, "gptq", bits=(4, 8), pack_dtype=("int32",), is_marlin_format=(False,), rotation=(), adapter=()
        )
        _require(settings, "gptq", checkpoint_format=("gptq", "gptq_v2"), format=("gptq", "gptq_v2"))
        _require(settings, "gptq", activation=(), activations=())
        version = settings.values.get("checkpoint_format") or settings.values.get("format")
        return Scheme(
            layout="gptq_v2" if version == "gptq_v2" else "gptq",
            codes="int8" if settings.values.get("bits") == 8 else "int4",
            group=_group(settings, "group_size", 128),
            zero_points=True,
            symmetric=settings.flag("sym", True),
            act_order=settings.flag("desc_act", False),
        )

    return _with_overrides("GPTQ", settings, scheme)


def _awq(settings: HfConfig) -> Quantization:
    def scheme(settings: HfConfig) -> Scheme:
        _require(settings, "awq", bits=(4,), w_bit=(4,), pack_dtype=("int32",), backend_format=())
        _require(settings, "awq", version=("gemm",), format=("gemm",), checkpoint_format=("gemm",))
        if settings.values.get("backend") == "llm-awq":
            raise UnsupportedQuantization("awq with backend=llm-awq")
        group = _group(settings, "group_size", settings.get("q_group_size", _Group, 128))
        return Scheme(layout="awq", codes="int4", group=group, zero_points=True)

    return _with_overrides("AWQ", settings, scheme)


def _with_overrides(method: str, settings: HfConfig, scheme: Callable[[HfConfig], Scheme]) -> Quantization:
    """GPTQModel's `dynamic`. A pattern that begins with a minus names modules in floats."""
    overrides: dict[str, dict[str, Any] | None] = settings.get("dynamic", dict[str, dict[str, Any] | None], {})
    patterns = {
        pattern.removeprefix("+:"): scheme(settings.with_values({**settings.values, **(changes or {})}))
        for pattern, changes in overrides.items()
        if not pattern.startswith("-:")
    }
    return Quantization(method, scheme(settings), patterns=patterns)


_MODELOPT_FP8 = Scheme(layout="modelopt", codes="fp8", rows=None, inputs="static")
_MODELOPT_NVFP4 = Scheme(layout="modelopt", codes="nvfp4", group=NVFP4_GROUP, inputs="static")
_MODELOPT = {
    "FP8": _MODELOPT_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": replace(_MODELOPT_FP8, rows=1, inputs="token"),
    "FP8_PB_WO": replace(_MODELOPT_FP8, rows=128, group=128, inputs=None),
    "NVFP4": _MODELOPT_NVFP4,
    "NVFP4_AWQ": _MODELOPT_NVFP4,
    "W4A16_NVFP4": replace(_MODELOPT_NVFP4, inputs=None),
    "W4A16_AWQ": Scheme(layout="modelopt", codes="int4", group=128),
}


def _modelopt(settings: HfConfig) -> Quantization:
    def scheme(settings: HfConfig) -> Scheme:
        _require(settings, "ModelOpt", has_zero_point=(False,))
        if (algorithm := settings.get("quant_algo", str, "").upper()) not in _MODELOPT:
            raise UnsupportedQuantization(f"ModelOpt's {algorithm}")
        found = _MODELOPT[algorithm]
        if found.codes == "nvfp4":
            _require(settings, "NVFP4", group_size=(NVFP4_GROUP,))
        return replace(found, group=settings.size("group_size", 128)) if found.codes == "int4" else found

    declared = settings.values.get("kv_cache_quant_algo") or settings.values.get("kv_cache_scheme")
    if isinstance(declared, dict):
        cache = _cache_kind(settings.with_values(declared))
    else:
        cache = None if not declared else "fp8" if str(declared).upper() == "FP8" else "other"
    if settings.values.get("quant_algo") not in (None, "MIXED_PRECISION"):
        return Quantization("ModelOpt", scheme(settings), cache=cache)
    layers = settings.section("quantized_layers")
    return Quantization("ModelOpt", named={name: scheme(layers.section(name)) for name in layers.values}, cache=cache)


def _cache_kind(scheme: HfConfig) -> Literal["fp8", "other"] | None:
    """Of a `kv_cache_scheme`."""
    if not scheme.values:
        return None
    ours = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}
    return "fp8" if all(scheme.values.get(key) in (None, value) for key, value in ours.items()) else "other"


_COMPRESSED_FORMATS = tuple(
    f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack")
)


def _compressed_tensors(settings: HfConfig) -> Quantization:
    name = "compressed-tensors"
    _require(settings.section("sparsity_config"), f"{name}' sparsity", format=("dense",))
    _require(settings, name, transform_config=({},), moe_sparsity_config=({},))
    targets = dict(_compressed_targets(settings))
    by_class = [scheme for target, scheme in targets.items() if re.fullmatch(r"[A-Z]\w*", target)]
    # A model's modules may have had other names than its tensors have.
    only = list(targets.values()) if len(set(targets.values())) == 1 else []
    return Quantization(
        name,
        targets.get("Linear") or next(iter(by_class or only), None),
        targets,
        # Its library tries them in the order of the alphabet.
        {target.removeprefix("re:"): targets[target] for target in sorted(targets) if target.startswith("re:")},
        cache=_cache_kind(settings.section("kv_cache_scheme")),
    )


def _compressed_targets(settings: HfConfig) -> Iterator[tuple[str, Scheme]]:
    groups = settings.section("config_groups")
    for group in map(groups.section, groups.values):
        _require(group, "compressed-tensors", output_activations=())
        if not group.section("weights").values:
            if group.section("input_activations").values:
                raise UnsupportedQuantization("compressed-tensors that round activations without weights")
            continue
        _require(group if group.values.get("format") else settings, "compressed-tensors", format=_COMPRESSED_FORMATS)
        scheme = _compressed_scheme(group.section("weights"), group.section("input_activations"))
        yield from ((target, scheme) for target in group.get("targets", list[str], ["Linear"]))


def _compressed_scheme(weights: HfConfig, inputs: HfConfig) -> Scheme:
    def kind(part: HfConfig) -> str:
        return f"{part.get('type', str, 'int')}{part.size('num_bits', 8)}"

    def strategy(part: HfConfig) -> str:
        size = part.get("group_size", _Group, 0)
        return part.get("strategy", str, "group" if size > 0 else "channel" if size else "tensor")

    def described(part: HfConfig) -> str:
        asymmetric, size = not part.flag("symmetric", True), _group(part, "group_size", 0)
        return "asymmetric " * asymmetric + f"{kind(part)} by {strategy(part)}" + (f" of {size}" if size else "")

    what = f"compressed-tensors weights of {described(weights)}"
    unsupported = UnsupportedQuantization(f"{what} and inputs of {described(inputs)}" if inputs.values else what)
    rows: int | None
    rows, group = weights.get("block_structure", tuple[_Size, _Size], (1, _group(weights, "group_size", 0)))
    shares = {"tensor": (None, None), "channel": (1, None), "block": (rows, group)}
    shares |= dict.fromkeys(("group", "tensor_group"), (1, group))
    kinds: dict[Any, Any] = {"float8": "fp8", "int8": "int8", "int4": "int4"}
    kinds |= {("float4", "tensor_group", NVFP4_GROUP): "nvfp4", ("float4", "group", MXFP4_GROUP): "mxfp4"}
    codes = kinds.get((kind(weights), strategy(weights), group), kinds.get(kind(weights)))
    symmetric = weights.flag("symmetric", True)
    if codes is None or strategy(weights) not in shares or not (symmetric or codes in ("int4", "int8")):
        raise unsupported
    if codes == "fp8" and "uint8" in weights.get("scale_dtype", str, ""):
        raise UnsupportedQuantization("compressed-tensors' MXFP8")
    rows, group = shares[strategy(weights)]
    scheme = Scheme(
        layout="compressed-tensors",
        codes=codes,
        rows=rows,
        group=group,
        zero_points=not symmetric,
        act_order=weights.values.get("actorder") in (True, "group", "dynamic"),
    )
    if not inputs.values:
        return scheme
    if kind(inputs) != kind(weights) or codes == "int4" or not (symmetric and inputs.flag("symmetric", True)):
        raise unsupported
    dynamic, size = inputs.values.get("dynamic"), _group(inputs, "group_size", 0)
    if codes == "nvfp4" and (strategy(inputs), size) == ("tensor_group", NVFP4_GROUP):
        return replace(scheme, inputs="static")
    if strategy(inputs) == "tensor" and not dynamic:
        return replace(scheme, inputs="static")
    # One dynamic scale for a whole step would make a request's result depend on its neighbours.
    if strategy(inputs) in ("token", "tensor") and dynamic:
        return replace(scheme, inputs="token")
    if strategy(inputs) == "group" and dynamic and size == group and size in _INPUT_GROUPS:
        return replace(scheme, inputs="group")
    raise unsupported


def _group(settings: HfConfig, key: str, default: int) -> int | None:
    return max(settings.get(key, _Group, default), 0) or None


def _require(settings: HfConfig, method: str, **supported: tuple[object, ...]) -> None:
    """An absent key is supported."""
    for key, values in supported.items():
        value = settings.values.get(key)
        if value is not None and value not in values and not (isinstance(value, str) and value.lower() in values):
            raise UnsupportedQuantization(f"{method} with {key}={value!s:.80}")


_METHODS: dict[str, Callable[[HfConfig], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "quark": _quark,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "modelopt": _modelopt,
    "bitsandbytes": lambda _: Quantization("bitsandbytes", Scheme(layout="bitsandbytes", codes="int8")),
    # Its family reads gpt-oss.
    "mxfp4": lambda _: Quantization("MXFP4"),
}
