"""The `checkpoint/` of an artifact that only its engine can serve: a config with the sizes, and no weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from model_formats.spec.stack import ModelSpec, Quantization, StackSpec
from model_formats.trtllm.config import CONFIG_FILE, from_config, to_config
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
        (checkpoint / name).mkdir(parents=True, exist_ok=True)
        config = to_config(spec, {"note": _NOTE.format(configs[name].get("architecture"))})
        (checkpoint / name / CONFIG_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")
    return ModelSpec(decoder=[*specs.values()][-1], encoder=specs.get("encoder"))


def _outline(config: Mapping[str, Any]) -> StackSpec:
    plain = {**config, "quantization": {}}
    if not describes(plain):
        mapping = {key: value for key, value in (config.get("mapping") or {}).items() if key in ("tp_size", "pp_size")}
        plain = {key: config.get(key) for key in _SIZES} | {"architecture": "GPTForCausalLM", "mapping": mapping}
    algorithms = config.get("quantization") or {}
    quantization = Quantization(
        weights="fp8" if algorithms.get("quant_algo") == "FP8" else None,
        kv_cache="fp8" if algorithms.get("kv_cache_quant_algo") == "FP8" else None,
    )
    return replace(from_config(plain), quantization=quantization)
