from dataclasses import replace

import pytest
import torch

from model_executors.native.kernels import reference
from model_executors.native.kernels.protocol import Heads, Norm, Pages, Rotary
from model_executors.native.kernels.weight import FP8, to_fp8
from tests.support.batches import make_batch, page_tables
from tests.support.marks import quick

PAGE_SIZE = 16
DECODES = [(1, 0), (2, 299), (3, 64)]
RUNS = [(4, 0, 3), (5, 100, 250)]
SOURCE_LENS = [1, 140, 64, 17, 70]


def rotary(bench, pairs, interleaved=False):
    angles = torch.rand(300, pairs, device=bench.device) * 6
    return Rotary(torch.stack([angles.cos(), angles.sin()], 1), interleaved)


def table(bench, *shape):
    return bench.randn(*shape).float()


def qk_norms(bench, size):
    return tuple(Norm(1 + bench.randn(size, spread=0.1), None, 1e-6, False) for _ in range(2))


VARIANTS = {
    "llama": lambda b: Heads(4, 1, 128, 0.09, rotary=rotary(b, 64)),
    "t5": lambda b: Heads(2, 2, 64, 0.2, relative_bias=table(b, 2, 41)),
    "alibi-odd-size": lambda b: Heads(2, 2, 21, 0.2, slopes=table(b, 2).abs() / 50),
    "soft-cap-window": lambda b: Heads(2, 1, 256, 0.2, soft_cap=5.0, window=70, rotary=rotary(b, 128)),
    "sinks-partial-rotary": lambda b: Heads(2, 1, 80, 0.1, window=20, sinks=4, rotary=rotary(b, 10)),
    "qk-norm-interleaved": lambda b: Heads(2, 2, 32, 0.2, rotary=rotary(b, 8, True), qk_norms=qk_norms(b, 32)),
    "null-logits": lambda b: Heads(4, 2, 64, 0.125, window=100, null_logits=3 + table(b, 4)),
    "v-norm-wide": lambda b: Heads(2, 1, 512, 0.04, rotary=rotary(b, 256), qk_norms=qk_norms(b, 512), v_norm=True),
    "many-queries": lambda b: Heads(18, 1, 16, 0.25),
}


def dirty_pages(bench, heads, table, count, fp8, abreast=1):
    """The last of `abreast` layers whose pages alternate in memory."""
    memory = torch.full((2 * heads.keys, count, abreast, PAGE_SIZE, heads.size), torch.nan, device=bench.device)
    return Pages(memory.to(FP8)[:, :, -1], table, 2**-5) if fp8 else Pages(memory.to(bench.dtype)[:, :, -1], table)


def fill_past(bench, pages, heads, starts):
    """Give each (row, position) its earlier keys and values, but for those that have left the window."""
    for row, start in starts:
        kept = [at for at in range(start) if not heads.window or at > start - heads.window or at < heads.sinks]
        at = torch.tensor(kept, dtype=torch.long, device=bench.device)
        values = bench.randn(2 * heads.keys, len(kept), heads.size)
        stored = to_fp8(values, pages.scale) if pages.data.dtype == FP8 else values
        pages.data.view(torch.uint8)[:, pages.table[row, at // PAGE_SIZE], at % PAGE_SIZE] = stored.view(torch.uint8)


def check_causal(bench, triton_kernels, heads, decodes, runs, fp8, abreast=1, longest=300):
    tables, count = page_tables(len(decodes) + len(runs), longest, PAGE_SIZE, device=bench.device)
    batch = make_batch(tables, decodes, runs, padding=1)
    pages, reference_pages = (dirty_pages(bench, heads, tables.pages, count, fp8, abreast) for _ in range(2))
    fill_past(bench, pages, heads, [place[:2] for place in [*decodes, *runs]])
    reference_pages.data.copy_(pages.data)
    qkv = bench.randn(len(batch.rows), (heads.queries + 2 * heads.keys) * heads.size)
    fp8_scale = 0.01 if fp8 else None

    expected = reference.attention(batch, PAGE_SIZE, bench.dtype).causal(qkv.clone(), heads, reference_pages, fp8_scale)
    actual = triton_kernels.attention(batch, PAGE_SIZE, bench.dtype).causal(qkv, heads, pages, fp8_scale)

    bench.assert_close(actual, expected)
    written = ~reference_pages.data[:, 1:].float().isnan()
    assert torch.equal(written, ~pages.data[:, 1:].float().isnan())
    bench.assert_close(*(p.data[:, 1:].float()[written].to(p.data.dtype) for p in (pages, reference_pages)))


@pytest.mark.parametrize("variant", quick(VARIANTS, "llama"))
def test_causal(bench, triton_kernels, variant):
    runs = RUNS[:1] if variant in ("many-queries", "v-norm-wide") else RUNS
    check_causal(bench, triton_kernels, VARIANTS[variant](bench), DECODES, runs, fp8=False)


@pytest.mark.slow
def test_a_token_sees_only_its_own_chunk(bench, triton_kernels):
    heads = Heads(1, 1, 32, 0.2, window=148, chunk=148)
    check_causal(bench, triton_kernels, heads, [(1, 296)], [(2, 130, 160)], fp8=False)


@pytest.mark.parametrize("fp8", [False, True])
def test_pages_that_alternate_with_other_layers(bench, triton_kernels, fp8):
    check_causal(bench, triton_kernels, Heads(2, 1, 32, 0.2), [(1, 70)], [(2, 40, 60)], fp8, abreast=3)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "t5"])
def test_causal_with_fp8(bench, triton_kernels, variant):
    heads = VARIANTS[variant](bench)
    if heads.rotary:
        # Quarter turns are exact, so both sides round the same keys to FP8.
        angles = torch.randint(4, (300, 64), device=bench.device) * torch.pi / 2
        heads = replace(heads, rotary=Rotary(torch.stack([angles.cos(), angles.sin()], 1).round()))
    check_causal(bench, triton_kernels, heads, DECODES, RUNS, fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_a_decode_batch_too_large_to_split(bench, triton_kernels, fp8):
    decodes = [(row, row * 7 % 300) for row in range(1, 301)]
    check_causal(bench, triton_kernels, Heads(32, 8, 128, 0.09), decodes, [], fp8)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_long_contexts_among_many_short_ones(bench, triton_kernels, fp8):
    decodes = [(row, 4200 - row if row % 20 == 7 else row * 7 % 300) for row in range(1, 41)]
    check_causal(bench, triton_kernels, Heads(16, 8, 64, 0.12), decodes, [], fp8, longest=4200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"_BUSY_PROGRAMS": 1}, {"_PLANNED_AT_ONCE": 4, "_COMBINED_AT_ONCE": 2, "_COMBINING_PROGRAMS": 3}],
    ids=["left whole", "in several rounds"],
)
def test_a_small_batch_by_the_ways_of_large_ones(bench, triton_kernels, monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setattr(f"model_executors.native.kernels.triton.split_kv.{name}", value)
    check_causal(bench, triton_kernels, Heads(2, 1, 32, 0.2), [*DECODES, (4, 130), (5, 5)], [], fp8=False)


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
def test_cross(bench, triton_kernels, fp8):
    heads = Heads(2, 2, 64, 0.125)
    tables, count = page_tables(5, 300, PAGE_SIZE, SOURCE_LENS, bench.device)
    sources = make_batch(tables, runs=[(row, 0, length) for row, length in enumerate(SOURCE_LENS, 1)], padding=1)
    batch = make_batch(tables, DECODES, RUNS, padding=1)
    kv, q = bench.randn(len(sources.rows), 256), bench.randn(len(batch.rows), 128)

    def attend(kernels):
        pages = dirty_pages(bench, heads, tables.source_pages, count, fp8)
        kernels.attention(sources, PAGE_SIZE, bench.dtype).store_source(kv.clone(), heads, pages)
        return kernels.attention(batch, PAGE_SIZE, bench.dtype).cross(q, heads, pages)

    bench.assert_close(attend(triton_kernels), attend(reference))


def test_bidirectional(bench, triton_kernels):
    heads = VARIANTS["t5"](bench)
    tables, _ = page_tables(5, 1, PAGE_SIZE, SOURCE_LENS, bench.device)
    batch = make_batch(tables, runs=[(row, 0, length) for row, length in enumerate(SOURCE_LENS, 1)], padding=1)
    qkv = bench.randn(len(batch.rows), 384)
    actual, expected = (
        k.attention(batch, PAGE_SIZE, bench.dtype).bidirectional(qkv, heads) for k in (triton_kernels, reference)
    )
    bench.assert_close(actual, expected)


def test_tma_read_no_key_of_another_sequence(bench, triton_kernels, monkeypatch):
    if bench.device == "cpu":
        monkeypatch.setattr("model_executors.native.kernels.triton.flash_attention.is_hopper", lambda device: True)
    heads = Heads(2, 2, 128, 0.09)
    tables, _ = page_tables(3, 1, PAGE_SIZE, [5, 140, 9], bench.device)
    batch = make_batch(tables, runs=[(1, 0, 5), (2, 0, 140), (3, 0, 9)])
    qkv = bench.randn(154, 768)
    expected = reference.attention(batch, PAGE_SIZE, bench.dtype).bidirectional(qkv, heads)
    qkv[:5] = qkv[145:] = torch.nan
    actual = triton_kernels.attention(batch, PAGE_SIZE, bench.dtype).bidirectional(qkv, heads)
    bench.assert_close(actual[5:145], expected[5:145])


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 20])
def test_keys_that_another_layer_has_stored(bench, triton_kernels, window):
    heads = Heads(2, 1, 32, 0.2, window=window, rotary=rotary(bench, 16), qk_norms=qk_norms(bench, 32), v_norm=True)
    tables, count = page_tables(2, 300, PAGE_SIZE, device=bench.device)
    batch = make_batch(tables, [(1, 70)], [(2, 40, 90)], padding=1)
    pages, qkv = dirty_pages(bench, heads, tables.pages, count, False), bench.randn(len(batch.rows), 128)
    fill_past(bench, pages, heads, [(1, 70), (2, 40)])
    expected = reference.attention(batch, PAGE_SIZE, bench.dtype).causal(qkv.clone(), heads, pages)
    for kernels, x in ((reference, qkv[:, :64]), (triton_kernels, qkv[:, :64]), (triton_kernels, qkv)):
        attention = kernels.attention(batch, PAGE_SIZE, bench.dtype)
        bench.assert_close(attention.causal(x.clone(), replace(heads, shared_kv=x is not qkv), pages), expected)


@pytest.mark.parametrize(
    ("queries", "rank", "pairs", "window", "fp8"),
    [
        (3, 24, 4, 20, False),
        (2, 32, 8, None, True),
        pytest.param(20, 512, 32, None, False, marks=pytest.mark.gpu),
        pytest.param(16, 512, 32, None, True, marks=pytest.mark.gpu),
    ],
)
def test_latent(bench, triton_kernels, queries, rank, pairs, window, fp8):
    size, turns = rank + 2 * pairs, rotary(bench, pairs, interleaved=not window)
    heads = Heads(queries, 1, size, size**-0.5, window=window, sinks=4 if window else 0, rotary=turns)
    runs = [(4, 0, 3), (5, 100, 250 if bench.device == "cuda" else 130)]
    tables, count = page_tables(5, 300, PAGE_SIZE, device=bench.device)
    batch = make_batch(tables, DECODES, runs, padding=1)
    past = dirty_pages(bench, heads, tables.pages, count, fp8)
    fill_past(bench, past, heads, [place[:2] for place in [*DECODES, *runs]])
    tokens, norm = len(batch.rows), qk_norms(bench, rank)[0]
    q, q_whole, kv = bench.randn(queries, tokens, rank), bench.randn(tokens, queries, size), bench.randn(tokens, size)

    def attend(kernels, kv, pages):
        attention = kernels.attention(batch, PAGE_SIZE, bench.dtype)
        return attention.latent(q.transpose(0, 1), q_whole.clone()[..., rank:], kv.clone(), norm, heads, pages)

    if fp8:
        # Exact keys, which both sides round alike.
        kv, norm = kv.sign().where(kv != 0, 1), replace(norm, epsilon=0.0)
        turns.table.round_()
    ours, theirs = (replace(past, data=past.data[:1].clone()) for _ in range(2))
    bench.assert_close(attend(triton_kernels, kv, ours), attend(reference, kv, theirs))
    bench.assert_close(*(pages.data[:, 1:].float().nan_to_num().to(pages.data.dtype) for pages in (ours, theirs)))
