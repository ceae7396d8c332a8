"""Packed weights, repacked for a GPU, against the reference kernels on the weights as they were loaded."""

from dataclasses import replace

import pytest
import torch

from model_executors.native.kernels import reference
from model_executors.native.kernels.experts import Nonlinearity, Router
from model_executors.native.kernels.inputs import Inputs
from model_executors.native.kernels.protocol import Norm
from model_executors.native.kernels.reference.rounding import rounded
from model_executors.native.kernels.weight import FP8, Groups, Weight, dense_weight
from tests.kernels.formats import fp8, inputs, on_gpu

# Codes, the columns of a group, and what else the weight has.
FORMS = {
    "fp8-block": ("fp8", 128, "group"),
    "fp8-dynamic": ("fp8", None, "token"),
    "fp8-static": ("fp8", None, "static"),
    "fp8-weights": ("fp8", 32),
    "w8a8": ("int8", None, "token"),
    "int8-rows": ("int8", None),
    "gptq8": ("int8", 64, "zeros", "order"),
    "gptq4": ("int4", 32, "zeros", "order"),
    "awq": ("int4", 128, "smoothing"),
    "nvfp4": ("nvfp4", 16),
}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in FORMS]


def packed(bench, form, *shape):
    codes, size, *has = FORMS[form]
    *experts, rows, columns = shape
    groups = -(-columns // (size or columns))
    top = {"fp8": 100, "int8": 100, "int4": 8, "nvfp4": 6}[codes]
    values = torch.randint(-top, top, shape, dtype=torch.int8)
    if codes in ("fp8", "nvfp4"):
        values = values.float().to(FP8).view(torch.uint8) if codes == "fp8" else torch.randint(16, shape).byte()
    scales = (
        (0.5 + torch.rand(*experts, -(-rows // 128) if size == 128 else rows, groups)) / top / columns**0.5
    ).half()
    scales = scales.repeat_interleave(128, -2)[..., :rows, :] if size == 128 else scales

    def given(name, tensor):
        return tensor.to(bench.device) if name in has else None

    rounding = codes if {"group", "token", "static"} & set(has) else None
    treatment = Inputs(
        given("smoothing", 0.5 + torch.rand(*experts, columns)),
        given("order", torch.rand(*experts, columns).argsort()),
        rounding,
        given("static", 2.0 ** torch.randint(-6, -3, (*experts, 1))),
        size if "group" in has else None,
    )
    zeros = given("zeros", torch.randint(-4, 4, scales.shape, dtype=torch.int8))
    return Weight(
        values.to(bench.device), bench.dtype, columns, bench.randn(*experts, rows),
        groups=Groups(codes, size, scales.float().contiguous().to(bench.device), zeros),
        inputs=treatment if set(has) - {"zeros"} else None,
    )  # fmt: skip


def activations(bench, form, *shape):
    """Whole multiples of a scale that they will have, so that no rounding is a tie."""
    x = inputs(bench, *shape)
    if FORMS[form][0] == "int8" and "token" in FORMS[form]:
        x = (x * 16).round() / 32
        x[:, 0] = 127.5 / 32
    elif "static" not in FORMS[form]:
        x[:, ::128] = 7
    return x


@pytest.mark.parametrize("form", SLOW)
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"), [(3, 37, 208), on_gpu(1, 48, 1680), on_gpu(64, 256, 1024), on_gpu(301, 256, 1024)]
)
def test_project(bench, triton_kernels, form, tokens, rows, columns):
    weight, x = packed(bench, form, rows, columns), activations(bench, form, tokens, columns)
    bench.assert_close(triton_kernels.project(x, triton_kernels.prepare(weight)), reference.project(x, weight))


@pytest.mark.parametrize("form", ["fp8-weights", "gptq8", "nvfp4"])
@pytest.mark.slow
def test_expanding_for_cublas(bench, triton_kernels, form):
    weight, x = packed(bench, form, 37, 208), activations(bench, form, 260, 208)
    bench.assert_close(triton_kernels.project(x, triton_kernels.prepare(weight)), reference.project(x, weight))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp8-block", "fp8-static", "gptq4", *map(on_gpu, ("w8a8", "gptq8", "awq", "nvfp4"))])
@pytest.mark.parametrize("tokens", [1, 4, on_gpu(400)])
def test_experts(bench, triton_kernels, form, tokens):
    up, down = packed(bench, form, 3, 32, 144), packed(bench, form, 3, 24, 144)
    x, inner = activations(bench, form, tokens, 144), activations(bench, form, 2 * tokens, 144)
    routes = triton_kernels.route(x, Router(dense_weight(bench.randn(3, 144, spread=0.05)), top_k=2))
    gated, prepare = Nonlinearity("silu", True), triton_kernels.prepare
    bench.assert_close(
        triton_kernels.experts_up(x, prepare(up), routes, gated), reference.experts_up(x, up, routes, gated)
    )
    bench.assert_close(
        triton_kernels.experts_down(inner, prepare(down), routes), reference.experts_down(inner, down, routes)
    )


@pytest.mark.parametrize("form", ["fp8-block", "fp8-dynamic", "w8a8"])
@pytest.mark.parametrize(("kernel", "columns"), [("norm", 80), ("norm", 400), ("activation", 2200)])
def test_the_kernel_before_rounds_as_the_product_would(bench, triton_kernels, form, kernel, columns):
    from model_executors.native.kernels.triton.rounding import round_inputs

    weight = triton_kernels.prepare(packed(bench, form, 16, columns))
    x, norm = bench.randn(3, 2 * columns), Norm(bench.randn(columns), bench.randn(columns), 1e-5, True)

    def before(kernels, cast=None):
        if kernel == "activation":
            return kernels.activate(x.clone(), "silu", True, cast)
        return kernels.add_norm(x[:, :columns].clone(), x[:, columns:].clone(), norm, cast)[0]

    floats, fused = before(triton_kernels), before(triton_kernels, weight.input_cast)
    bench.assert_close(floats, before(reference, weight.input_cast))
    (codes, scales), (own_codes, own_scales) = round_inputs(fused, weight), round_inputs(floats, weight)
    assert codes is fused
    if bench.device == "cpu":
        assert torch.equal(codes.float(), own_codes.float()) and torch.equal(scales[:, :3], own_scales[:, :3])
        by_column = scales[:, :3].T.repeat_interleave(weight.inputs.group or columns, 1)[:, :columns]
        bench.assert_close((codes.float() * by_column).to(bench.dtype), rounded(floats, weight.inputs))
    else:
        # A GPU sums in another order for another type of result, which may move a value to the next code.
        bench.assert_close(scales[:, :3], own_scales[:, :3])
        rtol, atol = (0, 1) if form == "w8a8" else (1 / 8, 2**-9)
        torch.testing.assert_close(codes.float(), own_codes.float(), rtol=rtol, atol=atol)
    if kernel == "norm" and bench.device == "cpu":
        bench.assert_close(triton_kernels.project(fused, weight), reference.project(floats, weight))
    with pytest.raises(RuntimeError, match="out of bounds"):
        triton_kernels.project(fused.clone(), weight)


@pytest.mark.parametrize("form", ["fp8-block", "fp8-dynamic"])
def test_cublas_gets_the_layouts_that_torch_asks_for(bench, triton_kernels, monkeypatch, form):
    """For any number of tokens. The stand-in has the conditions of `ScaledBlas.cpp`."""
    calls = []

    def scaled_mm(a, b, scale_a, scale_b, bias=None, *, out_dtype, use_fast_accum=False):
        (m, k), n = a.shape, b.shape[1]
        assert a.is_contiguous() and b.T.is_contiguous() and scale_a.data_ptr() % 16 == 0
        if form == "fp8-block":
            assert m % 4 == 0 and (scale_a.shape, scale_a.stride()) == ((m, k // 128), (1, m))
            assert (scale_b.shape, scale_b.stride()) == ((k // 128, n // 128), (1, k // 128))
            scale_a = scale_a.repeat_interleave(128, 1)
            scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
        else:
            assert (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)) and scale_a.is_contiguous()
        calls.append(m)
        return ((a.float() * scale_a) @ (b.float() * scale_b) + (0 if bias is None else bias)).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr("model_executors.native.kernels.triton.packed._suits_cublas", lambda *_: True)
    weight, x = packed(bench, form, 256, 512), activations(bench, form, 17, 512)
    bench.assert_close(triton_kernels.project(x, triton_kernels.prepare(weight)), reference.project(x, weight))
    assert len(calls) == 1


def test_a_card_without_fp8_runs_it_as_weight_only(bench, triton_kernels, monkeypatch):
    monkeypatch.setattr("model_executors.native.kernels.triton.packed.has_fp8", lambda device: False)
    x, static, block = (
        bench.randn(3, 144),
        fp8(bench.randn(20, 144, spread=0.1), None),
        packed(bench, "fp8-block", 20, 144),
    )
    floats = dense_weight((static.dequantize() / static.input_scale).to(bench.dtype))
    for weight, expected in ((static, floats), (block, replace(block, inputs=None))):
        bench.assert_close(triton_kernels.project(x, triton_kernels.prepare(weight)), reference.project(x, expected))
