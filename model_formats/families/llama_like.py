"""What the families with Llama's config keys and tensor names are put together from."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig, Mapped, Tensors, decoder_only, prefix_of
from model_formats.families.rules import Rule, layer_rules, plus_one
from model_formats.spec.attention import QKV, Attention
from model_formats.spec.feed_forward import Experts, Mlp, mlp
from model_formats.spec.latent_attention import LatentAttention
from model_formats.spec.stack import Layer, StackSpec

Names = dict[str, Rule | str]
# Where the decoder lies: in a wrapper as transformers 5 and 4 save it, or alone.
_ROOTS = ("model.language_model.", "language_model.model.", "model.text_model.", "model.")


def read_attention(
    config: HfConfig, head_size: int = 0, base: float = 10000.0, share: float | None = None, **fields: Any
) -> Attention:
    """`head_size`, `base` and `share` are the family's defaults; `fields` replace what the config says."""
    heads = config.size("num_attention_heads")
    head_size = config.size("head_dim", head_size or max(config.size("hidden_size") // heads, 1))
    attention = Attention(
        num_heads=heads,
        num_kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        scale=head_size**-0.5,
        rope=config.rope(head_size, _positions(config), base, share),
    )
    return replace(attention, **fields)


def read_mlp(config: HfConfig, activation: str = "silu", key: str = "hidden_act", gated: bool = True) -> Mlp:
    return mlp(config.size("intermediate_size"), config.activation(key, activation), gated=gated)


def _positions(config: HfConfig) -> int:
    return config.size("max_position_embeddings", 2048)


def read_stack(
    config: HfConfig,
    architecture: str,
    attention: Attention | LatentAttention,
    feed_forward: Mlp | Experts,
    **fields: Any,
) -> StackSpec:
    """With the same layer throughout. `fields` replace what the config says."""
    spec = StackSpec(
        architecture=architecture,
        dtype="float32",
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_positions=config.context_length(attention.rope, _positions(config)),
        norm="rms",
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        layers=Layer(mixer=attention, feed_forward=feed_forward).repeated(config.size("num_hidden_layers")),
    )
    return replace(spec, **fields)


def with_windows(
    spec: StackSpec, config: HfConfig, usual_size: int | None = None, sliding: Collection[int] | None = None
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
    elif size and size < spec.max_positions:
        windowed = spec.map(Attention, lambda attention: replace(attention, window=int(size)))
        chosen = (windowed if kind == "sliding_attention" else spec for kind in kinds)
        return replace(spec, layers=tuple(stack.layers[index] for index, stack in enumerate(chosen)))
    return spec


_LAYER: Names = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"attention.{name}": f"self_attn.{name}" for name in (*QKV, "o_proj", "q_norm", "k_norm")},
    **{f"mlp.{name}": f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")},
}


def mapped(
    spec: StackSpec,
    config: HfConfig,
    tensors: Tensors,
    names: Names | None = None,
    tie: bool = False,
    unit_offset: bool = False,
    keys: dict[str, str] | None = None,
    ignored: tuple[str, ...] = (),
) -> Mapped:
    """`names` add to Llama's, within a layer. With `unit_offset`, a norm scales by 1 + its weight."""
    root = text_root(tensors)
    rules = layer_rules(f"{root}layers.{{i}}.", _LAYER | (names or {})) | {"final_norm": f"{root}norm"}
    if unit_offset:
        norms = {name: source for name, source in rules.items() if name.endswith("_norm")}
        rules |= {f"{name}.weight": Rule(f"{source}.weight", plus_one) for name, source in norms.items()}
    head = f"{prefix_of(tensors, 'language_model.')}lm_head"
    return decoder_only(spec, rules, config, tensors, f"{root}embed_tokens", head, tie=tie, keys=keys, ignored=ignored)


def text_root(tensors: Tensors) -> str:
    return next((root for root in _ROOTS if prefix_of(tensors, root)), "")


def text_config(config: HfConfig) -> HfConfig:
    """Of a model that also takes pictures. Its wrapper decides whether the head is tied."""
    tie = {key: config.values[key] for key in ("tie_word_embeddings",) if config.values.get(key) is not None}
    return (
        config.with_values({**config.section("text_config").values, **tie})
        if "text_config" in config.values
        else config
    )
