"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention, an MLP or experts alone."""

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors, decoder_only, first_present, prefix_of
from model_formats.families.llama_like import Names, read_attention, read_mlp, read_stack
from model_formats.families.recurrent import recurrent_names, refuse_step_limits
from model_formats.families.rules import layer_rules
from model_formats.spec.attention import QKV
from model_formats.spec.feed_forward import Experts, Mlp
from model_formats.spec.recurrent import Mamba2
from model_formats.spec.stack import Layer
from model_formats.spec.weight_formats import Matrix

# The letters of `hybrid_override_pattern`, by the words of `layers_block_type`.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_DEFAULTS = {"num_key_value_heads": 8, "intermediate_size": 21504, "max_position_embeddings": 4096}


def nemotron_h(config: HfConfig, tensors: Tensors) -> Mapped:
    words = config.get("layers_block_type", list[str], config.get("layer_types", list[str], list[str]()))
    pattern = "".join(_LETTERS.get(word, "?") for word in words) or config.get("hybrid_override_pattern", str, "ME*-")
    config = config.with_values({**_DEFAULTS, **config.values, "num_hidden_layers": len(pattern)})
    # transformers reads the rotary keys, `attention_bias` and `sliding_window`, and applies none of them.
    plain = config.with_values({k: v for k, v in config.values.items() if "rope" not in k and "rotary" not in k})
    attention = read_attention(plain, head_size=config.size("attention_head_dim", 128), rope=None)
    mamba = _mamba(config)
    dense = read_mlp(config, "relu2", "mlp_hidden_act", gated=False).with_matrices(bias=config.flag("mlp_bias", False))
    kinds = {"M": Layer(mixer=mamba), "*": Layer(mixer=attention), "-": Layer(feed_forward=dense)}
    if "E" in pattern:
        kinds["E"] = Layer(feed_forward=_experts(config, dense))
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    spec = read_stack(config, "NemotronHForCausalLM", attention, dense, norm_epsilon=epsilon)
    if set(pattern) - set(kinds):
        config.complaints.append("config.json must call each layer linear_attention, full_attention, mlp or moe")
    else:
        spec = replace(spec, layers=tuple(kinds[letter] for letter in pattern))

    names = recurrent_names(mamba, "mixer", "in_proj")
    names |= {f"{block}_norm": "norm" for block in ("recurrent", "attention", "mlp")}
    names |= {f"attention.{name}": f"mixer.{name}" for name in (*QKV, "o_proj")}
    names |= {f"mlp.{name}": f"mixer.{name}" for name in ("up_proj", "down_proj")}
    sparse, expert_names = (index for index, letter in enumerate(pattern) if letter == "E"), _expert_names(tensors)
    names |= {f"layers.{index}.{name}": rule for index in sparse for name, rule in expert_names.items()}
    root = prefix_of(tensors, "backbone.") or prefix_of(tensors, "model.")
    rules = layer_rules(f"{root}layers.{{i}}.", names) | {"final_norm": f"{root}norm_f"}
    embedding = first_present(tensors, f"{root}embedding", f"{root}embeddings")
    return decoder_only(spec, rules, config, tensors, embedding, ignored=("mtp.*",))


def _mamba(config: HfConfig) -> Mamba2:
    config.only("mamba_hidden_act", "silu")
    refuse_step_limits(config, "time_step_limit", "mamba_dt_limit")
    return Mamba2(
        num_heads=config.size("mamba_num_heads", 128),
        num_groups=config.size("mamba_n_groups n_groups", 8),
        key_size=config.size("ssm_state_size", 128),
        value_size=config.size("mamba_head_dim", 64),
        conv_width=config.size("mamba_d_conv conv_kernel", 4),
        conv_bias=config.flag("mamba_conv_bias", config.flag("use_conv_bias", True)),
    ).with_matrices(bias=config.flag("use_bias", False))


def _experts(config: HfConfig, dense: Mlp) -> Experts:
    latent_size = config.size("moe_latent_size", 0) or None
    projection = Matrix(bias=config.flag("mlp_bias", False)) if latent_size else None
    one = replace(dense, intermediate_size=config.size("moe_intermediate_size", 7688)).with_matrices(bias=False)
    return replace(
        one.as_experts(
            config.size("n_routed_experts", 8),
            config.size("num_experts_per_tok", 2),
            config.flag("norm_topk_prob", True),
        ),
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor", 1.0),
        selection_bias=True,
        groups=config.size("n_group", 1),
        top_groups=config.size("topk_group", 1),
        shared_expert=replace(dense, intermediate_size=config.size("moe_shared_expert_intermediate_size", 7688)),
        latent_size=latent_size,
        latent_in_proj=projection,
        latent_out_proj=projection,
    )


def _expert_names(tensors: Tensors) -> Names:
    fused = any(name.endswith(".experts.up_proj") for name in tensors)
    names: Names = {"mlp.router": "mixer.gate", "mlp.router.selection_bias": "mixer.gate.e_score_correction_bias"}
    names |= {"mlp.latent_in_proj": "mixer.fc1_latent_proj", "mlp.latent_out_proj": "mixer.fc2_latent_proj"}
    for name in ("up_proj", "down_proj"):
        names[f"mlp.{name}.weight"] = f"mixer.experts.{name}" if fused else f"mixer.experts.{{e}}.{name}.weight"
        names[f"mlp.shared_expert.{name}"] = f"mixer.shared_experts.{name}"
    return names
