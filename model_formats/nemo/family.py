"""Megatron's GPT, which is every NeMo model type: its config as a spec, and where its tensors lie."""

import math
from collections.abc import Iterator
from typing import Literal

import torch

from model_formats.families.rules import Rule, Stack, Transform, plus_one, qkv_rules, rows
from model_formats.nemo.config import MODEL_TYPES, Config
from model_formats.nemo.names import EMBEDDING
from model_formats.nemo.weights import Weights, gated_half
from model_formats.spec.attention import Attention
from model_formats.spec.feed_forward import Experts, FeedForward, Mlp, mlp
from model_formats.spec.rope import LinearScaling, Llama3Scaling, RopeSpec, Scaling
from model_formats.spec.stack import Layer, StackSpec
from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument
from service_core.options.build import Dtype

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mixtral": "LlamaForCausalLM",
    "gemma": "GemmaForCausalLM",
    "falcon": "FalconForCausalLM",
}
_ALIASES = {"nemotron": "gptnext", "mistral": "llama", "starcoder2": "starcoder"}
_DTYPES: dict[torch.dtype, Dtype] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_POSITIONS = "embedding.position_embeddings.weight"
_HEAD = "output_layer.weight"
_LAYER = "decoder.layers.{i}"
_FIRST = "decoder.layers.0"


def model_type(config: Config, requested: str | None) -> str:
    """It picks the TensorRT-LLM class and whether prompts get a BOS token. The config decides the arithmetic."""
    if requested:
        name = _ALIASES.get(requested.lower(), requested.lower())
        if name not in MODEL_TYPES:
            raise InvalidArgument(
                "UNKNOWN_MODEL_TYPE", f"model_type {requested!r} is not one of {', '.join(MODEL_TYPES)}."
            )
        return name
    if config.model_type:
        return config.model_type
    if config.parallel_attention or config.new_decoder_architecture:
        return "falcon"
    if config.normalization == "rmsnorm" and config.gated_linear_unit and config.position_embedding_type == "rope":
        return "gemma" if config.apply_embedding_scaling else "mixtral" if config.num_moe_experts else "llama"
    return "gptnext" if config.position_embedding_type == "rope" else "gpt"


def complaints(config: Config, kind: str, weights: Weights) -> Iterator[str]:
    yield from config.complaints
    if config.num_attention_heads % (config.num_query_groups or 1):
        yield f"num_query_groups={config.num_query_groups} does not divide the {config.num_attention_heads} heads"
    if config.window_size and config.window_size[1] > 0:
        yield f"window_size={list(config.window_size)} lets a token see later ones"
    if config.scale_positional_embedding and (config.seq_len_interpolation_factor or 1) != 1:
        yield "seq_len_interpolation_factor is not supported together with Llama 3.1's scaling"
    if config.num_moe_experts and config.moe_router_topk > config.num_moe_experts:
        yield f"moe_router_topk={config.moe_router_topk} is more than the {config.num_moe_experts} experts"
    if config.apply_embedding_scaling and config.position_embedding_type == "learned_absolute":
        yield "apply_embedding_scaling is not supported together with learned positions"
    if kind == "gemma" and not config.apply_embedding_scaling:
        yield "model_type=gemma scales embeddings, but the config does not set apply_embedding_scaling"
    if kind == "falcon" and (config.normalization == "rmsnorm" or config.gated_linear_unit):
        yield "model_type=falcon does not fit a model with RMSNorm or a gated MLP; leave model_type unset"
    found = weights.slices, weights.stages
    expected = config.tensor_model_parallel_size, config.pipeline_model_parallel_size
    if weights.stages and (found[0] < expected[0] or weights.stages < expected[1]):
        yield f"the config has {expected} tensor and pipeline ranks, but the rank folders make only {found}"


def spec(config: Config, kind: str, weights: Weights) -> StackSpec:
    embedding = _find(weights, EMBEDDING, "embed_tokens.weight")
    if embedding is None or embedding.ndim != 2:
        raise InvalidArgument("MISSING_TENSOR", f"The checkpoint has no matrix {EMBEDDING}.")
    learned = config.position_embedding_type == "learned_absolute"
    positions = _find(weights, _POSITIONS) if learned else None
    layer = Layer(mixer=_attention(config, weights, rotary=not learned), feed_forward=_feed_forward(config, weights))
    return StackSpec(
        architecture=_ARCHITECTURES.get(kind, "GPTForCausalLM"),
        dtype=config.dtype or _DTYPES.get(embedding.dtype, "float32"),
        vocab_size=embedding.shape[0],
        hidden_size=config.hidden_size,
        max_positions=min((config.seq_length, *(positions.shape[:1] if positions else ()))),
        norm="rms" if config.normalization == "rmsnorm" else "layer",
        norm_epsilon=config.layernorm_epsilon,
        parallel_residual=_parallel_residual(config, kind, weights),
        learned_positions=learned,
        embedding_scale=math.sqrt(config.hidden_size) if config.apply_embedding_scaling else 1.0,
        tied_head=config.share_embeddings_and_output_weights and not _has_own_head(weights, embedding),
        layers=layer.repeated(config.num_layers),
    )


def _attention(config: Config, weights: Weights, rotary: bool) -> Attention:
    head_size = config.kv_channels or max(1, config.hidden_size // config.num_attention_heads)
    return Attention(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_query_groups or config.num_attention_heads,
        head_size=head_size,
        scale=config.softmax_scale or head_size**-0.5,
        window=config.window_size[0] + 1 if config.window_size and config.window_size[0] >= 0 else None,
        rope=_rope(config, head_size) if rotary else None,
    ).with_biases(
        qkv=bool(_find(weights, f"{_FIRST}.self_attention.linear_qkv.bias", "layers.0.self_attn.q_proj.bias")),
        output=bool(_find(weights, f"{_FIRST}.self_attention.linear_proj.bias", "layers.0.self_attn.o_proj.bias")),
    )


def _feed_forward(config: Config, weights: Weights) -> Mlp | Experts:
    experts = config.num_moe_experts
    first = f"{_FIRST}.mlp.experts.0" if experts else f"{_FIRST}.mlp"
    dense = mlp(
        (experts and config.moe_ffn_hidden_size) or config.ffn_hidden_size or 4 * config.hidden_size,
        config.activation,
        gated=config.gated_linear_unit,
        bias=bool(_find(weights, f"{first}.linear_fc1.bias", "layers.0.mlp.up_proj.bias", "layers.0.mlp.c_fc.bias")),
    )
    return dense.as_experts(experts, config.moe_router_topk, not config.moe_router_pre_softmax) if experts else dense


def stack(spec: StackSpec, config: Config, weights: Weights) -> Stack:
    centred = config.layernorm_zero_centered_gamma or config.normalization == "layernorm1p"
    return Stack(spec, rules(spec, weights, centred, config.megatron_legacy))


def ignored(spec: StackSpec) -> list[str]:
    return ["*rotary_pos_emb.inv_freq", *([_HEAD] if spec.tied_head else [])]


def _find(weights: Weights, *names: str) -> LazyTensor | None:
    """By its Megatron name or, for a model in memory, its Hugging Face one."""
    return next((weights.tensors[name] for name in names if name in weights.tensors), None)


def _has_own_head(weights: Weights, embedding: LazyTensor) -> bool:
    """The last pipeline stage keeps a copy of a tied head."""
    head = _find(weights, _HEAD, "lm_head.weight")
    return head is not None and not torch.equal(head.to(embedding.dtype).read(), embedding.read())


def _parallel_residual(config: Config, kind: str, weights: Weights) -> Literal["shared_norm", "separate_norms"] | None:
    if config.new_decoder_architecture:
        return "separate_norms"
    if config.parallel_attention:
        return "shared_norm"
    if kind != "falcon" or config.parallel_attention is False or _sequential_falcon(weights):
        return None
    return "separate_norms" if f"{_FIRST}.pre_mlp_layernorm.weight" in weights.tensors else "shared_norm"


def _sequential_falcon(weights: Weights) -> bool:
    return f"{_FIRST}.post_self_attn_layernorm.weight" in weights.tensors


def _rope(config: Config, head_size: int) -> RopeSpec:
    scaling: Scaling | None = None
    if config.scale_positional_embedding:
        scaling = Llama3Scaling(
            factor=config.scale_factor,
            low_freq_factor=config.low_freq_factor,
            high_freq_factor=config.high_freq_factor,
            original_max_positions=config.old_context_len,
        )
    elif config.seq_len_interpolation_factor and config.seq_len_interpolation_factor != 1:
        scaling = LinearScaling(factor=config.seq_len_interpolation_factor)
    return RopeSpec(
        dim=int(head_size * config.rotary_percent),
        base=config.rotary_base,
        style="gptj" if config.rotary_interleaved else "neox",
        scaling=scaling,
    )


def rules(spec: StackSpec, weights: Weights, centred: bool, legacy: bool = False) -> dict[str, Rule | str]:
    """With `centred`, a norm scales by 1 + its weight."""
    attention, feed_forward = spec.blocks(Attention)[0], spec.blocks(FeedForward)[0]
    inner = f"{_LAYER}.mlp.experts.{{e}}" if isinstance(feed_forward, Experts) else f"{_LAYER}.mlp"
    # With `megatron_legacy` a rank holds all its queries, then its keys, then its values.
    runs = weights.slices if legacy else attention.num_kv_heads
    table: dict[str, Rule | str] = {
        "embedding.weight": EMBEDDING,
        "position_embedding.weight": Rule(_POSITIONS, rows(0, spec.max_positions)),
        **qkv_rules(attention, f"{_LAYER}.self_attention.linear_qkv", runs),
        "layers.{i}.attention.o_proj": f"{_LAYER}.self_attention.linear_proj",
        "layers.{i}.mlp.router": f"{_LAYER}.mlp.router",
        "layers.{i}.mlp.gate_proj": f"{inner}.linear_fc1",
        "layers.{i}.mlp.up_proj": f"{inner}.linear_fc1_2" if feed_forward.gated else f"{inner}.linear_fc1",
        "layers.{i}.mlp.down_proj": f"{inner}.linear_fc2",
        "head.weight": EMBEDDING if spec.tied_head else _HEAD,
    }
    if feed_forward.gated and f"{_FIRST}.mlp.linear_fc1_2.weight" not in weights.tensors:
        for index, name in enumerate(feed_forward.inputs):
            table[f"layers.{{i}}.mlp.{name}"] = Rule(f"{inner}.linear_fc1", _half(index, weights.slices))
    mlp_norm = "post_self_attn_layernorm" if _sequential_falcon(weights) else "pre_mlp_layernorm"
    for target, source in (
        ("layers.{i}.attention_norm", f"{_LAYER}.input_layernorm"),
        ("layers.{i}.mlp_norm", f"{_LAYER}.{mlp_norm}"),
        ("layers.{i}.attention.q_norm", f"{_LAYER}.self_attention.q_layernorm"),
        ("layers.{i}.attention.k_norm", f"{_LAYER}.self_attention.k_layernorm"),
        ("final_norm", "decoder.final_layernorm"),
    ):
        table[f"{target}.weight"] = Rule(f"{source}.weight", plus_one) if centred else f"{source}.weight"
        table[f"{target}.bias"] = f"{source}.bias"
    return table


def _half(index: int, slices: int) -> Transform:
    return lambda tensor: gated_half(tensor, index, slices)
