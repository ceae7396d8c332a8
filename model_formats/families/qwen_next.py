"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from model_formats.families.experts import expert_names, with_qwen_experts
from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import mapped, read_attention, read_mlp, read_stack, text_config
from model_formats.families.recurrent import recurrent_names, with_recurrent_layers
from model_formats.families.rules import Rule, query_or_gate
from model_formats.spec.recurrent import GatedDeltaNet
from model_formats.spec.stack import StackSpec
from model_formats.spec.weight_formats import Matrix

_QWEN3_5_INPUTS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
_DEFAULTS = {"max_position_embeddings": 32768, "norm_topk_prob": True}


def qwen3_next(config: HfConfig, tensors: Tensors) -> Mapped:
    return _hybrid(config, tensors, "Qwen3NextForCausalLM", ("in_proj_qkvz", "in_proj_ba"), sparse=True)


def qwen3_5(whole: HfConfig, tensors: Tensors) -> Mapped:
    """The text model, also from within the wrapper. Text has one position on all three of its rotary axes."""
    return _hybrid(text_config(whole), tensors, "Qwen3_5ForCausalLM", _QWEN3_5_INPUTS, sparse=False)


def qwen3_5_moe(whole: HfConfig, tensors: Tensors) -> Mapped:
    config = text_config(whole)
    # Every layer has experts, whatever these keys say.
    fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [], "intermediate_size": 1}
    config = config.with_values({**config.values, **fixed})
    return _hybrid(config, tensors, "Qwen3_5MoeForCausalLM", _QWEN3_5_INPUTS, sparse=True)


def _hybrid(config: HfConfig, tensors: Tensors, architecture: str, inputs: tuple[str, ...], sparse: bool) -> Mapped:
    config = config.with_values({**_DEFAULTS, **config.values})
    config.only("attn_output_gate", True)
    config.only("output_gate_type", "swish")
    attention = read_attention(config, head_size=256, share=0.25, qk_norm=True, output_gate=Matrix())
    attention = attention.with_matrices(bias=config.flag("attention_bias", False))
    spec = read_stack(config, architecture, attention, read_mlp(config))
    if sparse and config.get("num_experts", int, 1):
        spec = with_qwen_experts(spec, config, config.size("shared_expert_intermediate_size", 512))
    mixer = GatedDeltaNet(
        num_heads=config.size("linear_num_value_heads", 32),
        num_groups=config.size("linear_num_key_heads", 16),
        key_size=config.size("linear_key_head_dim", 128),
        value_size=config.size("linear_value_head_dim", 128),
        conv_width=config.size("linear_conv_kernel_dim", 4),
    )
    spec = with_recurrent_layers(spec, config, mixer, _usual_layers(spec, config))
    names = expert_names(spec, tensors) | recurrent_names(mixer, "linear_attn", *inputs)
    for index, name in enumerate(("q_proj", "output_gate")):
        names[f"attention.{name}"] = Rule("self_attn.q_proj", query_or_gate(attention, index))
    return mapped(spec, config, tensors, names, unit_offset=True, ignored=("mtp.*", "*visual.*"))


def _usual_layers(spec: StackSpec, config: HfConfig) -> list[str]:
    period = config.size("full_attention_interval", 4)
    return ["linear_attention" if (index + 1) % period else "full_attention" for index in range(spec.num_layers)]
