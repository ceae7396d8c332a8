import pytest
import torch

from model_executors.native.kernels import reference


@pytest.fixture(params=[320, 4999, pytest.param(128256, marks=pytest.mark.gpu)])
def logits(request, bench):
    if request.param > 5000 and bench.device == "cpu":
        pytest.skip("too slow for the interpreter")
    logits = bench.randn(5, request.param, spread=4)[1:]
    logits[1, 100:300] = -torch.inf
    return logits


@pytest.mark.parametrize("width", [torch.int16, torch.int32])
def test_penalize(bench, triton_kernels, logits, width):
    last = logits.shape[1] - 1
    counts = (torch.randint(9, (3, last + 1)) * (torch.rand(3, last + 1) < 0.5)).to(bench.device, width)
    sources = torch.tensor(
        [[2, -1, -1, -1], [0, last, last, -1], [-1, -1, -1, -1], [2, 0, -1, -1]], device=bench.device
    )
    penalties = torch.tensor([[1.3, 0, 0], [0.7, 0.5, -0.3], [2, 1, 1], [1, -2, 0.1]], device=bench.device)
    expected = reference.penalize(logits.cpu(), counts.cpu(), sources.cpu(), penalties.cpu())
    torch.testing.assert_close(triton_kernels.penalize(logits, counts, sources, penalties).cpu(), expected)


def test_mask_logits(bench, triton_kernels, logits):
    masks = torch.randint(256, (2, logits.shape[1] // 8 + 4), dtype=torch.uint8, device=bench.device)
    choices = torch.tensor([1, -1, 0, 1], device=bench.device)
    actual, expected = (logits.to(torch.float32, copy=True) for _ in range(2))
    triton_kernels.mask_logits(actual, masks, choices)
    reference.mask_logits(expected, masks, choices)
    assert torch.equal(actual, expected)
    assert actual[2, :8].isfinite().tolist() == [bool(int(masks[0, 0]) >> bit & 1) for bit in range(8)]


def test_summarize_blocks(triton_kernels, logits):
    (maxima, sums), expected = triton_kernels.summarize_blocks(logits), reference.summarize_blocks(logits)
    assert torch.equal(maxima, expected[0])
    torch.testing.assert_close(sums, expected[1], rtol=1e-5, atol=0)
