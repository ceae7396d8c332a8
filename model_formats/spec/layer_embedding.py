"""Per-layer embeddings. With H the hidden size, D the block's size and V its vocabulary, its tensors are:

table [V, D]    token_proj, gate_proj [D, H]    norm [D]    o_proj [H, D]
"""

from typing import ClassVar

from msgspec.structs import replace

from model_formats.spec.base import Residual, TensorInfo, Tensors, out_of_range
from model_formats.spec.block import Block
from model_formats.spec.feed_forward import Activation


class LayerEmbedding(Block, frozen=True, kw_only=True, tag="layer_embedding"):
    """o_proj(activation(gate_proj(x)) * e), in floats. With t the token's embedding at the stack's start,

    e = (table[id] * sqrt(D) + norm(token_proj(t) / sqrt(H))) / sqrt(2)
    """

    name: ClassVar[str] = "embedding"
    reads_residual: ClassVar[bool] = True

    size: int
    vocab_size: int
    activation: Activation
    # Stands for the rows of a prompt table, and for any other id beyond this vocabulary.
    virtual_id: int = 0

    def tensors(self, residual: Residual) -> Tensors:
        hidden, dtype = residual.hidden_size, residual.dtype
        yield "table.weight", TensorInfo((self.vocab_size, self.size), dtype, 1)
        yield "token_proj.weight", TensorInfo((self.size, hidden), dtype)
        yield "norm.weight", TensorInfo((self.size,), dtype)
        yield "gate_proj.weight", TensorInfo((self.size, hidden), dtype, 0)
        yield "o_proj.weight", TensorInfo((hidden, self.size), dtype, 1)

    def shard(self, ranks: int) -> "LayerEmbedding":
        return replace(self, size=self.size // ranks)

    def sharding_complaints(self, ranks: int) -> list[str]:
        return (
            [f"tp={ranks} does not divide the {self.size} columns of a layer's embedding"] if self.size % ranks else []
        )

    def size_complaints(self) -> list[str]:
        return out_of_range(
            hidden_size_per_layer_input=(self.size, 2**17), vocab_size_per_layer_input=(self.vocab_size, 2**22)
        )

    def complaints(self) -> list[str]:
        fits = 0 <= self.virtual_id < self.vocab_size
        return [] if fits else [f"the padding token {self.virtual_id} has no per-layer embedding"]
