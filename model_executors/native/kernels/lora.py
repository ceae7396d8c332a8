"""Adds each token's own LoRA adapter to the output of a projection.

The host groups a batch's tokens by slot into tiles, so the work follows the tokens in the batch and the ranks
of their adapters, and not the number of slots.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# Tokens in a tile: the fewest rows that tensor cores multiply.
TILE = 16
# A module's rank (0: unchanged), and where in the slot its down, up and gain (-1: none) begin.
INDEX_FIELDS = 4


@dataclass(frozen=True)
class LoraBank:
    values: Tensor  # [slots, length]; down is [rank, inputs], up is [rank, outputs], gain is [outputs]
    index: Tensor  # [slots, modules, INDEX_FIELDS], int32
    max_rank: int
    # Divides every offset and width.
    alignment: int


@dataclass(frozen=True)
class Plan:
    """`TILE` token numbers for each tile, and then each tile's slot; -1 wherever there is none."""

    words: Tensor

    @property
    def tiles(self) -> int:
        return len(self.words) // (TILE + 1)

    @cached_property
    def groups(self) -> list[tuple[int, Tensor]]:
        """Each slot in use with its tokens, for the reference kernel."""
        tokens = self.words[: self.tiles * TILE].long()
        slots = self.words[self.tiles * TILE :].repeat_interleave(TILE).where(tokens >= 0, -1)
        return [(slot, tokens[slots == slot]) for slot in slots.unique().tolist() if slot >= 0]


def plan_size(tokens: int, slots: int) -> int:
    """At worst, every slot in use leaves a tile with one token."""
    return (tokens + (TILE - 1) * min(tokens, slots)) // TILE * (TILE + 1)


def write_plan(token_slots: NDArray[np.int32], out: NDArray[np.int32]) -> None:
    # Sixteen-bit keys get a radix sort.
    keys = (token_slots + 1).astype(np.uint16)
    sizes = np.bincount(keys, minlength=1)
    adapted, sizes = keys.argsort(kind="stable")[sizes[0] :], sizes[1:]
    tiles = (sizes + TILE - 1) // TILE
    gaps = tiles * TILE - sizes
    out.fill(-1)
    out[np.arange(len(adapted)) + (gaps.cumsum() - gaps).repeat(sizes)] = adapted
    tile_slots = np.arange(len(sizes)).repeat(tiles)
    out[len(out) // (TILE + 1) * TILE :][: len(tile_slots)] = tile_slots
