"""Gemma: scaled embeddings, and norms that scale by 1 + their weight."""

import math
from typing import Any

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import (
    Names,
    mapped,
    read_attention,
    read_mlp,
    read_stack,
    text_config,
    with_windows,
)
from model_formats.spec.attention import Attention
from model_formats.spec.feed_forward import Mlp
from model_formats.spec.rope import RopeSpec
from model_formats.spec.stack import Layer, StackSpec

SANDWICH_NORMS: Names = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
# The published wrappers leave out what equals these.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
}


def gemma(config: HfConfig, tensors: Tensors) -> Mapped:
    spec = _gemma_spec(config, "GemmaForCausalLM", "hidden_act")
    # The first releases say "gelu" and were trained with its tanh form.
    spec = spec.map(Mlp, lambda block: replace(block, activation="gelu_tanh") if block.activation == "gelu" else block)
    return mapped(spec, config, tensors, tie=True, unit_offset=True)


def gemma2(config: HfConfig, tensors: Tensors) -> Mapped:
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    soft_cap = config.optional("attn_logit_softcapping", 50.0)
    spec = _gemma_spec(config, "Gemma2ForCausalLM", "hidden_activation", scale=scale, soft_cap=soft_cap)
    spec = replace(spec, norm_position="sandwich", logit_soft_cap=config.optional("final_logit_softcapping", 30.0))
    spec = with_windows(spec, config, 4096, range(0, spec.num_layers, 2))
    return mapped(spec, config, tensors, SANDWICH_NORMS, tie=True, unit_offset=True)


def gemma3(whole: HfConfig, tensors: Tensors) -> Mapped:
    """The text model, also from within the wrapper that takes pictures."""
    config = text_config(whole).with_defaults(**_GEMMA3_DEFAULTS)
    # transformers reads this key and never applies it.
    config.only("attn_logit_softcapping", None)
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    plain = config.with_values({**config.values, "rope_parameters": None, "rope_scaling": None})
    spec = _gemma_spec(plain, "Gemma3ForCausalLM", "hidden_activation", scale=scale, qk_norm=True)
    period = config.size("sliding_window_pattern", 6)
    usual = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(spec.num_layers)]
    kinds = config.get("layer_types", list[str], usual)
    if len(kinds) == spec.num_layers:
        ropes = _gemma3_ropes(config, spec.blocks(Attention)[0].head_size, spec.max_positions)
        pairs = zip(spec.layers, kinds, strict=True)
        spec = replace(spec, layers=tuple(_with_rope(layer, ropes.get(kind)) for layer, kind in pairs))
    spec = with_windows(spec, config, 4096, [index for index, kind in enumerate(kinds) if kind == "sliding_attention"])
    # Nor does its wrapper apply this one.
    soft_cap = None if "text_config" in whole.values else config.optional("final_logit_softcapping", None)
    spec = replace(spec, norm_position="sandwich", logit_soft_cap=soft_cap)
    vision = ("*vision_tower.*", "*multi_modal_projector.*")
    return mapped(spec, config, tensors, SANDWICH_NORMS, tie=True, unit_offset=True, ignored=vision)


def _gemma3_ropes(config: HfConfig, head_size: int, positions: int) -> dict[str, RopeSpec]:
    """By the type of layer. Version 5 has a block for each; in version 4, scaling is for the full layers."""
    blocks = config.section("rope_parameters")
    full = {"rope_theta": config.number("rope_theta", 1e6), **blocks.section("full_attention").values}
    full |= config.section("rope_scaling").values
    sliding = {"rope_theta": config.number("rope_local_base_freq", 1e4), **blocks.section("sliding_attention").values}
    return {
        kind: config.with_values({"rope_parameters": block}).rope(head_size, positions)
        for kind, block in (("full_attention", full), ("sliding_attention", sliding))
    }


def _with_rope(layer: Layer, rope: RopeSpec | None) -> Layer:
    return layer.map(Attention, lambda attention: replace(attention, rope=rope))


def _gemma_spec(config: HfConfig, architecture: str, activation_key: str, **attention_fields: Any) -> StackSpec:
    config.only("use_bidirectional_attention", False)
    attention = read_attention(config, head_size=256, **attention_fields)
    attention = attention.with_matrices(bias=config.flag("attention_bias", False))
    spec = read_stack(config, architecture, attention, read_mlp(config, "gelu_pytorch_tanh", activation_key))
    return replace(spec, embedding_scale=math.sqrt(spec.hidden_size))
