"""Gemma 4's text model, also from within the wrapper that takes pictures and sound."""

import math
from typing import Any

from msgspec.structs import asdict, replace

from model_formats.families.experts import routed_experts
from model_formats.families.gemma import SANDWICH_NORMS
from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.llama_like import (
    Names,
    mapped,
    read_attention,
    read_mlp,
    read_stack,
    text_config,
    text_root,
    with_windows,
)
from model_formats.families.rules import Rule, Stack, Transform, rows
from model_formats.spec.attention import Attention
from model_formats.spec.feed_forward import Mlp, NormedExperts
from model_formats.spec.layer_embedding import LayerEmbedding
from model_formats.spec.rope import LinearScaling
from model_formats.spec.stack import Layer, StackSpec

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NAMES: Names = SANDWICH_NORMS | {
    "gain.weight": "layer_scalar",
    "embedding.gate_proj": "per_layer_input_gate",
    "embedding.o_proj": "per_layer_projection",
    "embedding_output_norm": "post_per_layer_input_norm",
}
_EXPERTS: Names = {
    **{f"mlp.shared_expert.{name}": f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")},
    "mlp.router": "router.proj",
    "mlp.router_norm.weight": Rule("router.scale", lambda scale: scale.float() / math.sqrt(len(scale))),
    "mlp.router.gains": "router.per_expert_scale",
    "mlp.shared_norm": "pre_feedforward_layernorm",
    "mlp.shared_output_norm": "post_feedforward_layernorm_1",
    "mlp.routed_norm": "pre_feedforward_layernorm_2",
    "mlp.routed_output_norm": "post_feedforward_layernorm_2",
}
_TOWERS = ("*vision_tower.*", "*audio_tower.*", "*embed_vision.*", "*embed_audio.*")
_PLACEHOLDERS = {"image_token_id": 258880, "audio_token_id": 258881, "video_token_id": 258884}


def gemma4(whole: HfConfig, tensors: Tensors) -> Mapped:
    config = text_config(whole).with_defaults(max_position_embeddings=131072, rope_parameters=_ROPES)
    # "vision" concerns only the tokens of pictures.
    config.only("use_bidirectional_attention", "vision")
    dense = read_mlp(config, "gelu_pytorch_tanh", "hidden_activation")
    spec = read_stack(config, "Gemma4ForCausalLM", _attention(config, _SLIDING, {}), dense, norm_position="sandwich")
    usual = [_SLIDING if (index + 1) % 6 else _FULL for index in range(spec.num_layers)]
    # transformers makes the last layer a full one, whatever the config says.
    kinds = [*config.get("layer_types", list[str], usual)[:-1], _FULL]
    if len(kinds) == spec.num_layers:
        spec = replace(spec, layers=_layers(config, kinds, dense))
    spec = replace(
        with_windows(spec, config.with_values({**config.values, "layer_types": kinds}), 512, ()),
        read_as=_placeholders(whole, spec.vocab_size),
        embedding_scale=math.sqrt(spec.hidden_size),
        logit_soft_cap=config.optional("final_logit_softcapping", None),
    )
    # The published files have keys and values for the layers that never use theirs.
    sharing = [index for index, block in enumerate(spec.blocks(Attention)) if block.kv_layer is not None]
    unused = tuple(f"*layers.{index}.self_attn.[kv]_*" for index in sharing)
    names = _NAMES | (_EXPERTS | routed_experts(tensors, "experts") if spec.blocks(NormedExperts) else {})
    result = mapped(spec, config, tensors, names, tie=True, ignored=_TOWERS + unused)
    rules = {**result.decoder.rules, **_embedding_rules(spec, text_root(tensors))}
    return Mapped(decoder=Stack(result.decoder.spec, rules), ignored=result.ignored)


def _placeholders(whole: HfConfig, vocab_size: int) -> tuple[tuple[int, int], ...]:
    """The wrapper reads a placeholder as padding where no picture, sound or video takes its place."""
    if "text_config" not in whole.values:
        return ()
    if not 0 <= (padding := text_config(whole).get("pad_token_id", int, 0)) < vocab_size:
        whole.complaints.append(f"the padding token {padding} is outside the vocabulary")
    ids = (whole.get(key, int, usual) for key, usual in _PLACEHOLDERS.items())
    return tuple((token, padding) for token in ids if 0 <= token < vocab_size)


def _layers(config: HfConfig, kinds: list[str], dense: Mlp) -> tuple[Layer, ...]:
    first_sharing = max(len(kinds) - config.get("num_kv_shared_layers", int, 0), 0)
    last_of_kind = {kind: index for index, kind in enumerate(kinds[:first_sharing])}
    wide = replace(dense, intermediate_size=dense.intermediate_size * (1 + config.flag("use_double_wide_mlp", False)))
    overrides, embedding = _overrides(config, kinds), _embedding(config, dense)
    layers = []
    for index, kind in enumerate(kinds):
        attention, mlp = _attention(config, kind, overrides.get(index, {})), dense
        if index >= first_sharing:
            if kind not in last_of_kind:
                config.complaints.append(f"num_kv_shared_layers leaves no {kind} layer with keys of its own")
            attention, mlp = replace(attention, kv_layer=last_of_kind.get(kind)), wide
        feed_forward = _experts(config, mlp) if config.flag("enable_moe_block", False) else mlp
        layers.append(Layer(mixer=attention, feed_forward=feed_forward, embedding=embedding, gain=True))
    return tuple(layers)


def _overrides(config: HfConfig, kinds: list[str]) -> dict[int, dict[str, Any]]:
    """By layer. The published configs have two keys for the full layers, and transformers saves a table."""
    full = {"head_dim": config.size("global_head_dim", 512)}
    if config.flag("attention_k_eq_v", False) and (heads := config.size("num_global_key_value_heads", 0)):
        full["num_key_value_heads"] = heads
    usual: dict[int, dict[str, Any]] = {index: full for index, kind in enumerate(kinds) if kind == _FULL}
    given = config.get("per_layer_config", dict[str, dict[str, Any]], {str(i): each for i, each in usual.items()})
    known = {"head_dim", "num_key_value_heads"}
    if any(not index.isdecimal() or each.keys() - known for index, each in given.items()):
        config.complaints.append("per_layer_config may only set head_dim and num_key_value_heads, by a layer's number")
        return usual
    return {int(index): each for index, each in given.items()}


def _attention(config: HfConfig, kind: str, overrides: dict[str, Any]) -> Attention:
    block = config.section("rope_parameters").section(kind)
    proportional = block.values.get("rope_type") == "proportional"
    rope = {"rope_theta": block.values.get("rope_theta")} if proportional else block.values
    attention = read_attention(
        config.with_values({**config.values, **overrides, "rope_parameters": rope}),
        head_size=256,
        scale=1.0,
        qk_norm=True,
        v_norm=True,
        values_from_keys=kind == _FULL and config.flag("attention_k_eq_v", False),
    )
    if proportional and attention.rope:
        pairs, factor = (
            int(block.number("partial_rotary_factor", 1) * attention.head_size // 2),
            block.number("factor", 1),
        )
        scaling = None if factor == 1 else LinearScaling(factor=factor)
        attention = replace(attention, rope=replace(attention.rope, turning_pairs=pairs, scaling=scaling))
    return attention.with_matrices(bias=config.flag("attention_bias", False))


def _experts(config: HfConfig, dense: Mlp) -> NormedExperts:
    one = replace(dense, intermediate_size=config.size("moe_intermediate_size"))
    experts = one.as_experts(config.size("num_experts"), config.size("top_k_experts"))
    return NormedExperts(**asdict(replace(experts, shared_expert=dense)))


def _embedding(config: HfConfig, dense: Mlp) -> LayerEmbedding | None:
    if not (size := config.get("hidden_size_per_layer_input", int, 256)):
        return None
    return LayerEmbedding(
        size=size,
        vocab_size=config.size("vocab_size_per_layer_input", 262144),
        activation=dense.activation,
        virtual_id=config.get("pad_token_id", int, 0),
    )


def _embedding_rules(spec: StackSpec, root: str) -> Names:
    """The source has one table and one projection for all layers, side by side."""
    rules: Names = {"layers.{i}.embedding.norm": f"{root}per_layer_projection_norm"}
    for index, block in enumerate(spec.blocks(LayerEmbedding)):
        own, name = (index * block.size, (index + 1) * block.size), f"layers.{index}.embedding"
        rules[f"{name}.table"] = Rule(f"{root}embed_tokens_per_layer", _columns(*own))
        rules[f"{name}.token_proj"] = Rule(f"{root}per_layer_model_projection", rows(*own))
    return rules


def _columns(start: int, stop: int) -> Transform:
    return lambda tensor: tensor[:, start:stop]
