"""Which prompts of a large step go to `prompt_attention.py`, and where their keys and tiles lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from model_executors.native.kernels.batch import LONGEST_GRAPH, Batch
from model_executors.native.kernels.protocol import TILE_SIZE, Heads
from model_executors.native.kernels.transfer import upload
from model_executors.native.kernels.triton import long_attention
from model_executors.native.kernels.triton.launch import HAS_GLUON, is_hopper

# Of tokens and of keys, and the size of a head.
BLOCK = 128
# A run that is short and has little before it would fill only a corner of its block.
_LEAST_TOKENS, _LEAST_PAST = 96, 512
# In heads of keys or values times blocks: 128 MiB, which the feed-forward block after it needs anyway.
_MOST_GATHERED = 4096


class Prompts(NamedTuple):
    # [blocks, 3]: a page table's row, the block's first position, and how many of its keys exist.
    blocks: Tensor
    # [tiles, 4], longest first: its last block and its first, the token at its first position, and the first and
    # the end of the tokens that exist, as `first << 8 | end` from there.
    tiles: Tensor
    # `Batch.tiles` of the other runs.
    others: Tensor


def takes(x: Tensor, heads: Heads) -> bool:
    # A step that a graph may hold has no `runs`.
    if len(x) <= LONGEST_GRAPH or heads.size != BLOCK or x.element_size() != 2:
        return False
    plain = long_attention.takes(heads) and heads.null_logits is None and not heads.sees_ahead
    return plain and HAS_GLUON and is_hopper(x.device)


def plan(batch: Batch, key_heads: int) -> Prompts:
    """Tiles begin at whole blocks of positions, so that only one block of keys needs a mask."""
    blocks: list[tuple[int, int, int]] = []
    tiles: list[tuple[int, int, int, int]] = []
    others: list[tuple[int, int]] = []
    for first, tokens, row, position in batch.runs:
        end, base = position + tokens, len(blocks)
        fits = 2 * key_heads * (base + -(-end // BLOCK)) <= _MOST_GATHERED
        if (tokens < _LEAST_TOKENS and position < _LEAST_PAST) or position >= long_attention.LEAST_PAST or not fits:
            others += [(first + done, min(TILE_SIZE, tokens - done)) for done in range(0, tokens, TILE_SIZE)]
            continue
        blocks += [(row, start, min(BLOCK, end - start)) for start in range(0, end, BLOCK)]
        for start in range(position - position % BLOCK, end, BLOCK):
            existing = max(position - start, 0) << 8 | min(BLOCK, end - start)
            tiles.append((base + start // BLOCK, base, first + start - position, existing))
    tiles.sort(key=lambda tile: tile[1] - tile[0])

    def table(rows: Sequence[tuple[int, ...]], width: int) -> Tensor:
        return upload(np.array(rows, np.int32).reshape(-1, width), batch.rows.device, np.int32)

    return Prompts(table(blocks, 3), table(tiles, 4), table(others, 2) if tiles else batch.tiles)
