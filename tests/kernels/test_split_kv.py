import random

import pytest
import torch

from model_executors.native.kernels.protocol import Heads, Pages
from tests.support.batches import make_batch, page_tables

BLOCK, LONGEST = 64, 1 << 17


def plan(bench, lengths, abreast):
    from model_executors.native.kernels.triton.split_kv import SplitKv

    tables, _ = page_tables(1, LONGEST, 16, device=bench.device)
    batch = make_batch(tables, [(1, length - 1) if length else (0, 0) for length in lengths])
    return SplitKv(batch).split(
        Heads(1, 1, 32, 1.0), Pages(torch.empty(2, 1, 16, 32), tables.pages), False, BLOCK, abreast, 32
    )


@pytest.mark.parametrize("count", [1, 40, 1300])
@pytest.mark.parametrize("abreast", [1, 8, 3000])
def test_the_pieces_hold_each_key_once(bench, triton_kernels, count, abreast):
    rng = random.Random(count + abreast)
    lengths = [0 if rng.random() < 0.1 else min(1 + int(rng.lognormvariate(5, 2)), LONGEST) for _ in range(count)]
    split = plan(bench, lengths, abreast)
    read, owners = [0] * count, []
    for token, _, length, start, end, part in split.pieces.tolist():
        if start < end:
            assert (length, start, start % BLOCK) == (lengths[token], read[token], 0)
            assert part == (-1 if end - start == length else len(owners))
            owners += [token] * (part >= 0)
            read[token] = end
    assert read == lengths
    assert len(owners) <= len(split.parts)
    listed = [(token, first + index) for token, first, parts in split.cuts.tolist() for index in range(parts)]
    assert listed == [(token, part) for part, token in enumerate(owners)]


def test_a_long_sequence_is_cut_also_in_a_graph_with_room_for_many(bench, triton_kernels):
    pieces = plan(bench, [200] * 99 + [20_000] + [0] * 924, abreast=8).pieces
    assert (pieces[:, 4] - pieces[:, 3]).max() == 512
    assert ((pieces[:, 3] == 0) & (pieces[:, 4] == 200)).sum() == 99
