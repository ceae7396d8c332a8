"""Attention where a batch has `offsets`: rotary positions on three axes, and tokens that see ahead."""

from dataclasses import replace

import pytest
import torch

from model_executors.native.kernels import reference
from model_executors.native.kernels.batch import AHEAD, OFFSET_COLUMNS
from model_executors.native.kernels.protocol import Heads
from tests.kernels.test_attention import PAGE_SIZE, dirty_pages, fill_past, rotary
from tests.support.batches import make_batch, page_tables

DECODES, RUNS = [(1, 60)], [(2, 20, 170)]
# In the batch. The second picture crosses from one tile into the next.
PICTURES = [(2, 9), (100, 145)]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["axes", "window", "shared"])
def test_triton_equals_the_reference(bench, triton_kernels, variant):
    tables, count = page_tables(2, 200, PAGE_SIZE, device=bench.device)
    plain = make_batch(tables, DECODES, RUNS, padding=1)
    offsets = torch.zeros(len(plain.rows), OFFSET_COLUMNS, dtype=torch.int32, device=bench.device)
    offsets[plain.rows > 0, :AHEAD] = torch.randint(-20, 1, (151, AHEAD), dtype=torch.int32, device=bench.device)
    for start, stop in PICTURES:
        offsets[start:stop, AHEAD] = torch.arange(stop - start - 1, -1, -1)
    batch = replace(plain, offsets=offsets)
    heads = Heads(1, 1, 32, 0.2, window=None if variant == "axes" else 30, sees_ahead=True)
    if variant == "axes":
        axes = torch.arange(12, dtype=torch.int32, device=bench.device) % 3
        heads = replace(heads, rotary=replace(rotary(bench, 12), axes=axes))
    pages = dirty_pages(bench, heads, tables.pages, count, False)
    fill_past(bench, pages, heads, [place[:2] for place in DECODES + RUNS])
    qkv = bench.randn(len(batch.rows), 3 * heads.size)

    def attend(kernels, batch):
        return kernels.attention(batch, PAGE_SIZE, bench.dtype).causal(qkv.clone(), heads, pages)

    if variant == "shared":
        attend(reference, batch)
        qkv, heads = qkv[:, : heads.size].contiguous(), replace(heads, shared_kv=True)
    expected = attend(reference, batch)
    assert (expected - attend(reference, plain)).abs().max() > 0.1
    bench.assert_close(attend(triton_kernels, batch), expected)
