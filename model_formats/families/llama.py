"""Llama, and the families that keep its tensor names."""

import math
from typing import Any

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors, decoder_only, prefix_of
from model_formats.families.rules import Rule, half, layer_rules, plus_one, qkv_rules
from model_formats.spec.attention import QKV, Attention
from model_formats.spec.feed_forward import Experts, Mlp, mlp
from model_formats.spec.stack import Layer, StackSpec


def llama(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = _attention(config).with_matrices(bias=config.flag("attention_bias", False))
    feed_forward = _mlp(config).with_matrices(bias=config.flag("mlp_bias", False))
    return _mapped(_spec(config, "LlamaForCausalLM", attention, feed_forward), config, tensors)


def mistral(config: HfConfig, tensors: Tensors) -> Mapped:
    spec = _spec(config, "MistralForCausalLM", _attention(config), _mlp(config))
    return _mapped(_with_window(spec, config, 4096, range(spec.num_layers)), config, tensors)


def mixtral(config: HfConfig, tensors: Tensors) -> Mapped:
    experts = _mlp(config).as_experts(config.size("num_local_experts", 8), config.size("num_experts_per_tok", 2))
    epsilon = config.number("rms_norm_eps", 1e-5)
    spec = _spec(config, "MixtralForCausalLM", _attention(config, base=1e6), experts, norm_epsilon=epsilon)
    names: dict[str, Rule | str] = {"mlp.router": "block_sparse_moe.gate"}
    for matrix, name in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
        names[f"mlp.{matrix}"] = f"block_sparse_moe.experts.{{e}}.{name}"
    if any(name.endswith(".experts.gate_up_proj") for name in tensors):
        # As transformers 5 holds them in memory, and saves them on request.
        names = {
            "mlp.router": "mlp.gate",
            "mlp.gate_proj.weight": Rule("mlp.experts.gate_up_proj", lambda fused: fused.chunk(2, 1)[0]),
            "mlp.up_proj.weight": Rule("mlp.experts.gate_up_proj", lambda fused: fused.chunk(2, 1)[1]),
            "mlp.down_proj.weight": "mlp.experts.down_proj",
        }
    return _mapped(_with_window(spec, config), config, tensors, names)


def qwen2(config: HfConfig, tensors: Tensors) -> Mapped:
    return _qwen(config, tensors, "Qwen2ForCausalLM", _attention(config).with_biases(qkv=True, output=False))


def qwen3(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = _attention(config, head_size=128, qk_norm=True).with_matrices(bias=config.flag("attention_bias", False))
    return _qwen(config, tensors, "Qwen3ForCausalLM", attention)


def _qwen(config: HfConfig, tensors: Tensors, architecture: str, attention: Attention) -> Mapped:
    spec = _spec(config, architecture, attention, _mlp(config))
    if config.flag("use_sliding_window", False):
        sliding = range(config.get("max_window_layers", int, 28), spec.num_layers)
        spec = _with_window(spec, config, 4096, sliding)
    return _mapped(spec, config, tensors)


def gemma(config: HfConfig, tensors: Tensors) -> Mapped:
    spec = _gemma_spec(config, "GemmaForCausalLM", "hidden_act")
    # The first releases say "gelu" and were trained with its tanh form.
    spec = spec.map(Mlp, lambda block: replace(block, activation="gelu_tanh") if block.activation == "gelu" else block)
    return _mapped(spec, config, tensors, tie=True, unit_offset=True)


def gemma2(config: HfConfig, tensors: Tensors) -> Mapped:
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    soft_cap = config.optional("attn_logit_softcapping", 50.0)
    spec = _gemma_spec(config, "Gemma2ForCausalLM", "hidden_activation", scale=scale, soft_cap=soft_cap)
    spec = replace(spec, norm_position="sandwich", logit_soft_cap=config.optional("final_logit_softcapping", 30.0))
    spec = _with_window(spec, config, 4096, range(0, spec.num_layers, 2))
    names: dict[str, Rule | str] = {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
    return _mapped(spec, config, tensors, names, tie=True, unit_offset=True)


def _gemma_spec(config: HfConfig, architecture: str, activation_key: str, **attention_fields: Any) -> StackSpec:
    config.only("use_bidirectional_attention", False)
    attention = _attention(config, head_size=256, **attention_fields)
    attention = attention.with_matrices(bias=config.flag("attention_bias", False))
    spec = _spec(config, architecture, attention, _mlp(config, "gelu_pytorch_tanh", activation_key))
    return replace(spec, embedding_scale=math.sqrt(spec.hidden_size))


def phi3(config: HfConfig, tensors: Tensors) -> Mapped:
    values, rope = {"original_max_position_embeddings": 4096, **config.values}, config.rope_block().values
    if rope.get("rope_type", rope.get("type")) == "yarn":
        # What the first releases called LongRoPE.
        values["rope_scaling"] = {**rope, "rope_type": "longrope"}
    config = config.with_values(values)
    attention = _attention(config, share=1.0)
    spec = _spec(config, "Phi3ForCausalLM", attention, _mlp(config), norm_epsilon=config.number("rms_norm_eps", 1e-5))
    names = qkv_rules(attention, "self_attn.qkv_proj")
    names |= {"mlp.gate_proj": Rule("mlp.gate_up_proj", half(0)), "mlp.up_proj": Rule("mlp.gate_up_proj", half(1))}
    return _mapped(_with_window(spec, config), config, tensors, names)


def starcoder2(config: HfConfig, tensors: Tensors) -> Mapped:
    bias = config.flag("use_bias", True)
    attention = _attention(config).with_matrices(bias=bias)
    feed_forward = _mlp(config, "gelu_pytorch_tanh", gated=False).with_matrices(bias=bias)
    epsilon = config.number("norm_epsilon", 1e-5)
    spec = _spec(config, "Starcoder2ForCausalLM", attention, feed_forward, norm="layer", norm_epsilon=epsilon)
    names: dict[str, Rule | str] = {"mlp.up_proj": "mlp.c_fc", "mlp.down_proj": "mlp.c_proj"}
    return _mapped(_with_window(spec, config), config, tensors, names, tie=True, keys={"gpt_variant": "starcoder2"})


def nemotron(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = _attention(config, share=0.5).with_matrices(bias=config.flag("attention_bias", False))
    feed_forward = _mlp(config, "relu2", gated=False).with_matrices(bias=config.flag("mlp_bias", False))
    epsilon = config.number("norm_eps", 1e-5)
    spec = _spec(config, "NemotronForCausalLM", attention, feed_forward, norm="layer", norm_epsilon=epsilon)
    return _mapped(spec, config, tensors, unit_offset=True, keys={"gpt_variant": "nemotron"})


def _attention(
    config: HfConfig, head_size: int = 0, base: float = 10000.0, share: float | None = None, **fields: Any
) -> Attention:
    """`head_size`, `base` and `share` are the family's defaults; `fields` replace what the config says."""
    heads = config.size("num_attention_heads")
    head_size = config.size("head_dim", head_size or max(config.size("hidden_size") // heads, 1))
    attention = Attention(
        num_heads=heads,
        num_kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        scale=head_size**-0.5,
        rope=config.rope(head_size, _positions(config), base, share),
    )
    return replace(attention, **fields)


def _mlp(config: HfConfig, activation: str = "silu", key: str = "hidden_act", gated: bool = True) -> Mlp:
    return mlp(config.size("intermediate_size"), config.activation(key, activation), gated=gated)


def _positions(config: HfConfig) -> int:
    return config.size("max_position_embeddings", 2048)


def _spec(
    config: HfConfig, architecture: str, attention: Attention, feed_forward: Mlp | Experts, **fields: Any
) -> StackSpec:
    """With the same layer throughout. `fields` replace what the config says."""
    spec = StackSpec(
        architecture=architecture,
        dtype="float32",
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_positions=config.context_length(attention.rope, _positions(config)),
        norm="rms",
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        layers=Layer(mixer=attention, feed_forward=feed_forward).repeated(config.size("num_hidden_layers")),
    )
    return replace(spec, **fields)


def _with_window(
    spec: StackSpec, config: HfConfig, usual_size: int | None = None, sliding: range | None = None
) -> StackSpec:
    """`sliding` is for a family whose layers can differ: those with the window, unless the config lists them."""
    size, layers = config.optional("sliding_window", usual_size), range(spec.num_layers)
    kinds = ["sliding_attention" if sliding is None or i in sliding else "full_attention" for i in layers]
    if sliding is not None:
        kinds = config.get("layer_types", list[str], kinds)
    elif size:
        config.only("layer_types", kinds)
    if len(kinds) != spec.num_layers or set(kinds) - {"sliding_attention", "full_attention"}:
        config.complaints.append("layer_types in config.json must call each layer sliding_attention or full_attention")
    elif size and size < spec.max_positions:
        windowed = spec.map(Attention, lambda attention: replace(attention, window=int(size)))
        chosen = (windowed if kind == "sliding_attention" else spec for kind in kinds)
        return replace(spec, layers=tuple(stack.layers[index] for index, stack in enumerate(chosen)))
    return spec


_LAYER: dict[str, Rule | str] = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"attention.{name}": f"self_attn.{name}" for name in (*QKV, "o_proj", "q_norm", "k_norm")},
    **{f"mlp.{name}": f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")},
}


def _mapped(
    spec: StackSpec,
    config: HfConfig,
    tensors: Tensors,
    names: dict[str, Rule | str] | None = None,
    tie: bool = False,
    unit_offset: bool = False,
    keys: dict[str, str] | None = None,
) -> Mapped:
    root = prefix_of(tensors, "model.")
    rules = layer_rules(f"{root}layers.{{i}}.", _LAYER | (names or {})) | {"final_norm": f"{root}norm"}
    if unit_offset:
        norms = {name: source for name, source in rules.items() if name.endswith("_norm")}
        rules |= {f"{name}.weight": Rule(f"{source}.weight", plus_one) for name, source in norms.items()}
    return decoder_only(spec, rules, config, tensors, f"{root}embed_tokens", tie=tie, keys=keys)
