"""The compiled CPU kernels against the reference kernels, for each set of instructions that this processor has."""

from dataclasses import replace

import pytest
import torch

from model_executors.native.kernels import kernels_for, reference
from model_executors.native.kernels.inputs import Inputs
from model_executors.native.kernels.protocol import Heads, Norm
from model_executors.native.kernels.weight import Groups, Weight, dense_weight, int8_weight
from tests.kernels.conftest import Bench
from tests.kernels.test_attention import (
    DECODES,
    PAGE_SIZE,
    RUNS,
    SOURCE_LENS,
    VARIANTS,
    check_causal,
    dirty_pages,
    rotary,
)
from tests.support.batches import make_batch, page_tables
from tests.support.marks import quick

kernels = kernels_for(torch.device("cpu"), 4096)
if kernels is reference:
    pytest.skip("needs llvmlite and AVX2", allow_module_level=True)

from model_executors.native.kernels.llvm import compiler  # noqa: E402

BENCH = Bench("cpu", torch.float32)
TARGETS = {"avx2": compiler.AVX2, "avx512": compiler.AVX512, "vnni": compiler.VNNI, "amx": compiler.AMX}


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=quick(TARGETS, "avx2", "amx"))
def target(request, monkeypatch):
    wanted, host = TARGETS[request.param], compiler.host()
    if wanted.lanes > host.lanes or wanted.vnni > host.vnni or wanted.amx > host.amx:
        pytest.skip("this processor lacks the instructions")
    monkeypatch.setattr(compiler, "host", lambda: wanted)


def dynamic_weight(codes, bias=None, dtype=torch.float32):
    groups = Groups("int8", None, torch.rand(len(codes), 1) / 100)
    return Weight(codes.to(torch.int8), dtype, codes.shape[1], bias, groups=groups, inputs=Inputs(rounding="int8"))


FORMS = {
    "float32": lambda matrix, bias: dense_weight(matrix, bias),
    "bfloat16": lambda matrix, bias: dense_weight(matrix.bfloat16().float(), bias),
    "float16": lambda matrix, bias: dense_weight(matrix.half().float(), bias),
    "int8": int8_weight,
    "int8-dynamic": lambda matrix, bias: dynamic_weight(torch.randint(-128, 128, matrix.shape), bias),
}


@pytest.mark.parametrize("form", quick(FORMS, "float32", "int8-dynamic"))
@pytest.mark.parametrize("rows", quick([131, 64], 131))
def test_products(target, form, rows):
    weight = FORMS[form](torch.randn(rows, 1056), torch.randn(rows) if rows % 2 else None)
    prepared = kernels.prepare(weight)
    assert prepared.panels and prepared.rows == rows
    assert prepared.values.itemsize == {"float32": 4, "bfloat16": 2, "float16": 2}.get(form, 1)
    # Every size of tile, and several blocks of tokens.
    for tokens in (0, 1, 2, 5, 15, 49, 300):
        x = torch.randn(tokens, 2112)[:, ::2]
        torch.testing.assert_close(kernels.project(x, prepared), reference.project(x, weight), rtol=1e-5, atol=3e-4)


def test_the_largest_codes_do_not_saturate(target):
    signs = torch.tensor([1, -1]).repeat(32)[:, None].expand(-1, 1056)
    weight, x = dynamic_weight((128 * signs).clamp(max=127)), 127.5 * signs[:2]
    codes = torch.tensor([[127.0], [-128.0]]).expand(-1, 1056).double()
    exact = codes @ weight.values.double().T * weight.groups.scales.T
    torch.testing.assert_close(kernels.project(x, kernels.prepare(weight)), exact.float())


def test_rounding_keeps_zeros_and_does_not_hide_an_overflow():
    x = torch.zeros(3, 1056)
    x[1, 7], x[2, 1000] = torch.nan, -torch.inf
    y = kernels.project(x, kernels.prepare(dynamic_weight(torch.randint(-128, 128, (64, 1056)))))
    assert y[0].eq(0).all() and not y[1:].isfinite().any()


def test_a_16_bit_model_gets_integer_products_too():
    weight = dynamic_weight(torch.randint(-128, 128, (64, 1056)), dtype=torch.bfloat16)
    prepared, x = kernels.prepare(weight), torch.randn(3, 1056).bfloat16()
    assert prepared.panels
    Bench("cpu", torch.bfloat16).assert_close(kernels.project(x, prepared), reference.project(x, weight))


def test_a_float16_model_sums_in_float32():
    matrix, bias, x = torch.randn(131, 1056).half(), torch.randn(131).half(), torch.randn(3, 1056).half()
    prepared = kernels.prepare(dense_weight(matrix, bias))
    assert prepared.panels
    torch.testing.assert_close(kernels.project(x, prepared), (x.double() @ matrix.double().T + bias).half())


def test_an_input_of_another_width_is_not_read():
    with pytest.raises(ValueError, match="1024 columns"):
        kernels.project(torch.zeros(1, 1024), kernels.prepare(dense_weight(torch.randn(131, 1056), torch.randn(131))))


@pytest.mark.parametrize(("centered", "adds"), [(False, True), (True, False)])
@pytest.mark.parametrize("width", [576, 20])
def test_norms(target, centered, adds, width):
    x, residual = 3 + torch.randn(70, width), torch.randn(70, width) if adds else None
    norm = Norm(torch.randn(width), torch.randn(width) if centered else None, 1e-3, centered)
    actual, expected = (k.add_norm(x.clone(), residual.clone() if adds else None, norm) for k in (kernels, reference))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("activation", "gated"), [("silu", True), ("gelu_tanh", True), ("relu", False), ("gelu", False)]
)
def test_activations(target, activation, gated):
    x = torch.randn(70, 512) * torch.logspace(-3, 3, 70)[:, None]
    x[0, 0] = torch.nan
    actual, expected = (k.activate(x.clone(), activation, gated) for k in (kernels, reference))
    torch.testing.assert_close(actual, expected, equal_nan=True)


ATTENTION = VARIANTS | {"window-partial-rotary": lambda b: Heads(4, 2, 80, 0.1, window=20, rotary=rotary(b, 10))}


@pytest.mark.parametrize("variant", quick(ATTENTION, "window-partial-rotary", "null-logits"))
def test_causal_attention(target, variant):
    check_causal(BENCH, kernels, ATTENTION[variant](BENCH), DECODES, RUNS, fp8=False, abreast=2)


def test_attention_to_a_source(target):
    heads = VARIANTS["t5"](BENCH)
    tables, count = page_tables(5, 300, PAGE_SIZE, SOURCE_LENS, "cpu")
    sources = make_batch(tables, runs=[(row, 0, length) for row, length in enumerate(SOURCE_LENS, 1)], padding=1)
    batch = make_batch(tables, DECODES, RUNS, padding=1)
    qkv, q = torch.randn(len(sources.rows), 384), torch.randn(len(batch.rows), 128)

    def attend(kernels):
        pages, encoder = (
            dirty_pages(BENCH, heads, tables.source_pages, count, False),
            kernels.attention(sources, PAGE_SIZE, q.dtype),
        )
        encoder.store_source(qkv[:, 128:], heads, pages)
        cross = kernels.attention(batch, PAGE_SIZE, q.dtype).cross(q, replace(heads, relative_bias=None), pages)
        return torch.cat([encoder.bidirectional(qkv, heads), cross])

    BENCH.assert_close(attend(kernels), attend(reference))
