"""BART, mBART, and the decoders of Nougat, Donut and TrOCR."""

import math

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors, first_present, prefix_of, tied
from model_formats.families.rules import Rule, Stack, layer_rules, rows, sinusoids
from model_formats.spec.attention import QKV, Attention
from model_formats.spec.feed_forward import mlp
from model_formats.spec.stack import Layer, StackSpec

_KEYS = {"model_type": "bart"}
_BIAS = "final_logits_bias"


def bart(config: HfConfig, tensors: Tensors) -> Mapped:
    root = prefix_of(tensors, "model.")
    tables = (f"{root}encoder.embed_tokens", f"{root}decoder.embed_tokens", "lm_head", f"{root}shared")
    shared = first_present(tensors, tables[-1], *tables)
    encoder_rules, rules = (_rules(f"{root}{side}.", tensors, shared) for side in ("encoder", "decoder"))
    rules["head"] = first_present(tensors, "lm_head", shared) if config.flag("tie_word_embeddings", True) else "lm_head"
    rules["head.bias"] = Rule(_BIAS, lambda bias: bias.flatten())
    spec = replace(stack_spec(config, "decoder"), head_bias=_BIAS in tensors and bool(tensors[_BIAS].read().any()))
    return Mapped(
        encoder=Stack(stack_spec(config, "encoder"), encoder_rules, _KEYS),
        decoder=Stack(tied(spec, rules, tensors), rules, _KEYS),
        ignored=(_BIAS, f"{root}shared.weight", f"{root}??coder.version"),
    )


def vision_encoder_decoder(config: HfConfig, tensors: Tensors) -> Mapped:
    """Any `enc_to_dec_proj` belongs to the tower, and so is applied by a caller who gives `encoder_output`."""
    text = config.section("decoder")
    if (kind := text.values.get("model_type")) not in ("bart", "mbart", "trocr"):
        config.complaints.append("a vision encoder-decoder is supported with a BART, mBART or TrOCR decoder only")
    embedding, head = "decoder.model.decoder.embed_tokens", "decoder.lm_head"
    spec, rules = stack_spec(text, "decoder"), _rules("decoder.model.decoder.", tensors, embedding)
    if kind == "trocr":
        head = "decoder.output_projection"
        spec = replace(
            spec,
            max_positions=text.size("max_position_embeddings", 512),
            encoder_hidden_size=text.size("cross_attention_hidden_size", spec.hidden_size),
            embedding_norm=text.flag("layernorm_embedding", True),
        )
        if not text.flag("use_learned_position_embeddings", True):
            rules["position_embedding"] = sinusoids(spec, text.get("pad_token_id", int, 1) + 1)
    rules["head"] = first_present(tensors, head, embedding) if text.flag("tie_word_embeddings", True) else head
    ignored = ("encoder.*", "enc_to_dec_proj.*", "*embed_positions._float_tensor")
    return Mapped(decoder=Stack(tied(spec, rules, tensors), rules, _KEYS), ignored=ignored)


def stack_spec(config: HfConfig, side: str) -> StackSpec:
    """transformers decides the norms by the model type, whatever `normalize_before` says."""
    is_mbart, is_decoder = config.values.get("model_type") == "mbart", side == "decoder"
    hidden, heads = config.size("d_model", 1024), config.size(f"{side}_attention_heads", 16)
    head_size = max(hidden // heads, 1)
    attention = Attention(num_heads=heads, num_kv_heads=heads, head_size=head_size, scale=head_size**-0.5)
    attention = attention.with_matrices(bias=True)
    activation = config.activation("activation_function", "gelu")
    layer = Layer(
        mixer=attention,
        cross_attention=attention.across() if is_decoder else None,
        feed_forward=mlp(config.size(f"{side}_ffn_dim", 4096), activation, bias=True),
    )
    return StackSpec(
        architecture="DecoderModel" if is_decoder else "EncoderModel",
        dtype="float32",
        causal=is_decoder,
        encoder_hidden_size=hidden if is_decoder else None,
        vocab_size=config.size("vocab_size", 50265),
        hidden_size=hidden,
        max_positions=config.size("max_position_embeddings", 1024),
        norm="layer",
        norm_epsilon=1e-5,
        norm_position="pre" if is_mbart else "post",
        embedding_norm=True,
        final_norm=is_mbart,
        learned_positions=True,
        embedding_scale=math.sqrt(hidden) if config.flag("scale_embedding", False) else 1.0,
        layers=layer.repeated(config.size(f"{side}_layers", 12)),
    )


def layer_names() -> dict[str, Rule | str]:
    names: dict[str, Rule | str] = {"mlp.up_proj": "fc1", "mlp.down_proj": "fc2", "mlp_norm": "final_layer_norm"}
    for block, source in (("attention", "self_attn"), ("cross_attention", "encoder_attn")):
        names |= {f"{block}.{part}": f"{source}.{part}" for part in QKV}
        names |= {f"{block}.o_proj": f"{source}.out_proj", f"{block}_norm": f"{source}_layer_norm"}
    return names


def _rules(root: str, tensors: Tensors, shared: str) -> dict[str, Rule | str]:
    return layer_rules(f"{root}layers.{{i}}.", layer_names()) | {
        "embedding": first_present(tensors, f"{root}embed_tokens", shared),
        "position_embedding": Rule(f"{root}embed_positions", rows(2)),
        "embedding_norm": f"{root}layernorm_embedding",
        "final_norm": f"{root}layer_norm",
    }
