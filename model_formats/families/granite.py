"""Granite: Llama with four multipliers, dense or with experts."""

from model_formats.families.experts import fused_experts
from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import Names, mapped, read_attention, read_mlp, read_stack
from model_formats.spec.feed_forward import Experts, Mlp
from model_formats.spec.stack import StackSpec


def granite(config: HfConfig, tensors: Tensors) -> Mapped:
    feed_forward = read_mlp(config).with_matrices(bias=config.flag("mlp_bias", False))
    return mapped(granite_stack(config, "GraniteForCausalLM", feed_forward), config, tensors)


def granitemoe(config: HfConfig, tensors: Tensors) -> Mapped:
    experts = read_mlp(config).as_experts(config.size("num_local_experts", 8), config.size("num_experts_per_tok", 2))
    return mapped(granite_stack(config, "GraniteMoeForCausalLM", experts), config, tensors, granite_experts(tensors))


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
    if any(name.endswith(".experts.gate_up_proj") for name in tensors):
        return fused_experts(f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj") | {
            "mlp.router": f"{block}.router"
        }
    names = fused_experts(f"{block}.input_linear.weight", f"{block}.output_linear.weight")
    return names | {"mlp.router": f"{block}.router.layer"}
