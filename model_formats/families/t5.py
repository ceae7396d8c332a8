"""T5 in all its versions, and the text halves of Pix2Struct and BLIP-2."""

import dataclasses

from msgspec.structs import replace

from model_formats.families.gpt import opt
from model_formats.families.hf_config import HfConfig, Mapped, Tensors, first_present, tied
from model_formats.families.rules import Rule, Stack, layer_rules, transposed
from model_formats.spec.attention import QKV, Attention
from model_formats.spec.feed_forward import Mlp, mlp
from model_formats.spec.stack import Layer, RelativeSpec, StackSpec

# A table that the first releases saved and never used.
_UNUSED = "*.EncDecAttention.relative_attention_bias.weight"


def t5(config: HfConfig, tensors: Tensors, root: str = "") -> Mapped:
    is_mt5 = config.values.get("model_type") == "mt5"
    tie = config.flag("tie_word_embeddings", not is_mt5)
    # transformers 5 calls every T5 tied, so there the flag no longer means that the output is scaled.
    saved_by_4 = str(config.values.get("transformers_version")).startswith("4.")
    scaled = config.flag("scale_decoder_outputs", tie and (saved_by_4 or not is_mt5))
    encoder = _spec(config, "gated-gelu" if is_mt5 else "relu")
    decoder = _as_decoder(encoder, config.size("num_decoder_layers", encoder.num_layers))
    decoder = replace(decoder, head_scale=decoder.hidden_size**-0.5 if scaled else 1.0)
    tables = [f"{root}{name}" for name in ("encoder.embed_tokens", "decoder.embed_tokens", "lm_head", "shared")]
    shared = first_present(tensors, tables[-1], *tables)
    rules = {side: _rules(f"{root}{side}.", spec) for side, spec in (("encoder", encoder), ("decoder", decoder))}
    for side, table in rules.items():
        table["embedding"] = first_present(tensors, f"{root}{side}.embed_tokens", shared)
    rules["decoder"]["head"] = first_present(tensors, f"{root}lm_head", shared) if tie else f"{root}lm_head"
    keys = {"model_type": "t5"}
    return Mapped(
        encoder=Stack(encoder, rules["encoder"], keys),
        decoder=Stack(tied(decoder, rules["decoder"], tensors), rules["decoder"], keys),
        ignored=(_UNUSED, f"{root}shared.weight"),
    )


def blip2(config: HfConfig, tensors: Tensors) -> Mapped:
    """The Q-Former's projected output goes before the prompt, as a prompt table."""
    text = config.section("text_config")
    if (kind := text.values.get("model_type")) not in ("t5", "opt"):
        config.complaints.append("BLIP-2 is supported with a T5 or OPT language model only")
    mapped = _opt(text, tensors, "language_model.") if kind == "opt" else t5(text, tensors, "language_model.")
    return dataclasses.replace(
        mapped,
        ignored=(*mapped.ignored, "vision_model.*", "qformer.*", "query_tokens", "language_projection.*"),
        virtual_tokens=config.size("num_query_tokens", 32),
    )


def _opt(config: HfConfig, tensors: Tensors, root: str) -> Mapped:
    sizes = {"vocab_size": 50272, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
    within = {name.removeprefix(root): tensor for name, tensor in tensors.items() if name.startswith(root)}
    stack = opt(config.with_defaults(**sizes, ffn_dim=3072), within).decoder
    rules = {name: Rule(rule) if isinstance(rule, str) else rule for name, rule in stack.rules.items()}
    return Mapped(decoder=Stack(stack.spec, {name: rule.renamed(root.__add__) for name, rule in rules.items()}))


def pix2struct(config: HfConfig, tensors: Tensors) -> Mapped:
    text = config.section("text_config")
    defaults = {"vocab_size": 50244, "d_ff": 2048, "num_layers": 12, "num_heads": 12}
    text = text.with_values({**defaults, **text.values, "d_model": text.size("hidden_size", 768)})
    spec = _spec(text, "gated-gelu")
    spec = _as_decoder(spec, spec.num_layers)
    names: dict[str, Rule | str] = {"mlp_norm": "mlp.layer_norm"} | _mlp_names("mlp", spec)
    for block, source in (("attention", "self_attention"), ("cross_attention", "encoder_decoder_attention")):
        names[f"{block}_norm"] = f"{source}.layer_norm"
        for part, name in zip((*QKV, "o_proj"), ("query", "key", "value", "output"), strict=True):
            names[f"{block}.{part}"] = f"{source}.attention.{name}"
    rules = layer_rules("decoder.layer.{i}.", names)
    rules |= {
        "embedding": "decoder.embed_tokens",
        "relative_bias": Rule("decoder.layer.0.self_attention.attention.relative_attention_bias", transposed),
        "final_norm": "decoder.final_layer_norm",
        "head": "decoder.lm_head",
    }
    if text.flag("tie_word_embeddings", False):
        rules["head"] = first_present(tensors, "decoder.lm_head", "decoder.embed_tokens")
    return Mapped(
        decoder=Stack(tied(spec, rules, tensors), rules, {"model_type": "pix2struct"}), ignored=("encoder.*",)
    )


def _spec(config: HfConfig, usual_mlp: str) -> StackSpec:
    """The encoder's. A nested config leaves out the values that equal these defaults."""
    kind = config.get("feed_forward_proj", str, usual_mlp)
    activation = config.activation("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    gated, heads = config.flag("is_gated_act", kind.startswith("gated-")), config.size("num_heads", 8)
    layer = Layer(
        mixer=Attention(num_heads=heads, num_kv_heads=heads, head_size=config.size("d_kv", 64), scale=1.0),
        feed_forward=mlp(config.size("d_ff", 2048), activation, gated=gated),
    )
    return StackSpec(
        architecture="EncoderModel",
        dtype="float32",
        causal=False,
        vocab_size=config.size("vocab_size", 32128),
        hidden_size=config.size("d_model", 512),
        max_positions=config.size("n_positions", 512),
        norm="rms",
        norm_epsilon=config.number("layer_norm_epsilon", 1e-6),
        relative=RelativeSpec(
            num_buckets=config.size("relative_attention_num_buckets", 32),
            max_distance=config.size("relative_attention_max_distance", 128),
        ),
        layers=layer.repeated(config.size("num_layers", 6)),
    )


def _as_decoder(spec: StackSpec, layers: int) -> StackSpec:
    layer = replace(spec.layers[0], cross_attention=spec.blocks(Attention)[0].across())
    width = spec.hidden_size
    return replace(
        spec, architecture="DecoderModel", causal=True, layers=layer.repeated(layers), encoder_hidden_size=width
    )


def _mlp_names(block: str, spec: StackSpec) -> dict[str, Rule | str]:
    names = {"gate_proj": "wi_0", "up_proj": "wi_1" if spec.blocks(Mlp)[0].gated else "wi", "down_proj": "wo"}
    return {f"mlp.{module}": f"{block}.DenseReluDense.{name}" for module, name in names.items()}


def _rules(root: str, spec: StackSpec) -> dict[str, Rule | str]:
    last = "2" if spec.causal else "1"
    names = _mlp_names(last, spec) | {"mlp_norm": f"{last}.layer_norm"}
    for index, (block, source) in enumerate((("attention", "SelfAttention"), ("cross_attention", "EncDecAttention"))):
        names[f"{block}_norm"] = f"{index}.layer_norm"
        names |= {f"{block}.{part}_proj": f"{index}.{source}.{part}" for part in "qkvo"}
    return layer_rules(f"{root}block.{{i}}.layer.", names) | {
        "relative_bias": Rule(f"{root}block.0.layer.0.SelfAttention.relative_attention_bias", transposed),
        "final_norm": f"{root}final_layer_norm",
    }
