"""Granite: Llama with four multipliers, dense or with experts."""

from msgspec.structs import replace

from model_formats.families.experts import fused_experts, has_fused_experts, routed_experts
from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import Names, mapped, read_attention, read_mlp, read_stack
from model_formats.families.recurrent import recurrent_names, refuse_step_limits, with_recurrent_layers
from model_formats.families.rules import Rule, half
from model_formats.spec.attention import Attention
from model_formats.spec.feed_forward import Experts, Mlp
from model_formats.spec.recurrent import Mamba2
from model_formats.spec.stack import StackSpec


def granite(config: HfConfig, tensors: Tensors) -> Mapped:
    feed_forward = read_mlp(config).with_matrices(bias=config.flag("mlp_bias", False))
    return mapped(granite_stack(config, "GraniteForCausalLM", feed_forward), config, tensors)


def granitemoe(config: HfConfig, tensors: Tensors) -> Mapped:
    experts = read_mlp(config).as_experts(config.size("num_local_experts", 8), config.size("num_experts_per_tok", 2))
    return mapped(granite_stack(config, "GraniteMoeForCausalLM", experts), config, tensors, granite_experts(tensors))


def granitemoehybrid(config: HfConfig, tensors: Tensors) -> Mapped:
    """Granite 4. Every token goes through a shared MLP, and there may be experts beside it."""
    shared = replace(read_mlp(config), intermediate_size=config.size("shared_intermediate_size", 1024))
    feed_forward: Mlp | Experts = shared
    names = _shared_mlp("mlp")
    if count := config.get("num_local_experts", int, 8):
        experts = read_mlp(config).as_experts(count, config.size("num_experts_per_tok", 2))
        feed_forward = replace(experts, shared_expert=shared)
        names = granite_experts(tensors) | _shared_mlp("mlp.shared_expert")
    spec = granite_stack(config, "GraniteMoeHybridForCausalLM", feed_forward)
    if config.get("position_embedding_type", str, "") != "rope":
        spec = spec.map(Attention, lambda attention: replace(attention, rope=None))
    mamba = _mamba(config)
    spec = with_recurrent_layers(spec, config, mamba, ["mamba"] * spec.num_layers)
    return mapped(spec, config, tensors, names | recurrent_names(mamba, "mamba", "in_proj"))


def _mamba(config: HfConfig) -> Mamba2:
    refuse_step_limits(config, "time_step_limit")
    heads = config.size("mamba_n_heads", 128)
    return Mamba2(
        num_heads=heads,
        num_groups=config.size("mamba_n_groups", 1),
        key_size=config.size("mamba_d_state", 256),
        value_size=config.size("mamba_expand", 2) * config.size("hidden_size") // heads,
        conv_width=config.size("mamba_d_conv", 4),
        conv_bias=config.on_if_absent("mamba_conv_bias"),
    ).with_matrices(bias=config.flag("mamba_proj_bias", False))


def _shared_mlp(name: str) -> Names:
    return {
        f"{name}.gate_proj": Rule("shared_mlp.input_linear", half(0)),
        f"{name}.up_proj": Rule("shared_mlp.input_linear", half(1)),
        f"{name}.down_proj": "shared_mlp.output_linear",
    }


def granite_stack(config: HfConfig, architecture: str, feed_forward: Mlp | Experts) -> StackSpec:
    attention = read_attention(config, scale=config.number("attention_multiplier", 1.0))
    return read_stack(
        config,
        architecture,
        attention.with_matrices(bias=config.flag("attention_bias", False)),
        feed_forward,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        scales_prompt_rows=True,
        residual_scale=config.number("residual_multiplier", 1.0),
        head_scale=1 / config.number("logits_scaling", 1.0),
    )


def granite_experts(tensors: Tensors) -> Names:
    """As published, or as transformers 5 holds them."""
    block = "block_sparse_moe"
    if has_fused_experts(tensors):
        return routed_experts(tensors, f"{block}.experts") | {"mlp.router": f"{block}.router"}
    names = fused_experts(f"{block}.input_linear.weight", f"{block}.output_linear.weight")
    return names | {"mlp.router": f"{block}.router.layer"}
