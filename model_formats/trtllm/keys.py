"""Groups of config keys that several TensorRT-LLM model classes read in the same way."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from model_formats.spec.rope import RopeSpec, read_scaling, scaling_parameters
from model_formats.trtllm.uniform import MoeSpec, UniformStack

Config = Mapping[str, Any]
Fields = dict[str, Any]

_GATED_NAMES = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu"}


def rope(spec: UniformStack) -> Fields:
    if spec.rope is None:
        return {}
    return {"rotary_base": spec.rope.base, "rotary_scaling": scaling_parameters(spec.rope.scaling)}


def partial_rope(spec: UniformStack) -> Fields:
    return {"rotary_pct": spec.rope.dim / spec.head_size if spec.rope else 1.0}


def read_rope(config: Config, style: Literal["neox", "gptj"], share: float = 1.0) -> RopeSpec:
    scaling, magnitude = read_scaling(config.get("rotary_scaling") or {}, config["max_position_embeddings"])
    base = config.get("rotary_base", 10000.0)
    return RopeSpec(dim=int(config["head_size"] * share), base=base, style=style, scaling=scaling, magnitude=magnitude)


def position_type(spec: UniformStack) -> str:
    if spec.rope:
        return "rope_gpt_neox" if spec.rope.style == "neox" else "rope_gptj"
    if spec.alibi_scale is not None:
        return "alibi" if spec.alibi_scale == 1 else "alibi_with_scale"
    return "relative" if spec.relative else "learned_absolute"


def read_positions(config: Config, rope_share: float = 1.0) -> Fields:
    match config.get("position_embedding_type", "learned_absolute"):
        case "learned_absolute":
            return {"learned_positions": True}
        case "rope_gpt_neox" | "rope_gptj" as kind:
            return {"rope": read_rope(config, "gptj" if kind == "rope_gptj" else "neox", rope_share)}
        case "alibi" | "alibi_with_scale" as kind:
            return {"alibi_scale": 1.0 if kind == "alibi" else config["head_size"] ** -0.5}
        case other:
            raise ValueError(f"position_embedding_type {other!r} is not supported")


def gate(spec: UniformStack) -> Fields:
    """For a class that learns from the activation's name whether the MLP is gated."""
    return {"hidden_act": _GATED_NAMES[spec.activation]} if spec.gated and spec.activation in _GATED_NAMES else {}


def names_a_gate(config: Config) -> bool:
    return bool(config["hidden_act"].endswith("glu"))


def moe(spec: UniformStack) -> Fields:
    if spec.moe is None:
        return {}
    block = {"num_experts": spec.moe.num_experts, "top_k": spec.moe.top_k}
    return gate(spec) | {"moe": block | {"normalization_mode": int(spec.moe.renormalize)}}


def read_moe(config: Config) -> MoeSpec | None:
    block = config.get("moe") or {}
    if not block.get("num_experts"):
        return None
    mode = block.get("normalization_mode", 1)
    if mode not in (0, 1) or block.get("shared_expert_intermediate_size"):
        raise ValueError("only plain top-k routing without shared experts is supported")
    return MoeSpec(num_experts=block["num_experts"], top_k=block["top_k"], renormalize=mode == 1)


def q_scaling(spec: UniformStack) -> float:
    """Scores are divided by this, and by the root of the head size."""
    return round(1 / (spec.attention_scale * math.sqrt(spec.head_size)), 15)


def read_attention_scale(config: Config) -> float:
    return float(1 / (config.get("q_scaling", 1.0) * math.sqrt(config["head_size"])))


def derived_head_size(config: Config) -> Fields:
    """For a class that ignores the key `head_size`."""
    return {"head_size": config["hidden_size"] // config["num_attention_heads"]}
