"""Attention. With H the hidden size, Q = heads * head size and K = key-value heads * head size, its tensors are:

q_proj [Q, H]    k_proj, v_proj [K, H]    o_proj [H, Q]    q_norm, k_norm [head size]    kv_scale [1]
null_logits [heads]
"""

from typing import ClassVar, Literal, TypeVar

from msgspec.structs import replace

from model_formats.spec.base import Residual, TensorInfo, Tensors, out_of_range
from model_formats.spec.block import Block
from model_formats.spec.rope import RopeSpec
from model_formats.spec.weight_formats import Matrix

QKV = ("q_proj", "k_proj", "v_proj")
_A = TypeVar("_A", bound="AttentionBlock")


class AnyAttention(Block, frozen=True, kw_only=True):
    num_heads: int
    scale: float
    # With "fp8", a real key or value is the cached one times `kv_scale`.
    kv_cache: Literal["fp8"] | None = None


class AttentionBlock(AnyAttention, frozen=True, kw_only=True):
    """GQA, with scores = soft_cap * tanh(q . k * scale / soft_cap)."""

    num_kv_heads: int
    head_size: int
    soft_cap: float | None = None

    q_proj: Matrix = Matrix()
    k_proj: Matrix = Matrix()
    v_proj: Matrix = Matrix()
    o_proj: Matrix = Matrix()

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_size

    @property
    def inputs(self) -> tuple[str, ...]:
        """Those of `QKV` that the block has."""
        return QKV

    def with_biases(self: _A, qkv: bool, output: bool) -> _A:
        return self.with_matrices(*QKV, bias=qkv).with_matrices("o_proj", bias=output)

    def shard(self: _A, ranks: int) -> _A:
        return replace(self, num_heads=self.num_heads // ranks, num_kv_heads=max(1, self.num_kv_heads // ranks))

    def sharding_complaints(self, ranks: int) -> list[str]:
        heads, kv_heads = self.num_heads, self.num_kv_heads
        found = {
            f"tp={ranks} does not divide the {heads} attention heads": heads % ranks,
            f"tp={ranks} must divide the {kv_heads} key-value heads or be a multiple of them": (
                kv_heads != heads and kv_heads % ranks and ranks % kv_heads
            ),
        }
        return [complaint for complaint, applies in found.items() if applies]

    def size_complaints(self) -> list[str]:
        return out_of_range(
            num_heads=(self.num_heads, 4096), num_kv_heads=(self.num_kv_heads, 4096), head_size=(self.head_size, 1024)
        )

    def complaints(self) -> list[str]:
        if self.num_heads % self.num_kv_heads:
            return [f"{self.num_kv_heads} key-value heads do not divide {self.num_heads} attention heads"]
        return []

    def _projections(self, residual: Residual, source_size: int) -> Tensors:
        hidden, dtype = residual.hidden_size, residual.dtype
        keys = TensorInfo((self.kv_size, source_size), dtype, 0, self.num_kv_heads)
        yield from self.q_proj.tensors("q_proj", TensorInfo((self.query_size, hidden), dtype, 0))
        for name in self.inputs[1:]:
            yield from self.matrices[name].tensors(name, keys)
        yield from self.o_proj.tensors("o_proj", TensorInfo((hidden, self.query_size), dtype, 1))
        if self.kv_cache and "k_proj" in self.inputs:
            yield "kv_scale", TensorInfo((1,), "float32")


class Attention(AttentionBlock, frozen=True, kw_only=True, tag="attention"):
    name: ClassVar[str] = "attention"

    # How many keys a query sees, itself included; None for all.
    window: int | None = None
    # An RMS norm over each head of the queries and keys, before rotation.
    qk_norm: bool = False
    rope: RopeSpec | None = None
    # [Q, H]. The heads' results are multiplied by the sigmoid of this map of the input.
    output_gate: Matrix | None = None
    # Adds alibi_scale * slope[head] * (key position - query position) to the scaled scores.
    alibi_scale: float | None = None
    # Each head has a learned score for a key whose value is zero, which gpt-oss calls a sink.
    null_logits: bool = False
    # With `qk_norm`: values are normed too, without a weight.
    v_norm: bool = False
    # There is no `v_proj`: values are what `k_proj` gives.
    values_from_keys: bool = False
    # The earlier layer whose keys and values this one reads. It then has none of its own.
    kv_layer: int | None = None
    # In an FP8 cache, values have `v_scale` in place of `kv_scale`.
    value_scale: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return QKV[:1] if self.kv_layer is not None else QKV[:2] if self.values_from_keys else QKV

    def tensors(self, residual: Residual) -> Tensors:
        yield from self._projections(residual, residual.hidden_size)
        if self.kv_cache and self.value_scale:
            yield "v_scale", TensorInfo((1,), "float32")
        if self.qk_norm:
            yield "q_norm.weight", TensorInfo((self.head_size,), residual.dtype)
        if self.qk_norm and self.kv_layer is None:
            yield "k_norm.weight", TensorInfo((self.head_size,), residual.dtype)
        if self.null_logits:
            yield "null_logits.weight", TensorInfo((self.num_heads,), "float32", 0)
        if self.output_gate:
            gate = TensorInfo((self.query_size, residual.hidden_size), residual.dtype, 0)
            yield from self.output_gate.tensors("output_gate", gate)

    def complaints(self) -> list[str]:
        return super().complaints() + (self.rope.complaints(self.head_size) if self.rope else [])

    def across(self) -> "CrossAttention":
        """Cross-attention with the same heads and matrices."""
        return CrossAttention(**{name: getattr(self, name) for name in CrossAttention.__struct_fields__})


class CrossAttention(AttentionBlock, frozen=True, tag="cross_attention"):
    """Its keys and values come from the encoder's output, and it knows nothing of positions."""

    name: ClassVar[str] = "cross_attention"

    def tensors(self, residual: Residual) -> Tensors:
        return self._projections(residual, residual.encoder_hidden_size or residual.hidden_size)
