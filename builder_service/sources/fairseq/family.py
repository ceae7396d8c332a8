"""fairseq's Transformer: its options as specs, and where its tensors lie."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from builder_service.sources.fairseq.languages import task_complaints
from model_formats.families.rules import Rule, Stack, rows, sinusoids
from model_formats.spec.attention import QKV, Attention
from model_formats.spec.feed_forward import Activation, mlp
from model_formats.spec.stack import Layer, StackSpec
from model_formats.spec.stack import Stack as Side
from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument
from service_core.options.build import Dtype, Positive

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "relu_squared": "squared_relu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "swish": "silu",
}
_ARCHITECTURES = ("transformer", "multilingual_transformer", "bart", "mbart")
_UNSUPPORTED = (
    "adaptive_input",
    "adaptive_softmax_cutoff",
    "base_layers",
    "cross_self_attention",
    "decoder_layers_to_keep",
    "encoder_layers_to_keep",
    "no_cross_attention",
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
)
# Positions are counted from the one after the padding id.
_FIRST_POSITION = 2
_MAX_POSITIONS = 2**20


class _SideOptions(msgspec.Struct, kw_only=True):
    """With the defaults of the architecture `transformer`."""

    layers: Positive = 6
    embed_dim: Positive = 512
    ffn_embed_dim: Positive = 2048
    attention_heads: Positive = 8
    normalize_before: bool = False
    learned_pos: bool = False
    max_positions: Positive = 1024


def complaints(options: Mapping[str, Any]) -> Iterator[str]:
    arch = str(options.get("arch", "transformer"))
    if not arch.startswith(_ARCHITECTURES) or arch.startswith(("transformer_lm", "transformer_pointer")):
        yield f"arch={arch} is not supported; only fairseq's encoder-decoder Transformer is"
    yield from task_complaints(options)
    if str(options.get("activation_fn", "relu")) not in _ACTIVATIONS:
        yield f"activation_fn={options['activation_fn']} is not supported; these are: {', '.join(_ACTIVATIONS)}"
    yield from (f"{key}={options[key]} is not supported" for key in _UNSUPPORTED if options.get(key))
    width = options.get("decoder_embed_dim")
    for key in ("decoder_input_dim", "decoder_output_dim"):
        if width and options.get(key, width) != width:
            yield f"{key}={options[key]} is not supported; it must equal decoder_embed_dim={width}"
    for side in ("encoder", "decoder"):
        own = _side_options(options, side)
        if own.embed_dim % own.attention_heads:
            yield f"{side}_attention_heads={own.attention_heads} does not divide {side}_embed_dim={own.embed_dim}"
        if own.max_positions > _MAX_POSITIONS:
            yield f"the {side} has {own.max_positions} positions, and the limit is {_MAX_POSITIONS}"


def _side_options(options: Mapping[str, Any], side: str) -> _SideOptions:
    own = {key.removeprefix(f"{side}_"): value for key, value in options.items() if key.startswith(f"{side}_")}
    positions = "max_source_positions" if side == "encoder" else "max_target_positions"
    own["max_positions"] = options.get(positions, options.get("max_positions", 1024))
    if side == "decoder":
        own = {
            key: options[f"encoder_{key}"] for key in ("embed_dim", "ffn_embed_dim") if f"encoder_{key}" in options
        } | own
    try:
        return msgspec.convert(own, _SideOptions, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidArgument("INVALID_CONFIG", f"The checkpoint's {side} options are invalid: {error}.") from None


def stack(
    side: Side, options: Mapping[str, Any], tensors: Mapping[str, LazyTensor], vocab_size: int, dtype: Dtype
) -> Stack:
    own, decoder = _side_options(options, side), side == "decoder"
    heads, head_size = own.attention_heads, max(1, own.embed_dim // own.attention_heads)
    attention = Attention(num_heads=heads, num_kv_heads=heads, head_size=head_size, scale=head_size**-0.5)
    attention = attention.with_matrices(bias=True)
    layer = Layer(
        mixer=attention,
        cross_attention=attention.across() if decoder else None,
        feed_forward=mlp(own.ffn_embed_dim, _ACTIVATIONS.get(str(options.get("activation_fn")), "relu"), bias=True),
    )
    spec = StackSpec(
        architecture="DecoderModel" if decoder else "EncoderModel",
        dtype=dtype,
        vocab_size=vocab_size,
        hidden_size=own.embed_dim,
        layers=layer.repeated(own.layers),
        max_positions=own.max_positions,
        causal=decoder,
        encoder_hidden_size=_side_options(options, "encoder").embed_dim if decoder else None,
        norm="layer",
        norm_epsilon=1e-5,
        norm_position="pre" if own.normalize_before else "post",
        embedding_norm=bool(options.get("layernorm_embedding")),
        final_norm=own.normalize_before and _has_final_norm(side, options, tensors),
        learned_positions=not options.get("no_token_positional_embeddings"),
        embedding_scale=1.0 if options.get("no_scale_embedding") else math.sqrt(own.embed_dim),
        tied_head=decoder
        and bool(options.get("share_decoder_input_output_embed") or options.get("share_all_embeddings")),
    )
    return Stack(spec, _rules(side, spec, own, tensors), {"model_type": "nmt"})


def _has_final_norm(side: Side, options: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> bool:
    if side == "decoder" and options.get("no_decoder_final_norm"):
        return False
    version = tensors.get(f"{side}.version")
    if version is None or version.shape != (1,):
        return f"{side}.layer_norm.weight" in tensors
    return float(version.read()) >= (3 if side == "decoder" else 2)


def _rules(side: Side, spec: StackSpec, own: _SideOptions, tensors: Mapping[str, LazyTensor]) -> dict[str, Rule | str]:
    layer, embedding = f"{side}.layers.{{i}}", f"{side}.embed_tokens.weight"
    head = "decoder.embed_out" if "decoder.embed_out" in tensors else "decoder.output_projection.weight"
    rules: dict[str, Rule | str] = {
        "embedding.weight": embedding,
        "embedding_norm": f"{side}.layernorm_embedding",
        "position_embedding": Rule(f"{side}.embed_positions", rows(_FIRST_POSITION))
        if own.learned_pos
        else sinusoids(spec, _FIRST_POSITION),
        "layers.{i}.mlp.up_proj": f"{layer}.fc1",
        "layers.{i}.mlp.down_proj": f"{layer}.fc2",
        "final_norm": f"{side}.layer_norm",
        "head.weight": embedding if spec.tied_head else head,
    }
    blocks = {"attention": "self_attn", **({"cross_attention": "encoder_attn"} if spec.cross_attention else {})}
    numbered = f"{side}.layers.0.layer_norms.0.weight" in tensors
    for index, (block, name) in enumerate({**blocks, "mlp": "final"}.items()):
        rules[f"layers.{{i}}.{block}_norm"] = (
            f"{layer}.layer_norms.{index}" if numbered else f"{layer}.{name}_layer_norm"
        )
    for block, name in blocks.items():
        fused = f"{side}.layers.0.{name}.in_proj_weight" in tensors
        rules |= _attention_rules(f"layers.{{i}}.{block}", f"{layer}.{name}", spec.hidden_size, fused)
    return rules


def _attention_rules(target: str, source: str, width: int, fused: bool) -> dict[str, Rule | str]:
    rules: dict[str, Rule | str] = {f"{target}.o_proj": f"{source}.out_proj"}
    for index, part in enumerate(QKV):
        for suffix in ("weight", "bias"):
            third = Rule(f"{source}.in_proj_{suffix}", rows(index * width, (index + 1) * width))
            rules[f"{target}.{part}.{suffix}"] = third if fused else f"{source}.{part}.{suffix}"
    return rules
