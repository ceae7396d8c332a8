"""Llama, and dense families that differ from it in little."""

from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import Names, mapped, read_attention, read_mlp, read_stack, with_windows
from model_formats.families.rules import Rule, half, qkv_rules
from model_formats.spec.attention import Attention


def llama(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = read_attention(config).with_matrices(bias=config.flag("attention_bias", False))
    feed_forward = read_mlp(config).with_matrices(bias=config.flag("mlp_bias", False))
    return mapped(read_stack(config, "LlamaForCausalLM", attention, feed_forward), config, tensors)


def mistral(config: HfConfig, tensors: Tensors) -> Mapped:
    spec = read_stack(config, "MistralForCausalLM", read_attention(config), read_mlp(config))
    return mapped(with_windows(spec, config, 4096, range(spec.num_layers)), config, tensors)


def qwen2(config: HfConfig, tensors: Tensors) -> Mapped:
    return _qwen(config, tensors, "Qwen2ForCausalLM", read_attention(config).with_biases(qkv=True, output=False))


def qwen3(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = read_attention(config, head_size=128, qk_norm=True).with_matrices(
        bias=config.flag("attention_bias", False)
    )
    return _qwen(config, tensors, "Qwen3ForCausalLM", attention)


def _qwen(config: HfConfig, tensors: Tensors, architecture: str, attention: Attention) -> Mapped:
    spec = read_stack(config, architecture, attention, read_mlp(config))
    if config.flag("use_sliding_window", False):
        sliding = range(config.get("max_window_layers", int, 28), spec.num_layers)
        spec = with_windows(spec, config, 4096, sliding)
    return mapped(spec, config, tensors)


def phi3(config: HfConfig, tensors: Tensors) -> Mapped:
    values, rope = {"original_max_position_embeddings": 4096, **config.values}, config.rope_block().values
    if rope.get("rope_type", rope.get("type")) == "yarn":
        # What the first releases called LongRoPE.
        values["rope_scaling"] = {**rope, "rope_type": "longrope"}
    config = config.with_values(values)
    attention = read_attention(config, share=1.0)
    spec = read_stack(
        config, "Phi3ForCausalLM", attention, read_mlp(config), norm_epsilon=config.number("rms_norm_eps", 1e-5)
    )
    names = qkv_rules(attention, "self_attn.qkv_proj")
    names |= {"mlp.gate_proj": Rule("mlp.gate_up_proj", half(0)), "mlp.up_proj": Rule("mlp.gate_up_proj", half(1))}
    return mapped(with_windows(spec, config), config, tensors, names)


def starcoder2(config: HfConfig, tensors: Tensors) -> Mapped:
    bias = config.flag("use_bias", True)
    attention = read_attention(config).with_matrices(bias=bias)
    feed_forward = read_mlp(config, "gelu_pytorch_tanh", gated=False).with_matrices(bias=bias)
    epsilon = config.number("norm_epsilon", 1e-5)
    spec = read_stack(config, "Starcoder2ForCausalLM", attention, feed_forward, norm="layer", norm_epsilon=epsilon)
    names: Names = {"mlp.up_proj": "mlp.c_fc", "mlp.down_proj": "mlp.c_proj"}
    return mapped(with_windows(spec, config), config, tensors, names, tie=True, keys={"gpt_variant": "starcoder2"})


def nemotron(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = read_attention(config, share=0.5).with_matrices(bias=config.flag("attention_bias", False))
    feed_forward = read_mlp(config, "relu2", gated=False).with_matrices(bias=config.flag("mlp_bias", False))
    epsilon = config.number("norm_eps", 1e-5)
    spec = read_stack(config, "NemotronForCausalLM", attention, feed_forward, norm="layer", norm_epsilon=epsilon)
    return mapped(spec, config, tensors, unit_offset=True, keys={"gpt_variant": "nemotron"})
