from typing import get_args

import pytest

from model_executors.native.kernels import reference
from model_executors.native.kernels.protocol import Norm
from model_formats.spec.feed_forward import Activation


@pytest.mark.parametrize(
    ("width", "centered", "added", "fp8_scale"),
    [(4096, False, True, None), (4096, False, True, 0.004), (100, True, True, None), (576, True, False, 0.02)],
)
def test_add_norm(bench, triton_kernels, width, centered, added, fp8_scale):
    x, residual = bench.randn(3, width) + 0.5, bench.randn(3, width) if added else None
    norm = Norm(bench.randn(width), bench.randn(width) if centered else None, 1e-5, centered)

    expected = reference.add_norm(x, residual.clone() if added else None, norm, fp8_scale)
    actual = triton_kernels.add_norm(x, residual, norm, fp8_scale)

    bench.assert_close(actual[0], expected[0])
    bench.assert_close(actual[1], expected[1])


@pytest.mark.parametrize("activation", get_args(Activation))
@pytest.mark.parametrize(("gated", "fp8_scale"), [(False, None), (True, None), (True, 0.01)])
def test_activate(bench, triton_kernels, activation, gated, fp8_scale):
    x = bench.randn(3, 4200, spread=3)
    bench.assert_close(
        triton_kernels.activate(x, activation, gated, fp8_scale), reference.activate(x, activation, gated, fp8_scale)
    )
