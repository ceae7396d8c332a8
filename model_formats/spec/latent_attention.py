"""Multi-head latent attention (MLA). With H the hidden size, N heads, L = `kv_rank` and R = `rope.dim`:

q_proj [N * (plain size + R), H], or q_a_proj [q rank, H], q_norm [q rank] and q_b_proj [N * (plain size + R), q rank]
kv_a_proj [L + R, H]    kv_norm [L]    kv_b_proj [N * (plain size + value size), L]    o_proj [H, N * value size]
"""

from typing import ClassVar

from msgspec.structs import replace

from model_formats.spec.attention import AnyAttention
from model_formats.spec.base import Residual, TensorInfo, Tensors, out_of_range
from model_formats.spec.rope import RopeSpec
from model_formats.spec.weight_formats import Matrix


class LatentAttention(AnyAttention, frozen=True, kw_only=True, tag="latent_attention"):
    """`kv_b_proj` makes each head's keys and values from one latent. Every key ends in the same rotary part."""

    name: ClassVar[str] = "attention"

    # The channels of a query or a key that do not turn.
    plain_size: int
    value_size: int
    kv_rank: int
    q_rank: int | None = None
    rope: RopeSpec
    # Of the norms in this block.
    norm_epsilon: float

    # `kv_b_proj` is applied head by head, to queries and results, and stays in floats.
    q_proj: Matrix = Matrix()
    q_a_proj: Matrix = Matrix()
    q_b_proj: Matrix = Matrix()
    kv_a_proj: Matrix = Matrix()
    o_proj: Matrix = Matrix()

    @property
    def latent_size(self) -> int:
        """What the cache holds for a token."""
        return self.kv_rank + self.rope.dim

    def tensors(self, residual: Residual) -> Tensors:
        hidden, dtype, heads = residual.hidden_size, residual.dtype, self.num_heads
        queries = heads * (self.plain_size + self.rope.dim)
        if self.q_rank is None:
            yield from self.q_proj.tensors("q_proj", TensorInfo((queries, hidden), dtype, 0))
        else:
            yield from self.q_a_proj.tensors("q_a_proj", TensorInfo((self.q_rank, hidden), dtype))
            yield "q_norm.weight", TensorInfo((self.q_rank,), dtype)
            yield from self.q_b_proj.tensors("q_b_proj", TensorInfo((queries, self.q_rank), dtype, 0))
        yield from self.kv_a_proj.tensors("kv_a_proj", TensorInfo((self.latent_size, hidden), dtype))
        yield "kv_norm.weight", TensorInfo((self.kv_rank,), dtype)
        yield "kv_b_proj.weight", TensorInfo((heads * (self.plain_size + self.value_size), self.kv_rank), dtype, 0)
        yield from self.o_proj.tensors("o_proj", TensorInfo((hidden, heads * self.value_size), dtype, 1))
        if self.kv_cache:
            yield "kv_scale", TensorInfo((1,), "float32")

    def shard(self, ranks: int) -> "LatentAttention":
        """Every rank keeps the whole latent."""
        return replace(self, num_heads=self.num_heads // ranks)

    def sharding_complaints(self, ranks: int) -> list[str]:
        return [f"tp={ranks} does not divide the {self.num_heads} attention heads"] if self.num_heads % ranks else []

    def size_complaints(self) -> list[str]:
        return out_of_range(
            num_heads=(self.num_heads, 4096),
            qk_nope_head_dim=(self.plain_size, 1024),
            qk_rope_head_dim=(self.rope.dim, 128),
            v_head_dim=(self.value_size, 1024),
            kv_lora_rank=(self.kv_rank, 512),
            q_lora_rank=(self.q_rank or 1, 2**17),
        )

    def complaints(self) -> list[str]:
        return self.rope.complaints(self.plain_size + self.rope.dim)
