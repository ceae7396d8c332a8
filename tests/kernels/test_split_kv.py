import random

import pytest
import torch

from tests.support.batches import make_batch, page_tables

BLOCK = 64


@pytest.mark.parametrize("seed", range(6))
def test_shares_are_equal_and_hold_each_key_once(bench, triton_kernels, monkeypatch, seed):
    from model_executors.native.kernels.triton import split_kv

    rng = random.Random(seed)
    room, count = rng.choice([1, 5, 99, 1500]), rng.choice([1, 40, 1300])
    lengths = [0 if rng.random() < 0.1 else 1 + int(rng.lognormvariate(5, 2)) for _ in range(count)]
    places = [(1, length - 1) if length else (0, 0) for length in lengths]
    batch = make_batch(page_tables(1, 1, 16, device=bench.device)[0], places)
    monkeypatch.setattr(split_kv, "resident_programs", lambda kernel, device: room)
    splits = []
    kind = split_kv.Kind(False, BLOCK, 1, 1, 32, None, 0, None, 1 << 20)
    split_kv.SplitKv(batch).attend(splits.append, kind, torch.empty(count, 32, device=bench.device))

    pieces, read, parts, works = splits[-1].pieces.tolist(), [0] * count, {}, []
    for piece in range(splits[-1].shares):
        works.append(0)
        while piece >= 0:
            token, _, length, start, end, part, piece, _ = pieces[piece]
            if start < end:
                assert (length, start) == (lengths[token], read[token])
                assert (part < 0) == (end - start == length)
                assert part < 0 or parts.setdefault(part, token) == token
                read[token] = end
                works[-1] += -(-(end - start) // BLOCK)
    assert read == lengths
    assert splits[-1].shares <= room
    assert max(works) <= -(-(sum(works) + count) // len(works))
    cut, *cuts = splits[-1].cuts.tolist()
    listed = [token for token, spanned in zip(cuts[: 3 * cut : 3], cuts[2::3], strict=False) for _ in range(spanned)]
    assert listed == list(parts.values())
