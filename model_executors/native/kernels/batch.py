"""The input of one forward pass: tokens of many sequences, packed without padding between them.

Sizes are tensor shapes and everything else is tensor content, so that a captured CUDA graph can replay any
step that fits its shapes. Index tensors are int32.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from model_formats.spec.stack import Stack

# Row 0 of each page table holds only page 0, which no sequence owns. Padding tokens have row 0 and position 0.
PADDING_ROW = 0
PADDING_PAGE = 0
# The columns of `Batch.offsets`: one for each of M-RoPE's three axes, and then this.
AHEAD = 3
OFFSET_COLUMNS = 4
# A longer step keeps the device busy for longer than its kernels take to launch, and padding it costs more.
LONGEST_GRAPH = 2048

# Fused outputs are in the order of the name. Without a gate, `gate_up_proj` is `up_proj` alone.
Projection = Literal[
    "qkv_proj", "o_proj", "cross_q_proj", "cross_kv_proj", "cross_o_proj", "gate_up_proj", "down_proj",
    "output_gate", "recurrent_vqk_proj", "recurrent_zab_proj", "recurrent_o_proj",
    "q_a_proj", "q_b_proj", "kv_a_proj", "k_b_proj", "v_b_proj",
    "router", "shared_gate", "experts_gate_up_proj", "experts_down_proj", "latent_in_proj", "latent_out_proj",
]  # fmt: skip
# Among transformers' own modules, a projection goes by the path of its first map.
Site = tuple[Stack, str]


class LoraDeltas(Protocol):
    """The adapters of one batch's tokens."""

    def targets(self, stack: Stack, projection: Projection) -> bool: ...

    def add(self, stack: Stack, layer: int, projection: Projection, x: Tensor, y: Tensor, bias: Tensor | None) -> None:
        """Turn `y = x @ W.T + bias`, in place, into what each token's adapter computes."""

    def by_expert(self, chosen: Tensor, experts: int) -> "LoraDeltas":
        """For a `y` with a row for each token and each of its `chosen` experts. `x` has one too, or one for a token."""

    def by_head(self, heads: int) -> "LoraDeltas":
        """Likewise for a matrix that each head has one of."""


class TokenRun(NamedTuple):
    """Consecutive tokens of one sequence."""

    first: int
    tokens: int
    row: int
    position: int


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Tensor  # [tokens]; id `vocab_size + i` stands for `virtual[i]`
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]
    source_lens: Tensor  # by row
    # Tokens that attend one by one come first. For the first `len(decode_lens)` tokens this holds
    # `position + 1`, or 0 where the token is padding or lies in a tile.
    decode_lens: Tensor
    # [tiles, 2]: first token and token count (0 for padding) of each run of one sequence's consecutive tokens,
    # at most `Transformer.tile_size` long.
    tiles: Tensor
    virtual: Tensor | None = None  # [rows, hidden]
    lora: LoraDeltas | None = None
    # What the tiles cover, for a kernel that needs it on the host. A step that a graph may hold has none.
    runs: tuple[TokenRun, ...] = ()
    # In int64: the only tokens whose final hidden states are read, if the others' need not be finished.
    wanted: Tensor | None = None
    # [tokens, 4], for a model whose pictures need it. Added to a token's position, these give its rotary position on
    # each axis, and the last position that it sees. A token that sees ahead lies in a tile, with all that it sees.
    offsets: Tensor | None = None
