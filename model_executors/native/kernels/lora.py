"""Adds each token's own LoRA adapter to the output of a projection.

The host groups a batch's tokens by slot into tiles, so the work follows the tokens in the batch and the ranks
of their adapters, and not the number of slots. Where each expert has a matrix, the device regroups them by slot
and expert.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Tokens in a tile: the fewest rows that tensor cores multiply.
TILE = 16
# A module's rank (0: unchanged), and where in the slot its down, up and gain (-1: none) begin.
INDEX_FIELDS = 4


@dataclass(frozen=True)
class LoraBank:
    # [slots, length]. down is [rank, inputs], up is [rank, outputs] and gain is [outputs]. Experts have no gain, and
    # an axis after the rank.
    values: Tensor
    index: Tensor  # [slots, modules, INDEX_FIELDS], int32
    max_rank: int
    # Divides every offset and width.
    alignment: int


@dataclass(frozen=True)
class Plan:
    """`TILE` token numbers for each tile, and then each tile's slot; -1 wherever there is none.

    With `experts`, pairs stand in place of tokens, and `slot * experts + expert` in place of slots.
    """

    words: Tensor
    tokens: int
    experts: int = 1
    # Otherwise the tiles in use come first.
    regrouped: bool = False

    @property
    def tiles(self) -> int:
        return len(self.words) // (TILE + 1)

    @cached_property
    def groups(self) -> list[tuple[int, Tensor]]:
        """Each slot in use with its tokens, for the reference kernel."""
        tokens = self.words[: self.tiles * TILE].long()
        slots = self.words[self.tiles * TILE :].repeat_interleave(TILE).where(tokens >= 0, -1)
        return [(slot, tokens[slots == slot]) for slot in slots.unique().tolist() if slot >= 0]

    def by_expert(self, chosen: Tensor, experts: int, slots: int) -> "Plan":
        """`chosen` is [tokens, top_k]. No size depends on its values, so a graph can hold this."""
        keys = torch.add(chosen, self._token_slots[:, None], alpha=experts).flatten().clamp_(min=-1)
        count = len(keys)
        pairs = torch.arange(count, dtype=keys.dtype, device=keys.device)
        if 4 * count <= experts:
            # Hardly two share an expert, so each gets a tile, unsorted.
            words = keys.new_full((count * (TILE + 1),), -1)
            words[: count * TILE : TILE], words[count * TILE :] = pairs, keys
            return Plan(words, count, experts, regrouped=True)
        keys, order = keys.sort(stable=True)
        lanes = (pairs - torch.searchsorted(keys, keys)) % TILE
        tiles = (lanes == 0).cumsum(0) - 1
        # Pairs without an adapter fill tiles too.
        words = keys.new_full((plan_size(count, slots * experts + 1),), -1)
        words.scatter_(0, tiles * TILE + lanes, order.int())
        words[len(words) // (TILE + 1) * TILE :].scatter_(0, tiles, keys)
        return Plan(words, count, experts, regrouped=True)

    @cached_property
    def _token_slots(self) -> Tensor:
        tokens, slots = self.words.split([self.tiles * TILE, self.tiles])
        # Empty places all write to one more, before the first token's.
        found = self.words.new_full((1 + self.tokens,), -1)
        return found.scatter_(0, tokens.long() + 1, slots[:, None].expand(-1, TILE).flatten())[1:]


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
