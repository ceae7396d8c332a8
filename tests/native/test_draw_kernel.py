import os

import pytest
import torch

from model_executors.native.kernels import kernels_for, reference
from model_executors.native.kernels.draw import NOT_FINITE, NOTHING_ALLOWED
from tests.native.test_sampling import assert_drawn_from, exact_distribution


def check_against_reference(device, dtype, vocab, rows):
    from model_executors.native.kernels.triton.draw import draw

    torch.manual_seed(0)
    logits = (3 * torch.randn(rows, vocab)).to(device, dtype)
    logits[0, 5], logits[1, -1], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[3, [vocab - 2, 9]] = 50
    kinds = [
        [0, 1, 0, -torch.inf],
        [1, 1, 0, -torch.inf],
        [0.8, 0.3, 0, -torch.inf],
        [2, 0.9, 0.05, 4],
        [1e-30, 1, 0, 0],
    ]
    settings = torch.tensor([kinds[row % len(kinds)] for row in range(rows)], device=device)
    keys = torch.randint(-(2**63), 2**63 - 1, (rows,), device=device)
    greedy = draw(logits, None, None).tolist()
    assert greedy == [NOT_FINITE, NOT_FINITE, NOTHING_ALLOWED, 9, *logits[4:].argmax(1).tolist()]
    assert draw(logits, settings, keys).tolist() == reference.draw(logits, settings, keys).tolist()


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
def test_the_kernel_matches_its_reference_under_the_interpreter():
    check_against_reference("cpu", torch.float16, 17000, 20)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, vocab", [(torch.float32, 320), (torch.float16, 50257), (torch.bfloat16, 128256)])
def test_the_kernel_matches_its_reference(dtype, vocab):
    check_against_reference("cuda", dtype, vocab, 200)


def test_draws_across_several_blocks_follow_the_distribution(device):
    torch.manual_seed(1)
    logits, count = 4 * torch.randn(9000), 1500
    settings = torch.tensor([[1.0, 0.8, 0.0, -torch.inf]], device=device).repeat(count, 1)
    keys = torch.randint(2**62, (count,), device=device)
    tokens = kernels_for(torch.device(device)).draw(logits.to(device).expand(count, -1), settings, keys).cpu()
    assert_drawn_from(tokens, exact_distribution(logits, {"top_p": 0.8}))
