"""Llama, and the families that keep its tensor names."""

import math
from typing import Any

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors, decoder_only, prefix_of
from model_formats.families.rules import Rule, half, layer_rules, plus_one, qkv_rules
from model_formats.spec.stack import MoeSpec, StackSpec


def llama(config: HfConfig, tensors: Tensors) -> Mapped:
    bias = config.flag("attention_bias", False)
    spec = _spec(config, "LlamaForCausalLM", qkv_bias=bias, dense_bias=bias, mlp_bias=config.flag("mlp_bias", False))
    return _mapped(spec, config, tensors)


def mistral(config: HfConfig, tensors: Tensors) -> Mapped:
    spec = _spec(config, "MistralForCausalLM")
    return _mapped(_with_window(spec, config, 4096, range(spec.num_layers)), config, tensors)


def mixtral(config: HfConfig, tensors: Tensors) -> Mapped:
    moe = MoeSpec(num_experts=config.size("num_local_experts", 8), top_k=config.size("num_experts_per_tok", 2))
    spec = _spec(config, "MixtralForCausalLM", base=1e6, moe=moe, norm_epsilon=config.number("rms_norm_eps", 1e-5))
    names: dict[str, Rule | str] = {"mlp.router": "block_sparse_moe.gate"}
    for module, name in (("fc", "w1"), ("gate", "w3"), ("proj", "w2")):
        names[f"mlp.{module}"] = f"block_sparse_moe.experts.{{e}}.{name}"
    if any(name.endswith(".experts.gate_up_proj") for name in tensors):
        # As transformers 5 holds them in memory, and saves them on request.
        names = {
            "mlp.router": "mlp.gate",
            "mlp.fc.weight": Rule("mlp.experts.gate_up_proj", lambda experts: experts.chunk(2, 1)[0]),
            "mlp.gate.weight": Rule("mlp.experts.gate_up_proj", lambda experts: experts.chunk(2, 1)[1]),
            "mlp.proj.weight": "mlp.experts.down_proj",
        }
    return _mapped(_with_window(spec, config), config, tensors, names)


def qwen2(config: HfConfig, tensors: Tensors) -> Mapped:
    return _qwen(_spec(config, "Qwen2ForCausalLM", qkv_bias=True), config, tensors)


def qwen3(config: HfConfig, tensors: Tensors) -> Mapped:
    bias = config.flag("attention_bias", False)
    spec = _spec(config, "Qwen3ForCausalLM", head_size=128, qk_norm=True, qkv_bias=bias, dense_bias=bias)
    return _qwen(spec, config, tensors)


def _qwen(spec: StackSpec, config: HfConfig, tensors: Tensors) -> Mapped:
    if config.flag("use_sliding_window", False):
        sliding = range(config.get("max_window_layers", int, 28), spec.num_layers)
        spec = _with_window(spec, config, 4096, sliding)
    return _mapped(spec, config, tensors)


def gemma(config: HfConfig, tensors: Tensors) -> Mapped:
    spec = _gemma_spec(config, "GemmaForCausalLM", "hidden_act")
    # The first releases say "gelu" and were trained with its tanh form.
    spec = replace(spec, activation="gelu_tanh") if spec.activation == "gelu" else spec
    return _mapped(spec, config, tensors, tie=True, unit_offset=True)


def gemma2(config: HfConfig, tensors: Tensors) -> Mapped:
    spec = replace(
        _gemma_spec(config, "Gemma2ForCausalLM", "hidden_activation"),
        norm_position="sandwich",
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        attention_soft_cap=config.optional("attn_logit_softcapping", 50.0),
        logit_soft_cap=config.optional("final_logit_softcapping", 30.0),
    )
    spec = _with_window(spec, config, 4096, range(0, spec.num_layers, 2))
    names: dict[str, Rule | str] = {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
    return _mapped(spec, config, tensors, names, tie=True, unit_offset=True)


def _gemma_spec(config: HfConfig, architecture: str, activation_key: str) -> StackSpec:
    config.only("use_bidirectional_attention", False)
    bias = config.flag("attention_bias", False)
    spec = _spec(config, architecture, head_size=256, qkv_bias=bias, dense_bias=bias)
    activation = config.activation(activation_key, "gelu_pytorch_tanh")
    return replace(spec, activation=activation, embedding_scale=math.sqrt(spec.hidden_size))


def phi3(config: HfConfig, tensors: Tensors) -> Mapped:
    values, rope = {"original_max_position_embeddings": 4096, **config.values}, config.rope_block().values
    if rope.get("rope_type", rope.get("type")) == "yarn":
        # What the first releases called LongRoPE.
        values["rope_scaling"] = {**rope, "rope_type": "longrope"}
    config = config.with_values(values)
    spec = _spec(config, "Phi3ForCausalLM", share=1.0, norm_epsilon=config.number("rms_norm_eps", 1e-5))
    names = qkv_rules(spec, "self_attn.qkv_proj")
    names |= {"mlp.fc": Rule("mlp.gate_up_proj", half(0)), "mlp.gate": Rule("mlp.gate_up_proj", half(1))}
    return _mapped(_with_window(spec, config), config, tensors, names)


def starcoder2(config: HfConfig, tensors: Tensors) -> Mapped:
    bias = config.flag("use_bias", True)
    spec = replace(
        _spec(config, "Starcoder2ForCausalLM", qkv_bias=bias, dense_bias=bias, mlp_bias=bias),
        norm="layer",
        norm_epsilon=config.number("norm_epsilon", 1e-5),
        activation=config.activation("hidden_act", "gelu_pytorch_tanh"),
        gated=False,
    )
    spec = _with_window(spec, config)
    names: dict[str, Rule | str] = {"mlp.fc": "mlp.c_fc", "mlp.proj": "mlp.c_proj"}
    return _mapped(spec, config, tensors, names, tie=True, keys={"gpt_variant": "starcoder2"})


def nemotron(config: HfConfig, tensors: Tensors) -> Mapped:
    bias = config.flag("attention_bias", False)
    spec = replace(
        _spec(config, "NemotronForCausalLM", share=0.5, qkv_bias=bias, dense_bias=bias),
        norm="layer",
        norm_epsilon=config.number("norm_eps", 1e-5),
        activation=config.activation("hidden_act", "relu2"),
        gated=False,
        mlp_bias=config.flag("mlp_bias", False),
    )
    return _mapped(spec, config, tensors, {"mlp.fc": "mlp.up_proj"}, unit_offset=True, keys={"gpt_variant": "nemotron"})


def _spec(
    config: HfConfig,
    architecture: str,
    head_size: int = 0,
    base: float = 10000.0,
    share: float | None = None,
    **fields: Any,
) -> StackSpec:
    """`head_size`, `base` and `share` are the family's defaults; `fields` replace what the config says."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", head_size or max(hidden // heads, 1))
    spec = StackSpec(
        architecture=architecture,
        dtype="float32",
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=config.size("intermediate_size"),
        num_layers=config.size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        norm="rms",
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        activation=config.activation("hidden_act", "silu"),
        gated=True,
        attention_scale=head_size**-0.5,
        **config.rope(head_size, config.size("max_position_embeddings", 2048), base, share),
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
    elif size and size < spec.max_positions and "sliding_attention" in kinds:
        return replace(spec, windows=tuple(int(size) if kind == "sliding_attention" else None for kind in kinds))
    return spec


_LAYER: dict[str, Rule | str] = {
    "attention_norm": "input_layernorm",
    "attention.q": "self_attn.q_proj",
    "attention.k": "self_attn.k_proj",
    "attention.v": "self_attn.v_proj",
    "attention.dense": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.fc": "mlp.gate_proj",
    "mlp.gate": "mlp.up_proj",
    "mlp.proj": "mlp.down_proj",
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
