"""Mixtures of experts with plain attention: Mixtral, Qwen and GLM."""

from collections.abc import Callable

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import Names, mapped, read_attention, read_mlp, read_stack, with_windows
from model_formats.families.rules import Rule
from model_formats.spec.feed_forward import Experts, Mlp, mlp
from model_formats.spec.stack import StackSpec

_MATRICES = ("gate_proj", "up_proj", "down_proj")


def mixtral(config: HfConfig, tensors: Tensors) -> Mapped:
    experts = read_mlp(config).as_experts(config.size("num_local_experts", 8), config.size("num_experts_per_tok", 2))
    epsilon = config.number("rms_norm_eps", 1e-5)
    spec = read_stack(config, "MixtralForCausalLM", read_attention(config, base=1e6), experts, norm_epsilon=epsilon)
    names = expert_names(spec, tensors)
    if not has_fused_experts(tensors):
        names = {"mlp.router": "block_sparse_moe.gate"}
        for matrix, name in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
            names[f"mlp.{matrix}"] = f"block_sparse_moe.experts.{{e}}.{name}"
    return mapped(with_windows(spec, config), config, tensors, names)


def qwen2_moe(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = read_attention(config).with_biases(qkv=config.flag("qkv_bias", True), output=False)
    spec = read_stack(config, "Qwen2MoeForCausalLM", attention, read_mlp(config))
    spec = with_qwen_experts(spec, config, config.size("shared_expert_intermediate_size", 5632))
    if config.flag("use_sliding_window", False):
        spec = with_windows(spec, config, 4096, range(0, config.get("max_window_layers", int, 28), 2))
    return mapped(spec, config, tensors, expert_names(spec, tensors))


def qwen3_moe(config: HfConfig, tensors: Tensors, may_be_transposed: bool = False) -> Mapped:
    attention = read_attention(config, qk_norm=True).with_matrices(bias=config.flag("attention_bias", False))
    spec = with_qwen_experts(read_stack(config, "Qwen3MoeForCausalLM", attention, read_mlp(config)), config)
    if config.flag("use_sliding_window", False):
        spec = with_windows(spec, config, 4096)
    names = expert_names(spec, tensors)
    if may_be_transposed and has_fused_experts(tensors):
        names |= _either_way_round(names, spec.hidden_size)
    return mapped(spec, config, tensors, names)


def glm4_moe(config: HfConfig, tensors: Tensors) -> Mapped:
    attention = read_attention(config, share=0.5, qk_norm=config.flag("use_qk_norm", False))
    attention = attention.with_biases(qkv=config.flag("attention_bias", False), output=False)
    epsilon = config.number("rms_norm_eps", 1e-5)
    spec = read_stack(config, "Glm4MoeForCausalLM", attention, read_mlp(config), norm_epsilon=epsilon)
    require_sigmoid_routing(config)
    dense_layers = config.get("first_k_dense_replace", int, 1)
    spec = with_experts(spec, sigmoid_experts(config), lambda index: index >= dense_layers)
    names = expert_names(spec, tensors, shared="shared_experts")
    return mapped(spec, config, tensors, names, ignored=mtp_layers(spec, config))


def with_qwen_experts(spec: StackSpec, config: HfConfig, shared_size: int = 0) -> StackSpec:
    dense = spec.blocks(Mlp)[0]
    experts = replace(dense, intermediate_size=config.size("moe_intermediate_size")).as_experts(
        config.size("num_experts num_local_experts"),
        config.size("num_experts_per_tok"),
        config.flag("norm_topk_prob", False),
    )
    if shared_size:
        experts = replace(experts, shared_expert=replace(dense, intermediate_size=shared_size), shared_gate=True)
    step = config.size("decoder_sparse_step", 1)
    dense_layers: list[int] = config.get("mlp_only_layers", list[int], [])
    return with_experts(spec, experts, lambda index: index not in dense_layers and (index + 1) % step == 0)


def sigmoid_experts(config: HfConfig) -> Experts:
    """DeepSeek-V3's routing and shared experts, which GLM has too."""
    one = mlp(config.size("moe_intermediate_size"), config.activation("hidden_act", "silu"), gated=True)
    shared_size = one.intermediate_size * config.get("n_shared_experts", int, 1)
    return replace(
        one.as_experts(
            config.size("n_routed_experts"), config.size("num_experts_per_tok"), config.on_if_absent("norm_topk_prob")
        ),
        scoring="sigmoid",
        scale=config.number("routed_scaling_factor", 1.0),
        selection_bias=True,
        groups=config.size("n_group", 1),
        top_groups=config.size("topk_group", 1),
        shared_expert=replace(one, intermediate_size=shared_size) if shared_size else None,
    )


def require_sigmoid_routing(config: HfConfig) -> None:
    """transformers ignores these keys, which choose another routing in DeepSeek's own code."""
    config.only("scoring_func", "sigmoid")
    config.only("topk_method", "noaux_tc")


def with_experts(spec: StackSpec, experts: Experts, is_sparse: Callable[[int], bool]) -> StackSpec:
    layers = (replace(layer, feed_forward=experts) if is_sparse(i) else layer for i, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers))


def mtp_layers(spec: StackSpec, config: HfConfig) -> tuple[str, ...]:
    """Layers for multi-token prediction lie past the last. They change no result."""
    count = config.get("num_nextn_predict_layers", int, config.get("num_mtp_layers", int, 1))
    return tuple(f"*layers.{spec.num_layers + index}.*" for index in range(min(count, 16)))


def expert_names(spec: StackSpec, tensors: Tensors, shared: str = "shared_expert") -> Names:
    """For the layers that have experts."""
    names = routed_experts(tensors, "mlp.experts")
    names |= {f"mlp.shared_expert.{name}": f"mlp.{shared}.{name}" for name in _MATRICES}
    names |= {"mlp.router": "mlp.gate", "mlp.shared_gate": "mlp.shared_expert_gate"}
    names["mlp.router.selection_bias"] = "mlp.gate.e_score_correction_bias"
    sparse = [index for index, layer in enumerate(spec.layers) if isinstance(layer.feed_forward, Experts)]
    return {f"layers.{index}.{name}": rule for index in sparse for name, rule in names.items()}


def routed_experts(tensors: Tensors, module: str) -> Names:
    """Fused, as transformers 5 holds them, or each expert's matrices apart, as version 4 and quantizers save them."""
    if has_fused_experts(tensors):
        return fused_experts(f"{module}.gate_up_proj", f"{module}.down_proj")
    return {f"mlp.{name}": f"{module}.{{e}}.{name}" for name in _MATRICES}


def fused_experts(gate_up_proj: str, down_proj: str) -> Names:
    """From tensors of the shapes [experts, 2 * inner, hidden] and [experts, hidden, inner]."""
    return {
        "mlp.gate_proj.weight": Rule(gate_up_proj, lambda fused: fused.chunk(2, 1)[0]),
        "mlp.up_proj.weight": Rule(gate_up_proj, lambda fused: fused.chunk(2, 1)[1]),
        "mlp.down_proj.weight": down_proj,
    }


def _either_way_round(names: Names, hidden_size: int) -> Names:
    """Qwen3-VL's published experts have their inputs first. Only the shape says so, to transformers too."""

    def upright(rule: Rule | str, hidden_axis: int) -> Rule:
        own = Rule(rule) if isinstance(rule, str) else rule
        return Rule(own.sources, lambda w: own.transform(w if w.shape[hidden_axis] == hidden_size else w.mT))

    axes = {"mlp.gate_proj.weight": -1, "mlp.up_proj.weight": -1, "mlp.down_proj.weight": -2}
    return {name: upright(rule, axes[key]) for name, rule in names.items() if (key := name.split(".", 2)[2]) in axes}


def has_fused_experts(tensors: Tensors) -> bool:
    """A layer for multi-token prediction may be stored the other way."""
    return any(name.endswith(".experts.gate_up_proj") and not name.startswith("mtp.") for name in tensors)
