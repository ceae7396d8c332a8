"""Whisper: mBART's layers, with two convolutions of a spectrogram in place of the encoder's embedding."""

from msgspec.structs import replace

from model_formats.families.bart import layer_names, stack_spec
from model_formats.families.hf_config import HfConfig, Mapped, Tensors, first_present, prefix_of, tied
from model_formats.families.rules import Rule, Stack, layer_rules
from model_formats.spec.stack import StackSpec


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
    usual = {f"{side}_attention_heads": 6, f"{side}_ffn_dim": 1536, f"{side}_layers": 4}
    positions = ("max_target_positions", 448) if side == "decoder" else ("max_source_positions", 1500)
    return replace(
        stack_spec(config.with_defaults(d_model=384, vocab_size=51865, **usual), side),
        architecture=f"Whisper{side.title()}",
        max_positions=config.size(*positions),
        norm_position="pre",
        embedding_norm=False,
        final_norm=True,
        embedding_scale=1.0,
    )


def _rules(root: str) -> dict[str, Rule | str]:
    names = layer_names()
    for block in ("attention", "cross_attention"):
        # Keys have no bias, and the projections are fused.
        query_bias = f"{names[f'{block}.q_proj']}.bias"
        names[f"{block}.k_proj.bias"] = Rule(query_bias, lambda bias: bias.new_zeros(bias.shape))
    outer = {"position_embedding": f"{root}embed_positions", "final_norm": f"{root}layer_norm"}
    return layer_rules(f"{root}layers.{{i}}.", names) | outer
