"""A long chunk after a long past. Without Hopper, plain PyTorch stands in for cuDNN, on small blocks."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from model_executors.native.kernels import reference
from model_executors.native.kernels.batch import TokenRun
from model_executors.native.kernels.protocol import Heads, Pages
from model_executors.native.kernels.weight import FP8, to_fp8
from model_executors.native.runner.inputs import Inputs
from tests.kernels.conftest import Bench
from tests.kernels.test_attention import PAGE_SIZE, dirty_pages, fill_past
from tests.support.batches import make_batch, page_tables
from tests.support.marks import quick


def batch_with_runs(tables, decodes, runs):
    """Its runs are found as the runner finds them."""
    batch = make_batch(tables, decodes, runs)
    ids, positions, rows = (np.array(each.tolist()) for each in (batch.token_ids, batch.positions, batch.rows))
    return replace(batch, runs=Inputs(ids, positions, rows, len(decodes), batch.tiles.tolist(), [], None).runs)


def test_runs_join_their_tiles():
    tables, _ = page_tables(3, 400, PAGE_SIZE)
    batch = batch_with_runs(tables, [(1, 9)], [(3, 7, 263), (2, 0, 130)])
    assert batch.runs == (TokenRun(1, 256, 3, 7), TokenRun(257, 130, 2, 0))


@pytest.mark.parametrize("variant", quick(["gqa", "fp8-null-logits", "shared-kv"], "gqa"))
def test_blocks_of_few_shapes_merge_into_causal_attention(bench, triton_kernels, monkeypatch, variant):
    long, shapes = triton_kernels.long_attention, set()

    def stand_in(q, k, v, scale):
        shapes.add((q.shape, q.stride(), k.shape, k.stride(), v.stride()))
        k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = q.float() @ k.mT * scale
        return torch.empty_like(q).copy_(scores.softmax(-1) @ v), scores.logsumexp(-1, keepdim=True)

    small = {"LEAST_PAST": 64, "QUERY_BLOCK": 32, "KEY_BLOCKS": (128, 64)}
    for name, value in (small | {"cudnn_attention": stand_in, "has_cudnn": lambda x: True}).items():
        monkeypatch.setattr(long, name, value)
    fp8, shared = "fp8" in variant, variant == "shared-kv"
    heads = Heads(2, 1, 64, 0.2, null_logits=5 + bench.randn(2).float() if fp8 else None, shared_kv=shared)
    # Two long runs, with and without keys left over; one whose past is too short, and one that is too short itself.
    decodes, runs = [(1, 70)], [(2, 210, 250), (3, 60, 92), (4, 64, 96), (5, 130, 140)]
    tables, count = page_tables(5, 256, PAGE_SIZE, device=bench.device)
    batch = batch_with_runs(tables, decodes, runs)
    pages = dirty_pages(bench, heads, tables.pages, count, fp8, abreast=2)
    fill_past(bench, pages, heads, [(1, 70 + shared), *((row, end if shared else start) for row, start, end in runs)])
    qkv = bench.randn(len(batch.rows), (2 if shared else 4) * heads.size)

    own_pages = replace(pages, data=pages.data.clone())
    expected = reference.attention(batch, PAGE_SIZE, bench.dtype).causal(qkv.clone(), heads, own_pages)
    bench.assert_close(triton_kernels.attention(batch, PAGE_SIZE, bench.dtype).causal(qkv, heads, pages), expected)
    assert len(shapes) == 2, "cuDNN would plan for each"


def test_a_failure_of_cudnn_leaves_all_keys_to_the_tile_kernel(bench, triton_kernels, monkeypatch, caplog):
    failing = Mock(side_effect=RuntimeError("No execution plans support the graph."))
    small = {"LEAST_PAST": 64, "QUERY_BLOCK": 32, "KEY_BLOCKS": (64,), "cudnn_failed": False}
    for name, value in (small | {"cudnn_attention": failing, "has_cudnn": lambda x: True}).items():
        monkeypatch.setattr(triton_kernels.long_attention, name, value)
    heads, (tables, count) = Heads(1, 1, 64, 0.2), page_tables(1, 96, PAGE_SIZE, device=bench.device)
    batch, qkv = batch_with_runs(tables, [], [(1, 64, 96)]), bench.randn(32, 3 * heads.size)
    pages = Pages(bench.randn(2, count, PAGE_SIZE, heads.size), tables.pages)

    expected = reference.attention(batch, PAGE_SIZE, bench.dtype).causal(qkv.clone(), heads, pages)
    attention = triton_kernels.attention(batch, PAGE_SIZE, bench.dtype)
    bench.assert_close(attention.causal(qkv, heads, pages), expected)
    assert triton_kernels.long_attention.attend_past(qkv, attention._long_runs, heads, pages) is None
    assert failing.call_count == 1 and "No execution plans" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("length, fp8", [(32_768, False), (32_768, True), (120_000, True)])
def test_the_end_of_a_long_prompt_is_as_accurate_as_its_cache(triton_kernels, monkeypatch, length, fp8):
    """With Llama 3.1 8B's heads, against float32: of the stored keys and values, and of those before rounding."""
    heads, start, scale = Heads(32, 8, 128, 128**-0.5), length - 5000, 2**-5 if fp8 else 1.0
    tables, count = page_tables(1, length, PAGE_SIZE, device="cuda")
    batch = batch_with_runs(tables, [], [(1, start, length)])
    exact = torch.randn(16, length, 128, device="cuda", dtype=torch.bfloat16)
    stored = to_fp8(exact, scale) if fp8 else exact
    data = torch.zeros(16, count, PAGE_SIZE, 128, device="cuda", dtype=torch.bfloat16).to(FP8 if fp8 else exact.dtype)
    data.view(torch.uint8)[:, tables.pages[1].long()] = stored.view(torch.uint8).unflatten(1, (-1, PAGE_SIZE))
    q = torch.randn(5000, 32 * 128, device="cuda", dtype=torch.bfloat16)
    qkv = torch.cat([q, exact[:, start:].transpose(0, 1).flatten(1)], 1)
    tokens = torch.arange(0, 5000, 121, device="cuda")

    def attended():
        attention = triton_kernels.attention(batch, PAGE_SIZE, qkv.dtype)
        return attention.causal(qkv.clone(), heads, Pages(data, tables.pages, scale))[tokens].float()

    def error(actual, kv):
        scores = torch.einsum("tkgd,knd->tkgn", q[tokens].float().view(-1, 8, 4, 128), kv[:8]) * heads.scale
        later = torch.arange(length, device="cuda") > (start + tokens)[:, None, None, None]
        expected = torch.einsum("tkgn,knd->tkgd", scores.masked_fill_(later, -torch.inf).softmax(-1), kv[8:]).flatten(1)
        return ((actual - expected).norm() / expected.norm()).item()

    with_cudnn = attended()
    assert not triton_kernels.long_attention.cudnn_failed
    monkeypatch.setattr(triton_kernels.long_attention, "LEAST_PAST", length)
    for actual in (with_cudnn, attended()):
        assert error(actual, stored.float() * scale) < 0.01
        # FP8 rounds each key and value by 2.7% on average, at any length.
        assert error(actual, exact.float()) < (0.05 if fp8 else 0.01)


def test_long_runs_are_cut_at_whole_blocks_of_positions(triton_kernels):
    tables, _ = page_tables(3, 9000, PAGE_SIZE)
    batch = batch_with_runs(tables, [], [(1, 200, 600), (2, 0, 90), (3, 8192, 8700)])
    blocks, tiles, others = (each.tolist() for each in triton_kernels.prompt_plan.plan(batch, 2))
    assert blocks == [[1, start, 128] for start in (0, 128, 256, 384)] + [[1, 512, 88]]
    assert tiles == [[4, 0, 312, 88], [3, 0, 184, 128], [2, 0, 56, 128], [1, 0, -72, 72 << 8 | 128]]
    assert others == batch.tiles[4:].tolist()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "variant"),
    [(torch.bfloat16, "plain"), (torch.bfloat16, "fp8"), (torch.float16, "fp8"), (torch.float16, "shared-kv")],
)
def test_the_long_runs_of_a_large_step(triton_kernels, dtype, variant):
    """They begin and end inside blocks. The short run between them is all NaN, and spoils only itself."""
    bench, fp8, shared = Bench("cuda", dtype), variant == "fp8", variant == "shared-kv"
    heads, decodes = Heads(12, 4, 128, 0.1, shared_kv=shared), [(1, 70)]
    runs = [(2, 210, 1250), (3, 0, 50), (4, 0, 1100), (5, 1024, 1536), (6, 600, 620)]
    tables, count = page_tables(6, 1536, PAGE_SIZE, device="cuda")
    batch = batch_with_runs(tables, decodes, runs)
    pages = dirty_pages(bench, heads, tables.pages, count, fp8, abreast=2)
    fill_past(bench, pages, heads, [(1, 70 + shared), *((row, end if shared else start) for row, start, end in runs)])
    qkv, fp8_scale = bench.randn(len(batch.rows), (12 if shared else 20) * heads.size), 0.01 if fp8 else None
    if not triton_kernels.prompt_plan.takes(qkv, heads):
        pytest.skip("needs Hopper and Gluon")

    own_pages, sound = replace(pages, data=pages.data.clone()), batch.rows != 3
    expected = reference.attention(batch, PAGE_SIZE, dtype).causal(qkv.clone(), heads, own_pages, fp8_scale)
    qkv[~sound] = torch.nan
    found = triton_kernels.attention(batch, PAGE_SIZE, dtype).causal(qkv, heads, pages, fp8_scale)
    bench.assert_close(found[sound], expected[sound])


_COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource

from model_executors.native.kernels.triton import prompt_attention as module

constants = {"QUERIES": 32, "KEYS": 8, "OVERLAP": True}
for given, result in (("bf16", "fp8e4nv"), ("fp16", "fp16")):
    types = dict.fromkeys(("q_tiles", "kv_tiles"), f"tensordesc<{given}[128, 128],{module._SHARED!r}>")
    types |= {"tiles_ptr": "*i32", "out_ptr": f"*{result}", "items": "i32"}
    types |= dict.fromkeys(("scale", "value_scale", "inverse_scale"), "fp32") | dict.fromkeys(constants, "constexpr")
    source = GluonASTSource(module._attend_prompts, types, constants)
    print(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 4}).metadata.shared)
"""


@pytest.mark.slow
def test_the_gluon_kernel_compiles_for_hopper(triton_kernels):
    """In a process of its own, since Triton either interprets or compiles."""
    if not triton_kernels.prompt_plan.HAS_GLUON:
        pytest.skip("this Triton does not get it")
    printed = subprocess.check_output([sys.executable, "-c", _COMPILE], env=os.environ | {"TRITON_INTERPRET": "0"})
    assert 0 < max(map(int, printed.split())) <= 227 * 1024
