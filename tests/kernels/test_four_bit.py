import pytest
import torch

from model_executors.native.kernels import reference
from model_executors.native.kernels.weight import int4_weight, mxfp4_weight, zero_point_weight
from tests.kernels.formats import FORMATS, inputs, random_bytes


def test_int4_rounds_each_group_between_its_ends():
    matrix = torch.randn(2, 19, 256)
    groups = matrix.unflatten(-1, (2, 128))
    offset = groups.amin(-1, keepdim=True).half()
    step = ((groups.amax(-1, keepdim=True) - offset) / 15).half()
    expected = ((groups - offset) / step).round().clamp(0, 15) * step + offset
    assert torch.equal(int4_weight(matrix).dequantize(), expected.flatten(-2))


@pytest.mark.parametrize("group", [32, 64, 96, 128, 256, 300])
def test_zero_points_keep_their_values(group):
    shape = torch.empty(19, 300)
    codes, zeros = random_bytes(0, 16, shape), random_bytes(0, 17, shape, group)
    steps, owner = torch.randn(zeros.shape).half(), torch.arange(300) // group
    expected = (codes.float() - zeros[:, owner]) * steps[:, owner]
    weight = zero_point_weight(codes, steps, zeros, group, torch.float32)
    assert torch.equal(weight.dequantize(), expected)
    assert torch.equal(weight.narrowed(128, 290).dequantize(), expected[:, 128:290])


def test_a_group_that_would_cut_a_word_is_refused():
    with pytest.raises(ValueError, match="not 16"):
        zero_point_weight(torch.zeros(1, 32).byte(), torch.ones(1, 2), torch.ones(1, 2), 16, torch.float32)


def test_mxfp4_keeps_its_values():
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    weight = mxfp4_weight(torch.arange(64)[None].byte() % 16, torch.tensor([[127, 120]]).byte(), torch.float32)
    unscaled = torch.cat([numbers, -numbers] * 2)
    assert torch.equal(weight.dequantize()[0], torch.cat([unscaled, unscaled / 128]))


@pytest.mark.parametrize("form", ["int4", "zero32", "zero64", "zero128", "mxfp4"])
def test_kernels_round_a_value_once(bench, triton_kernels, form):
    """A step cut to the model's type would give another value for about one weight in four."""
    from model_executors.native.kernels.triton.expand import expand

    weight = FORMATS[form](bench.randn(37, 300, spread=0.05), None)
    exact, actual = weight.dequantize(), expand(weight).float()
    assert (actual - exact).norm() <= 1.1 * (exact.to(bench.dtype).float() - exact).norm() + 1e-7 * exact.norm()
    picked = torch.eye(300, device=bench.device, dtype=bench.dtype)[250:266]
    torch.testing.assert_close(triton_kernels.project(picked, weight).float(), actual.T[250:266], rtol=1e-6, atol=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["int4", "zero32", "zero64", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 3, 16, 30, 64, 100, 250, 700, 4100])
def test_each_tile(bench, triton_kernels, form, tokens):
    weight = FORMATS[form](bench.randn(200, 2880, spread=0.02), bench.randn(200))
    x = inputs(bench, tokens, 2880) + 0.5
    bench.assert_close(triton_kernels.project(x, weight), reference.project(x, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["int4", "int8"])
@pytest.mark.parametrize("tokens", [16, 32, 64, 128, 512])
def test_no_step_unpacks_over_the_one_before(triton_kernels, form, tokens):
    """That race shows only now and then, and only with more tiles than the GPU runs at once."""
    weight = FORMATS[form](torch.randn(57344, 4096, device="cuda", dtype=torch.bfloat16) / 64, None)
    x = torch.randn(tokens, 4096, device="cuda", dtype=torch.bfloat16)
    first = triton_kernels.project(x, weight)
    torch.testing.assert_close(first.float(), x.float() @ weight.dequantize().T, rtol=0.02, atol=0.04)
    assert all(torch.equal(triton_kernels.project(x, weight), first) for _ in range(200))
