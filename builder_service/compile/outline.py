"""The `checkpoint/` of an artifact that only its engine can serve: a config with the sizes, and no weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from model_formats.checkpoint.spec_file import write_stack_spec
from model_formats.spec.stack import ModelSpec, StackSpec
from model_formats.spec.weight_formats import Float, Fp8
from model_formats.trtllm.config import from_config
from service_core.errors import InvalidArgument

_SIZES = (
    "dtype",
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "head_size",
    "max_position_embeddings",
    "runtime_defaults",
)
_NOTE = "Only the engine can run this model, a {}. This file gives its sizes; engine/ has its real config."


def describes(config: Mapping[str, Any]) -> bool:
    """Whether a `StackSpec` can say all that the config does."""
    try:
        from_config(config)
    except InvalidArgument:
        return False
    return True


def write_outline(checkpoint: Path, configs: Mapping[str, Mapping[str, Any]]) -> ModelSpec:
    specs = {name: _outline(config) for name, config in configs.items()}
    for name, spec in specs.items():
        write_stack_spec(checkpoint / name, spec, {"note": _NOTE.format(configs[name].get("architecture"))})
    return ModelSpec(decoder=[*specs.values()][-1], encoder=specs.get("encoder"))


def _outline(config: Mapping[str, Any]) -> StackSpec:
    plain = {**config, "quantization": {}}
    if not describes(plain):
        mapping = {key: value for key, value in (config.get("mapping") or {}).items() if key in ("tp_size", "pp_size")}
        plain = {key: config.get(key) for key in _SIZES} | {"architecture": "GPTForCausalLM", "mapping": mapping}
    algorithms = config.get("quantization") or {}
    spec = from_config(plain).with_weights(Fp8() if algorithms.get("quant_algo") == "FP8" else Float())
    return spec.with_kv_cache("fp8" if algorithms.get("kv_cache_quant_algo") == "FP8" else None)
