"""Adds each token's own LoRA adapter to the output of a projection.

The host groups a batch's tokens by slot into tiles, so the work follows the tokens in the batch and the ranks
of their adapters, and not the number of slots.
"""

from collections.abc import Sequence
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
        """Each slot in use with its tokens, for the plain path."""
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


def add_lora(
    x: Tensor, y: Tensor, bias: Tensor | None, bank: LoraBank, plan: Plan, row: int, widths: Sequence[int]
) -> None:
    """Adapt `y = x @ W.T + bias` in place. Its columns are modules of `widths`, with index rows from `row` on."""
    if x.is_cuda:
        from model_executors.native.kernels.triton.lora import add_lora_triton

        add_lora_triton(x, y, bias, bank, plan, row, widths)
    else:
        add_lora_plain(x, y, bias, bank, plan, row, widths)


def add_lora_plain(
    x: Tensor, y: Tensor, bias: Tensor | None, bank: LoraBank, plan: Plan, row: int, widths: Sequence[int]
) -> None:
    outputs = y.split(list(widths), dim=1)
    biases = None if bias is None else bias.split(list(widths))
    for slot, tokens in plan.groups:
        values, inputs = bank.values[slot], x[tokens]
        for part, (rank, down, up, gain) in enumerate(bank.index[slot, row : row + len(widths)].tolist()):
            if not rank:
                continue
            width = widths[part]
            hidden = inputs @ values[down : down + rank * x.shape[1]].view(rank, -1).t()
            adapted = torch.addmm(outputs[part][tokens], hidden, values[up : up + rank * width].view(rank, -1))
            if gain >= 0:
                shift = 0.0 if biases is None else biases[part].float()
                adapted = ((adapted.float() - shift) * values[gain : gain + width] + shift).to(y.dtype)
            outputs[part][tokens] = adapted
