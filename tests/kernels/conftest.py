"""Each kernel runs against its reference kernel: compiled on a GPU, and under Triton's interpreter without one."""

import os
from typing import NamedTuple

import pytest
import torch

from model_executors.native.kernels.weight import FP8

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Bench(NamedTuple):
    device: str
    dtype: torch.dtype

    def randn(self, *shape, spread=1.0):
        return (torch.randn(shape) * spread).to(self.device, self.dtype)

    def assert_close(self, actual, expected):
        assert actual.dtype == expected.dtype
        tolerance = _TOLERANCES[self.dtype]
        # A value on the edge between two FP8 numbers may round to either, and they are an eighth apart.
        step, floor = (1 / 8, 2**-9) if actual.dtype == FP8 else (0, 0)
        actual, expected = actual.float(), expected.float()
        size = expected.square().mean().sqrt().item()
        torch.testing.assert_close(actual, expected, rtol=tolerance + step, atol=2 * tolerance * size + floor)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(
    params=[
        pytest.param(Bench("cpu", torch.float32), id="interpreted-float32"),
        pytest.param(Bench("cpu", torch.float16), id="interpreted-float16", marks=pytest.mark.slow),
        pytest.param(Bench("cuda", torch.float32), id="cuda-float32", marks=pytest.mark.gpu),
        pytest.param(Bench("cuda", torch.float16), id="cuda-float16", marks=pytest.mark.gpu),
        pytest.param(Bench("cuda", torch.bfloat16), id="cuda-bfloat16", marks=pytest.mark.gpu),
    ]
)
def bench(request):
    if request.param.device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1")
    return request.param


@pytest.fixture
def interpreted_bfloat16(monkeypatch):
    """For kernels that only cast and multiply it. The interpreter's own product would take its bits for integers."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1")
    from triton import language
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widened(builder, a, b, *others):
        sides = (builder.cast_impl(x, language.float32) if x.dtype.is_bf16() else x for x in (a, b))
        return dot(builder, *sides, *others)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widened)
    return Bench("cpu", torch.bfloat16)


@pytest.fixture
def triton_kernels(monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    monkeypatch.setattr(interpreter, "_convert_float", _convert_float)
    from model_executors.native.kernels.triton import dispatch

    return dispatch


def _convert_float(data, source, target, rounding):
    """The interpreter's own cast to FP8 drops the carry when it rounds up to a power of two."""
    types = {"fp8e4nv": FP8, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
    values = torch.frombuffer(bytearray(data.tobytes()), dtype=types[source.name]).to(types[target.name])
    return values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(data.shape)
