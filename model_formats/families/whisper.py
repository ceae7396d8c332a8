"""Whisper: mBART's layers, with two convolutions of a spectrogram in place of the encoder's embedding."""

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors, first_present, prefix_of, tied
from model_formats.families.rules import Rule, Stack, layer_rules
from model_formats.spec.attention import QKV, Attention
from model_formats.spec.feed_forward import mlp
from model_formats.spec.stack import Layer, StackSpec


def whisper(config: HfConfig, tensors: Tensors) -> Mapped:
    root = prefix_of(tensors, "model.")
    encoder_rules, rules = _rules(f"{root}encoder."), _rules(f"{root}decoder.")
    for index in (0, 1):
        convolution = f"{root}encoder.conv{index + 1}"
        encoder_rules[f"stem.{index}"] = convolution
        encoder_rules[f"stem.{index}.weight"] = Rule(f"{convolution}.weight", lambda weight: weight.flatten(1))
    encoder_rules["embedding.weight"] = Rule(f"{root}encoder.conv2.bias", lambda bias: bias.new_zeros(1, len(bias)))
    embedding = rules["embedding"] = first_present(tensors, f"{root}decoder.embed_tokens", "proj_out")
    ties = config.flag("tie_word_embeddings", True)
    rules["head"] = first_present(tensors, "proj_out", embedding) if ties else "proj_out"
    encoder = replace(_spec(config, "encoder"), mel_bins=config.size("num_mel_bins", 80))
    return Mapped(
        encoder=Stack(encoder, encoder_rules), decoder=Stack(tied(_spec(config, "decoder"), rules, tensors), rules)
    )


def _spec(config: HfConfig, side: str) -> StackSpec:
    """transformers reads `scale_embedding`, and does not apply it."""
    is_decoder = side == "decoder"
    hidden, heads = config.size("d_model", 384), config.size(f"{side}_attention_heads", 6)
    head_size = max(hidden // heads, 1)
    attention = Attention(num_heads=heads, num_kv_heads=heads, head_size=head_size, scale=head_size**-0.5)
    attention = attention.with_matrices(bias=True)
    activation = config.activation("activation_function", "gelu")
    layer = Layer(
        mixer=attention,
        cross_attention=attention.across() if is_decoder else None,
        feed_forward=mlp(config.size(f"{side}_ffn_dim", 1536), activation, bias=True),
    )
    positions = ("max_target_positions", 448) if is_decoder else ("max_source_positions", 1500)
    return StackSpec(
        architecture="WhisperDecoder" if is_decoder else "WhisperEncoder",
        dtype="float32",
        causal=is_decoder,
        encoder_hidden_size=hidden if is_decoder else None,
        vocab_size=config.size("vocab_size", 51865),
        hidden_size=hidden,
        max_positions=config.size(*positions),
        norm="layer",
        norm_epsilon=1e-5,
        learned_positions=True,
        layers=layer.repeated(config.size(f"{side}_layers", 4)),
    )


def _rules(root: str) -> dict[str, Rule | str]:
    names: dict[str, Rule | str] = {"mlp.up_proj": "fc1", "mlp.down_proj": "fc2", "mlp_norm": "final_layer_norm"}
    for block, source in (("attention", "self_attn"), ("cross_attention", "encoder_attn")):
        names |= {f"{block}.{part}": f"{source}.{part}" for part in QKV}
        names |= {f"{block}.o_proj": f"{source}.out_proj", f"{block}_norm": f"{source}_layer_norm"}
        # Keys have no bias, and the projections are fused.
        names[f"{block}.k_proj.bias"] = Rule(f"{source}.q_proj.bias", lambda bias: bias.new_zeros(bias.shape))
    outer = {"position_embedding": f"{root}embed_positions", "final_norm": f"{root}layer_norm"}
    return layer_rules(f"{root}layers.{{i}}.", names) | outer
