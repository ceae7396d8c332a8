"""Mixers that keep a state of fixed size instead of keys and values. For each token and head:

    v, q, k = silu(causal convolution(v_proj(x), q_proj(x), k_proj(x)))
    dt = softplus(a_proj(x) + dt_bias)
    state = exp(-exp(A_log) * dt) * state        [value size, key size]
    state = state + outer(u, k)                  each kind has its own u
    y = state @ q

The result is o_proj of y, normed and gated by z_proj(x). A group of heads shares one query and one key.
"""

from typing import ClassVar, TypeVar

from msgspec.structs import replace

from model_formats.spec.base import Residual, TensorInfo, Tensors, out_of_range
from model_formats.spec.block import Block
from model_formats.spec.weight_formats import Matrix

# Each has a convolution, `<its letter>_conv`.
CONVOLVED = ("v_proj", "q_proj", "k_proj")
_R = TypeVar("_R", bound="Recurrent")


class Recurrent(Block, frozen=True, kw_only=True):
    name: ClassVar[str] = "recurrent"

    num_heads: int
    num_groups: int
    key_size: int
    value_size: int
    conv_width: int
    conv_bias: bool = False

    q_proj: Matrix = Matrix()
    k_proj: Matrix = Matrix()
    v_proj: Matrix = Matrix()
    z_proj: Matrix = Matrix()
    a_proj: Matrix = Matrix()
    o_proj: Matrix = Matrix()

    @property
    def outputs(self) -> dict[str, int]:
        """Of each matrix that reads the block's input."""
        keys, values, heads = self.num_groups * self.key_size, self.num_heads * self.value_size, self.num_heads
        sizes = {"v_proj": values, "q_proj": keys, "k_proj": keys, "z_proj": values, "a_proj": heads, "b_proj": heads}
        return {name: size for name, size in sizes.items() if name in self.matrices}

    def tensors(self, residual: Residual) -> Tensors:
        hidden, dtype, outputs = residual.hidden_size, residual.dtype, self.outputs
        for name, size in outputs.items():
            weight = TensorInfo((size, hidden), dtype, 0, self.num_groups if name in ("q_proj", "k_proj") else None)
            yield from self.matrices[name].tensors(name, weight)
            if name in CONVOLVED:
                yield f"{name[0]}_conv.weight", weight._replace(shape=(size, self.conv_width))
                if self.conv_bias:
                    yield f"{name[0]}_conv.bias", weight._replace(shape=(size,))
        for name in ("A_log", "dt_bias"):
            yield name, TensorInfo((self.num_heads,), "float32", 0)
        yield from self.o_proj.tensors("o_proj", TensorInfo((hidden, outputs["v_proj"]), dtype, 1))

    def shard(self: _R, ranks: int) -> _R:
        return replace(self, num_heads=self.num_heads // ranks, num_groups=max(1, self.num_groups // ranks))

    def sharding_complaints(self, ranks: int) -> list[str]:
        if self.num_heads % ranks:
            return [f"tp={ranks} does not divide the {self.num_heads} recurrent heads"]
        if self.num_groups % ranks and ranks % self.num_groups:
            return [f"tp={ranks} must divide the {self.num_groups} groups of recurrent heads or be a multiple of them"]
        return []

    def size_complaints(self) -> list[str]:
        return out_of_range(
            recurrent_heads=(self.num_heads, 4096),
            recurrent_groups=(self.num_groups, 4096),
            recurrent_key_size=(self.key_size, 256),
            recurrent_value_size=(self.value_size, 1024),
            conv_width=(self.conv_width, 16),
        )

    def complaints(self) -> list[str]:
        if self.num_heads % self.num_groups:
            return [f"{self.num_groups} groups do not divide {self.num_heads} recurrent heads"]
        return []


class Mamba2(Recurrent, frozen=True, tag="mamba2"):
    """u = dt * v, and y gains D * v. Each group's y * silu(z) is normed. Its paper calls v, k and q x, B and C."""

    def tensors(self, residual: Residual) -> Tensors:
        yield from super().tensors(residual)
        yield "D", TensorInfo((self.num_heads,), "float32", 0)
        yield "norm.weight", TensorInfo((self.num_heads * self.value_size,), residual.dtype, 0)


class GatedDeltaNet(Recurrent, frozen=True, kw_only=True, tag="gated_delta_net"):
    """u = sigmoid(b_proj(x)) * (v - state @ k), with k of length 1 and q of length key size ** -0.5.

    Each head's y is normed, and then multiplied by silu(z).
    """

    b_proj: Matrix = Matrix()

    def tensors(self, residual: Residual) -> Tensors:
        yield from super().tensors(residual)
        yield "norm.weight", TensorInfo((self.value_size,), residual.dtype)
