"""Batches for the transformer and its kernels, made without the scheduler."""

from typing import NamedTuple

import torch

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.protocol import TILE_SIZE


class PageTables(NamedTuple):
    pages: torch.Tensor
    source_pages: torch.Tensor
    source_lens: torch.Tensor


def page_tables(sequences, tokens, page_size, source_lens=(), device="cpu"):
    """Tables in which row `i + 1` has room for `tokens` on scattered pages, and the number of pages in all."""
    columns, source_columns = -(-tokens // page_size), -(-max(source_lens, default=0) // page_size)
    count = sequences * (columns + source_columns)
    owned = 1 + torch.randperm(count, generator=torch.Generator().manual_seed(0)).view(sequences, -1)
    table = torch.nn.functional.pad(owned, (0, 0, 1, 0)).int().to(device)
    lens = _ints([0, *(source_lens or [0] * sequences)], device)
    return PageTables(table[:, :columns].contiguous(), table[:, columns:].contiguous(), lens), count + 1


def make_batch(tables, decodes=(), runs=(), ids=None, padding=0, **extra):
    """`decodes` are (row, position) and `runs` are (row, start, end); `ids[row - 1]` has a sequence's tokens.

    `padding` adds that many tokens after the decodes and at the end, and as many empty tiles. A `KvCache` serves as
    `tables`.
    """
    places = [*decodes, *[(0, 0)] * padding]
    decode_lens = [position + 1 if row else 0 for row, position in places]
    tiles = []
    for row, start, end in runs:
        tiles += [(len(places) + at - start, min(TILE_SIZE, end - at)) for at in range(start, end, TILE_SIZE)]
        places += [(row, position) for position in range(start, end)]
    places += [(0, 0)] * padding
    tiles += [(0, 0)] * (padding if runs else 0)
    device = tables.source_lens.device
    return Batch(
        token_ids=_ints([ids[row - 1][position] if ids and row else 0 for row, position in places], device),
        positions=_ints([position for _, position in places], device),
        rows=_ints([row for row, _ in places], device),
        source_lens=tables.source_lens,
        decode_lens=_ints(decode_lens, device),
        tiles=_ints(tiles, device).view(-1, 2),
        **extra,
    )


def _ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)
