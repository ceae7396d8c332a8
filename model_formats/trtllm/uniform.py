"""A stack whose layers are alike but for their windows, which is all that TensorRT-LLM's config can describe.

Release 0.1 runs whatever these fields say and ignores any other, so none may be added or change its meaning.
"""

from typing import Any, Literal

from msgspec.structs import replace

from model_formats.spec.attention import Attention
from model_formats.spec.base import Strict
from model_formats.spec.feed_forward import Activation, Experts, Mlp, mlp
from model_formats.spec.rope import RopeSpec
from model_formats.spec.stack import Layer, RelativeSpec, Sharding, StackSpec
from model_formats.spec.weight_formats import FORMATS
from service_core.options.build import Dtype

# Those fields of `RopeSpec` that release 0.1 knows.
ROPE_FIELDS = ("dim", "base", "style", "scaling", "magnitude")


class MoeSpec(Strict, frozen=True, kw_only=True):
    num_experts: int
    top_k: int
    renormalize: bool = True


class Quantization(Strict, frozen=True, kw_only=True):
    weights: Literal["int8", "int4", "fp8"] | None = None
    kv_cache: Literal["fp8"] | None = None


class UniformStack(Strict, frozen=True, kw_only=True):
    """Fields mean what they do in `StackSpec` and its blocks."""

    architecture: str
    dtype: Dtype
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    causal: bool = True
    encoder_hidden_size: int | None = None
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    norm_position: Literal["pre", "post", "sandwich"] = "pre"
    parallel_residual: Literal["shared_norm", "separate_norms"] | None = None
    embedding_norm: bool = False
    final_norm: bool = True
    qk_norm: bool = False
    activation: Activation
    gated: bool = False
    moe: MoeSpec | None = None
    qkv_bias: bool = False
    dense_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    learned_positions: bool = False
    rope: RopeSpec | None = None
    relative: RelativeSpec | None = None
    alibi_scale: float | None = None
    attention_scale: float
    attention_soft_cap: float | None = None
    # One for each layer; empty if no layer has a window.
    windows: tuple[int | None, ...] = ()
    embedding_scale: float = 1.0
    head_scale: float = 1.0
    logit_soft_cap: float | None = None
    tied_head: bool = False
    quantization: Quantization = Quantization()
    sharding: Sharding = Sharding()
    random_weights: bool = False

    def layered(self) -> StackSpec:
        attention = Attention(
            **_common(self, Attention), scale=self.attention_scale, soft_cap=self.attention_soft_cap
        ).with_biases(self.qkv_bias, self.dense_bias)
        dense = mlp(self.intermediate_size, self.activation, gated=self.gated, bias=self.mlp_bias)
        layers = Layer(
            mixer=attention,
            cross_attention=None if self.encoder_hidden_size is None else attention.across(),
            feed_forward=dense.as_experts(**_common(self.moe, Experts)) if self.moe else dense,
        ).repeated(self.num_layers)
        if self.windows:
            pairs = zip(layers, self.windows, strict=True)
            layers = tuple(replace(layer, mixer=replace(attention, window=window)) for layer, window in pairs)
        spec = StackSpec(**_common(self, StackSpec), layers=layers)
        return spec.with_weights(FORMATS[self.quantization.weights]).with_kv_cache(self.quantization.kv_cache)


def as_uniform(spec: StackSpec) -> UniformStack | None:
    """None unless it says all that `spec` does."""
    attention, feed_forward = spec.layers[0].mixer, spec.layers[0].feed_forward
    if not isinstance(attention, Attention) or not isinstance(feed_forward, Mlp | Experts):
        return None
    options: dict[Any, Any] = {FORMATS[option]: option for option in ("int8", "int4", "fp8")}
    windows = tuple(getattr(layer.mixer, "window", None) for layer in spec.layers)
    rope = attention.rope and RopeSpec(**{name: getattr(attention.rope, name) for name in ROPE_FIELDS})
    uniform = UniformStack(
        **_common(spec, UniformStack),
        **_common(replace(attention, rope=rope), UniformStack),
        **_common(feed_forward, UniformStack),
        num_layers=spec.num_layers,
        gated=feed_forward.gated,
        moe=MoeSpec(**_common(feed_forward, MoeSpec)) if isinstance(feed_forward, Experts) else None,
        qkv_bias=attention.q_proj.bias,
        dense_bias=attention.o_proj.bias,
        mlp_bias=feed_forward.up_proj.bias,
        attention_scale=attention.scale,
        attention_soft_cap=attention.soft_cap,
        windows=windows if any(windows) else (),
        quantization=Quantization(weights=options.get(attention.q_proj.format), kv_cache=attention.kv_cache),
    )
    return uniform if uniform.layered() == spec else None


def _common(source: Strict, target: type[Strict]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in source.__struct_fields__ if name in target.__struct_fields__}
