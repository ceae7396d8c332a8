"""TensorRT-LLM's `config.json`, as an export of a `StackSpec` and as an import.

Whatever the TensorRT-LLM model class has no key for goes under the key `enginehouse`, which that class ignores.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from model_formats.spec.base import Strict
from model_formats.spec.stack import Sharding, StackSpec
from model_formats.trtllm import keys
from model_formats.trtllm.architectures import ARCHITECTURES
from model_formats.trtllm.keys import Config, Fields
from model_formats.trtllm.uniform import ROPE_FIELDS, Quantization, UniformStack, as_uniform
from service_core.errors import FailedPrecondition, InvalidArgument

CONFIG_FILE = "config.json"
_OWN_KEY = "enginehouse"
_OWN_VERSION = 1

_SIZE_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_size": "head_size",
    "max_positions": "max_position_embeddings",
}
_ACTIVATION_NAMES = {"gelu_tanh": "gelu_new", "squared_relu": "squared-relu"}
# Every name that transformers or TensorRT-LLM has for an activation that we run.
ACTIVATIONS = {
    **{name: name for name in ("relu", "silu", "gelu", "quick_gelu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate", "openai-gelu"), "gelu_tanh"),
    **dict.fromkeys(("relu2", "squared-relu"), "squared_relu"),
    "swish": "silu",
    "gelu_python": "gelu",
}
_GATED_ACTIVATIONS = {"swiglu": "silu", "fast-swiglu": "silu", "geglu": "gelu"}
_ALGORITHMS = {None: None, "int8": "W8A16", "int4": "W4A16", "fp8": "FP8"}
# Keys of upstream's classes that change the result, and the one value of each that a spec can describe.
_NEUTRAL = {
    **dict.fromkeys(("residual_mlp", "fc_after_embed", "inner_layernorm", "qk_layernorm", "use_logn_attn"), False),
    **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier"), 1.0),
    **dict.fromkeys(("output_multiplier_scale", "residual_scaling"), 1.0),
    **dict.fromkeys(("use_input_layernorm_in_first_layer", "use_last_layernorm"), True),
}


class _OwnKeys(Strict, frozen=True):
    version: int = _OWN_VERSION
    spec: Fields = msgspec.field(default_factory=dict)


def from_config(config: Config) -> StackSpec:
    with _as_unsupported():
        return _read(config).layered()


def exportable(spec: StackSpec) -> bool:
    """Whether a config, with our key, can say all of `spec`."""
    return spec.architecture in ARCHITECTURES and as_uniform(spec) is not None


def uniform(spec: StackSpec) -> UniformStack:
    """For a spec that is `exportable`."""
    flat = as_uniform(spec)
    assert flat is not None
    return flat


def to_config(spec: StackSpec, extra: Config | None = None) -> Fields:
    """`extra` adds keys that the spec does not determine. It may be a whole earlier config."""
    flat = uniform(spec)
    config = {**ARCHITECTURES[spec.architecture].defaults, **(extra or {}), **_write_keys(flat)}
    config.pop(_OWN_KEY, None)
    if differences := _differences(flat):
        config[_OWN_KEY] = {"version": _OWN_VERSION, "spec": differences}
    return config


def inexpressible(spec: StackSpec) -> list[str]:
    """Why TensorRT-LLM 1.2 would not compute what `spec` says; empty if it would."""
    if not exportable(spec):
        return [f"TensorRT-LLM's config cannot describe the layers of this {spec.architecture}"]
    flat = uniform(spec)
    differences = _differences(flat)
    # It has a single GELU, which it uses for both forms.
    if flat.activation in ("gelu", "gelu_tanh") and _read_fields(_write_keys(flat))["activation"].startswith("gelu"):
        differences.pop("activation", None)
    reasons = ["random weights have no files to compile"] if differences.pop("random_weights", False) else []
    subject, sharding = f"TensorRT-LLM's {spec.architecture}", spec.sharding
    reasons += [f"{subject} cannot run {name}={json.dumps(value)[:200]}" for name, value in differences.items()]
    if sharding.pp > 1 and not ARCHITECTURES[spec.architecture].pipelines:
        reasons.append(f"{subject} has no pipeline parallelism")
    return reasons


@contextmanager
def _as_unsupported() -> Iterator[None]:
    try:
        yield
        return
    except KeyError as error:
        problem = f"it lacks the key {error}"
    except (msgspec.ValidationError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        problem = str(error)
    raise InvalidArgument("UNSUPPORTED_CONFIG", f"The TensorRT-LLM {CONFIG_FILE} cannot be used: {problem}.")


def _read(config: Config) -> UniformStack:
    own = config.get(_OWN_KEY) or {}
    if own.get("version", _OWN_VERSION) > _OWN_VERSION:
        raise FailedPrecondition(
            "FORMAT_TOO_NEW",
            f"The checkpoint has format version {own['version']}, and this Enginehouse reads up to "
            f"{_OWN_VERSION}. Upgrade it.",
        )
    fields = msgspec.to_builtins(_read_fields(config)) | msgspec.convert(own, _OwnKeys).spec
    return msgspec.convert(fields, UniformStack)


def _differences(spec: UniformStack) -> Fields:
    """The fields of `spec` that the class's own keys would not give back."""
    wanted = _as_stored(spec)
    with _as_unsupported():
        found = _as_stored(_read(_write_keys(spec)))
    return {name: value for name, value in wanted.items() if _rounded(value) != _rounded(found[name])}


def _as_stored(spec: UniformStack) -> Fields:
    fields: Fields = msgspec.to_builtins(spec)
    return fields | {"rope": fields["rope"] and {name: fields["rope"][name] for name in ROPE_FIELDS}}


def _rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.10g}"))


def _write_keys(spec: UniformStack) -> Fields:
    sharding = spec.sharding
    config = {
        "architecture": spec.architecture,
        "dtype": spec.dtype,
        "logits_dtype": "float32",
        **{key: getattr(spec, field) for field, key in _SIZE_KEYS.items()},
        "hidden_act": _ACTIVATION_NAMES.get(spec.activation, spec.activation),
        "norm_epsilon": spec.norm_epsilon,
        "position_embedding_type": keys.position_type(spec),
        "tie_word_embeddings": spec.tied_head,
        "mapping": {"world_size": sharding.tp * sharding.pp, "tp_size": sharding.tp, "pp_size": sharding.pp},
        "use_parallel_embedding": sharding.embedding_axis is not None,
        "embedding_sharding_dim": sharding.embedding_axis or 0,
        "quantization": {
            "quant_algo": _ALGORITHMS[spec.quantization.weights],
            "kv_cache_quant_algo": _ALGORITHMS[spec.quantization.kv_cache],
        },
    }
    if spec.windows:
        # A window is a setting of TensorRT-LLM's executor, not of its engines.
        config["runtime_defaults"] = {"max_attention_window": [size or spec.max_positions for size in spec.windows]}
    return config | ARCHITECTURES[spec.architecture].write(spec)


def _read_fields(given: Config) -> Fields:
    if given["architecture"] not in ARCHITECTURES:
        raise ValueError(f"the architecture {given['architecture']!r} is not one of {', '.join(ARCHITECTURES)}")
    config = _with_defaults(given)
    for key, neutral in _NEUTRAL.items():
        if config.get(key, neutral) != neutral:
            raise ValueError(f"{key}={config[key]} is not supported")
    activation = (ACTIVATIONS | _GATED_ACTIVATIONS).get(config["hidden_act"])
    if activation is None:
        raise ValueError(f"hidden_act={config['hidden_act']!r} is not supported")
    return {
        "architecture": config["architecture"],
        "dtype": config["dtype"],
        **{field: config[key] for field, key in _SIZE_KEYS.items()},
        "norm": "layer",
        # Upstream's BART converter writes `false` for the model's 1e-5.
        "norm_epsilon": config.get("norm_epsilon") or 1e-5,
        "activation": activation,
        "attention_scale": config["head_size"] ** -0.5,
        "windows": _read_windows(config),
        "tied_head": bool(config.get("tie_word_embeddings") or config.get("share_embedding_table")),
        "quantization": _read_quantization(config.get("quantization", {})),
        "sharding": _read_sharding(config),
    } | ARCHITECTURES[config["architecture"]].read(config)


def _with_defaults(config: Config) -> Fields:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    defaults = {
        "hidden_act": "gelu",
        "intermediate_size": 4 * hidden,
        "num_key_value_heads": heads,
        "head_size": hidden // heads,
        "max_position_embeddings": 2048,
        "mapping": {},
    }
    return defaults | {key: value for key, value in config.items() if value is not None}


def _read_windows(config: Config) -> list[int | None]:
    """A list shorter than the stack repeats."""
    sizes = config.get("runtime_defaults", {}).get("max_attention_window") or []
    windows = [size if size < config["max_position_embeddings"] else None for size in sizes]
    return [windows[layer % len(windows)] for layer in range(config["num_hidden_layers"])] if any(windows) else []


def _read_quantization(block: Config) -> Quantization:
    names = {algorithm: name for name, algorithm in _ALGORITHMS.items()}
    weights, cache = block.get("quant_algo"), block.get("kv_cache_quant_algo")
    if weights not in names or cache not in (None, "FP8"):
        raise ValueError(f"quant_algo={weights} with kv_cache_quant_algo={cache} is not supported")
    return msgspec.convert({"weights": names[weights], "kv_cache": names[cache]}, Quantization)


def _read_sharding(config: Config) -> Sharding:
    mapping = config["mapping"]
    for key in ("moe_ep_size", "cp_size"):
        if mapping.get(key, 1) > 1:
            raise ValueError(f"mapping.{key}={mapping[key]} is not supported")
    axis = config.get("embedding_sharding_dim", 0) if config.get("use_parallel_embedding") else None
    return Sharding(tp=mapping.get("tp_size", 1), pp=mapping.get("pp_size", 1), embedding_axis=axis)
