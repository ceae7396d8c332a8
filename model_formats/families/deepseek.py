"""Mixtures of experts with latent attention: DeepSeek-V2 and V3, Kimi K2, and GLM's light models."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from model_formats.families.experts import (
    expert_names,
    mtp_layers,
    require_sigmoid_routing,
    sigmoid_experts,
    with_experts,
)
from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import Names, mapped, read_mlp, read_stack
from model_formats.spec.feed_forward import Experts
from model_formats.spec.latent_attention import LatentAttention

_ATTENTION: Names = {
    "attention.q_norm": "self_attn.q_a_layernorm",
    "attention.kv_norm": "self_attn.kv_a_layernorm",
    "attention.kv_a_proj": "self_attn.kv_a_proj_with_mqa",
    **{f"attention.{name}": f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_b_proj")},
}


def deepseek_v2(given: HfConfig, tensors: Tensors) -> Mapped:
    config = given.with_defaults(n_shared_experts=2, norm_topk_prob=False, rope_interleave=True)
    # transformers reads none of these, and DeepSeek's own code does.
    for key, supported in (("norm_topk_prob", False), ("scoring_func", "softmax"), ("rope_interleave", True)):
        config.only(key, supported)
    config.only("mlp_bias", False)
    experts = replace(sigmoid_experts(config), scoring="softmax", selection_bias=False, group_scores=1)
    if config.values.get("topk_method") != "group_limited_greedy":
        config.only("topk_method", "greedy")
        experts = replace(experts, groups=1, top_groups=1)
    dense_layers = config.get("first_k_dense_replace", int, 0)
    return _mapped(config, tensors, "DeepseekV2ForCausalLM", experts, lambda index: index >= dense_layers)


def deepseek_v3(given: HfConfig, tensors: Tensors) -> Mapped:
    config = given.with_defaults(n_group=8, topk_group=4, routed_scaling_factor=2.5, max_position_embeddings=4096)
    require_sigmoid_routing(config)
    dense_layers = config.get("first_k_dense_replace", int, 3)
    experts = sigmoid_experts(config)
    return _mapped(config, tensors, "DeepseekV3ForCausalLM", experts, lambda index: index >= dense_layers)


def glm4_moe_lite(given: HfConfig, tensors: Tensors) -> Mapped:
    config = given.with_defaults(routed_scaling_factor=1.8, rms_norm_eps=1e-5, max_position_embeddings=202752)
    require_sigmoid_routing(config)
    kinds = config.get("mlp_layer_types", list[str], ["dense"])
    dense = {index for index, kind in enumerate(kinds) if kind != "sparse"}
    return _mapped(config, tensors, "Glm4MoeLiteForCausalLM", sigmoid_experts(config), lambda index: index not in dense)


def _mapped(
    config: HfConfig, tensors: Tensors, architecture: str, experts: Experts, is_sparse: Callable[[int], bool]
) -> Mapped:
    config.only("moe_layer_freq", 1)
    spec = with_experts(read_stack(config, architecture, _attention(config), read_mlp(config)), experts, is_sparse)
    names = _ATTENTION | expert_names(spec, tensors, shared="shared_experts")
    return mapped(spec, config, tensors, names, ignored=mtp_layers(spec, config))


def _attention(config: HfConfig) -> LatentAttention:
    plain, turned = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    rope = config.rope(turned, config.size("max_position_embeddings", 2048))
    scale, scaling = (plain + turned) ** -0.5, config.rope_block()
    if scaling.values.get("rope_type", scaling.values.get("type", "default")) != "default":
        # YaRN's temperature, here for the channels that do not turn as well.
        scale *= (
            1 + 0.1 * scaling.get("mscale_all_dim", float, 0) * math.log(max(scaling.number("factor", 1), 1))
        ) ** 2
    attention = LatentAttention(
        num_heads=config.size("num_attention_heads"),
        scale=scale,
        plain_size=plain,
        value_size=config.size("v_head_dim"),
        kv_rank=config.size("kv_lora_rank"),
        q_rank=None if config.values.get("q_lora_rank", 0) is None else config.size("q_lora_rank"),
        rope=replace(rope, style="gptj" if config.on_if_absent("rope_interleave") else "neox"),
        # transformers does not give these norms `rms_norm_eps`.
        norm_epsilon=1e-6,
    )
    return attention.with_matrices("q_a_proj", "kv_a_proj", "o_proj", bias=config.flag("attention_bias", False))
