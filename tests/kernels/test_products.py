import pytest
import torch

from model_executors.native.kernels import reference
from model_executors.native.kernels.weight import dense_weight, int4_weight, int8_weight
from tests.kernels.conftest import Bench
from tests.kernels.formats import FORMATS, fp8, inputs, on_gpu

PACKERS = [dense_weight, int8_weight, int4_weight, fp8]


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"), [(1, 37, 200), (1, 16, 4352), (5, 48, 1680), (70, 37, 200), (300, 48, 144)]
)
def test_project(bench, triton_kernels, pack, tokens, rows, columns):
    weight = pack(bench.randn(rows, columns, spread=columns**-0.5), bench.randn(rows))
    x = inputs(bench, tokens, columns)
    bench.assert_close(triton_kernels.project(x, triton_kernels.prepare(weight)), reference.project(x, weight))


@pytest.mark.parametrize("form", [on_gpu("int8"), "int4", on_gpu("zero64")])
@pytest.mark.parametrize(("tokens", "width", "columns"), [(1, 37, 200), on_gpu(1, 32, 1100), (20, 37, 1100)])
def test_a_packed_product_with_its_activation(bench, triton_kernels, form, tokens, width, columns):
    weight = FORMATS[form](bench.randn(2 * width, columns, spread=columns**-0.5), bench.randn(2 * width))
    arguments = inputs(bench, tokens, columns), weight, "silu", True
    bench.assert_close(triton_kernels.project_activated(*arguments), reference.project_activated(*arguments))


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize("tokens", [0, 1, 33])
def test_a_weight_prepared_for_the_cpu_gives_the_same_product(pack, tokens):
    weight, x = pack(torch.randn(300, 250) / 16, torch.randn(300)), torch.randn(2 * tokens, 250)[::2]
    torch.testing.assert_close(reference.project(x, reference.prepare(weight)), reference.project(x, weight))


@pytest.mark.parametrize("trained_in", [torch.bfloat16, torch.float16, torch.float32])
def test_preparing_for_the_cpu_changes_no_value(trained_in):
    matrix = (torch.randn(300, 256) * torch.logspace(-6, 3, 300)[:, None]).to(trained_in).float()
    matrix[7] = 0
    assert torch.equal(reference.project(torch.eye(256), reference.prepare(dense_weight(matrix))), matrix.T)


@pytest.mark.parametrize(("pack", "levels"), [(int8_weight, 254), (int4_weight, 15)])
def test_packing_is_within_half_a_step(pack, levels):
    matrix = torch.randn(9, 200, generator=torch.Generator().manual_seed(0))
    matrix[3] = 0
    error = (pack(matrix).dequantize() - matrix).abs().amax(1)
    assert (error <= 1.01 * matrix.abs().amax(1) / levels).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pack", "activation", "gated", "biased", "fp8_scale"),
    [
        (fp8, "silu", True, False, 0.01),
        (fp8, "gelu", False, True, None),
        (dense_weight, "gelu_tanh", True, True, None),
        (dense_weight, "squared_relu", False, False, None),
    ],
)
def test_project_activated(bench, triton_kernels, monkeypatch, pack, activation, gated, biased, fp8_scale):
    """Tokens, rows and columns all end inside a tile. On a GPU the tokens fill more than one band."""
    from model_executors.native.kernels.triton.matmul_activation import suits

    tokens, width = (2200, 4112) if bench.device == "cuda" else (130, 272)
    rows = width * (1 + gated)
    weight = pack(bench.randn(rows, 208, spread=0.07), bench.randn(rows) if biased else None)
    if bench.device == "cpu":
        monkeypatch.setattr(triton_kernels, "suits", lambda *_: True)
    elif torch.cuda.get_device_capability() == (9, 0):
        assert suits(tokens, weight, gated) == (bench.dtype != torch.float32)
    arguments = inputs(bench, tokens, 208), triton_kernels.prepare(weight), activation, gated, fp8_scale
    bench.assert_close(triton_kernels.project_activated(*arguments), reference.project_activated(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(5, 4100, 4096), (16, 24600, 768)])
def test_few_tokens_times_a_large_matrix(triton_kernels, dtype, tokens, rows, columns):
    bench = Bench("cuda", dtype)
    weight = dense_weight(bench.randn(rows, columns, spread=columns**-0.5), bench.randn(rows))
    x = bench.randn(tokens, columns)
    bench.assert_close(triton_kernels.project(x, weight), reference.project(x, weight))
    arguments = x, weight, "silu", True
    bench.assert_close(triton_kernels.project_activated(*arguments), reference.project_activated(*arguments))
