"""The tensors that a stack has, under names that are the same for every architecture.

With H hidden, F intermediate, D head size, Q = heads * D, K = key-value heads * D, E experts, V vocabulary:

    embedding [V, H]    position_embedding [positions, H]    relative_bias [heads, buckets]    head [V, H]
    embedding_norm, final_norm [H]
    layers.<i>.attention.{q [Q, H], k [K, H], v [K, H], dense [H, Q], q_norm [D], k_norm [D]}
    layers.<i>.cross_attention.{q, k, v, dense}          k and v read `encoder_hidden_size` columns
    layers.<i>.mlp.{fc [F, H], gate [F, H], proj [H, F]}  with experts, each has a leading axis E
    layers.<i>.mlp.router [E, H]
    layers.<i>.{attention,cross_attention,mlp}_norm, layers.<i>.{attention,mlp}_output_norm [H]

Each takes the suffix `.weight`, and `.bias` where the spec says so. `fc` is the half that goes through the
activation (Hugging Face's `gate_proj`); `gate` multiplies it (`up_proj`).

An FP8 linear map has a float8_e4m3fn weight, and float32 `.weight_scale` ([1], or [E, 1]) and `.input_scale`
([1]); the real value is the stored one times its scale. Maps that are stored as one matrix have equal scales:
q, k and v always, fc and gate in some architectures. An FP8 cache adds `layers.<i>.attention.kv_scale` [1],
and the same for cross-attention.
"""

from collections.abc import Iterator
from typing import NamedTuple

from model_formats.spec.stack import StackSpec

# The largest finite float8_e4m3fn.
FP8_MAX = 448.0


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    # The name of a torch dtype.
    dtype: str
    # The axis that tensor parallelism splits; None if every rank has the whole tensor.
    axis: int | None = None


_Entries = Iterator[tuple[str, TensorInfo]]


def stack_tensors(spec: StackSpec) -> dict[str, TensorInfo]:
    """Every tensor of the stack, in the order in which the model uses them."""
    tensors = dict(_embeddings(spec))
    layer = dict(_layer(spec))
    for index in range(spec.num_layers):
        tensors |= {f"layers.{index}.{name}": info for name, info in layer.items()}
    return tensors | dict(_output(spec))


def split_layer(name: str) -> tuple[int | None, str]:
    """`layers.3.mlp.fc.weight` gives (3, "mlp.fc.weight"); a name outside the layers gives (None, name)."""
    if not name.startswith("layers."):
        return None, name
    _, index, rest = name.split(".", 2)
    return int(index), rest


def _embeddings(spec: StackSpec) -> _Entries:
    axis = spec.sharding.embedding_axis
    yield "embedding.weight", TensorInfo((spec.vocab_size, spec.hidden_size), spec.dtype, axis)
    if spec.learned_positions:
        yield (
            "position_embedding.weight",
            TensorInfo((spec.max_positions, spec.hidden_size), spec.dtype, axis),
        )
    if spec.relative:
        yield "relative_bias.weight", TensorInfo((spec.num_heads, spec.relative.num_buckets), spec.dtype, 0)
    if spec.embedding_norm:
        yield from _norm(spec, "embedding_norm")


def _output(spec: StackSpec) -> _Entries:
    if spec.final_norm:
        yield from _norm(spec, "final_norm")
    if spec.causal:
        yield "head.weight", TensorInfo((spec.vocab_size, spec.hidden_size), spec.dtype, 0)
    if spec.head_bias:
        yield "head.bias", TensorInfo((spec.vocab_size,), spec.dtype, 0)


def _layer(spec: StackSpec) -> _Entries:
    yield from _norm(spec, "attention_norm")
    yield from _attention(spec, "attention", spec.hidden_size)
    if spec.qk_norm:
        yield "attention.q_norm.weight", TensorInfo((spec.head_size,), spec.dtype)
        yield "attention.k_norm.weight", TensorInfo((spec.head_size,), spec.dtype)
    if spec.encoder_hidden_size is not None:
        yield from _norm(spec, "cross_attention_norm")
        yield from _attention(spec, "cross_attention", spec.encoder_hidden_size)
    if spec.parallel_residual != "shared_norm":
        yield from _norm(spec, "mlp_norm")
    yield from _mlp(spec)
    if spec.norm_position == "sandwich":
        yield from _norm(spec, "attention_output_norm")
        yield from _norm(spec, "mlp_output_norm")


def _norm(spec: StackSpec, name: str) -> _Entries:
    for suffix in ("weight", "bias") if spec.norm == "layer" else ("weight",):
        yield f"{name}.{suffix}", TensorInfo((spec.hidden_size,), spec.dtype)


def _attention(spec: StackSpec, name: str, source_width: int) -> _Entries:
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    yield from _linear(spec, f"{name}.q", (queries, spec.hidden_size), spec.qkv_bias)
    yield from _linear(spec, f"{name}.k", (keys, source_width), spec.qkv_bias)
    yield from _linear(spec, f"{name}.v", (keys, source_width), spec.qkv_bias)
    yield from _linear(spec, f"{name}.dense", (spec.hidden_size, queries), spec.dense_bias, by_rows=False)
    if spec.quantization.kv_cache and spec.causal:
        yield f"{name}.kv_scale", TensorInfo((1,), "float32")


def _mlp(spec: StackSpec) -> _Entries:
    experts = (spec.moe.num_experts,) if spec.moe else ()
    hidden, inner = spec.hidden_size, spec.intermediate_size
    if experts:
        yield "mlp.router.weight", TensorInfo((*experts, hidden), "float32")
    for name in ("mlp.fc", "mlp.gate") if spec.gated else ("mlp.fc",):
        yield from _linear(spec, name, (*experts, inner, hidden), spec.mlp_bias)
    yield from _linear(spec, "mlp.proj", (*experts, hidden, inner), spec.mlp_bias, by_rows=False)


def _linear(spec: StackSpec, name: str, shape: tuple[int, ...], bias: bool, by_rows: bool = True) -> _Entries:
    fp8 = spec.quantization.weights == "fp8"
    rows = len(shape) - 2
    yield (
        f"{name}.weight",
        TensorInfo(shape, "float8_e4m3fn" if fp8 else spec.dtype, rows if by_rows else rows + 1),
    )
    if bias:
        yield f"{name}.bias", TensorInfo(shape[:-1], spec.dtype, rows if by_rows else None)
    if fp8:
        yield f"{name}.weight_scale", TensorInfo((*shape[:rows], 1), "float32")
        yield f"{name}.input_scale", TensorInfo((1,), "float32")
