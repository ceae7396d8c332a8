import pytest
import torch

from model_executors.native.kernels import reference


@pytest.mark.parametrize("lanes, lane_bytes", [(3, 40), (9, 1040)])
def test_copy_blocks(bench, triton_kernels, lanes, lane_bytes):
    before = torch.randint(256, (lanes, 6, lane_bytes), dtype=torch.uint8, device=bench.device)
    sources, targets = torch.tensor([[1, 1, 1, 0, 5], [1, 2, 4, 0, 3]], dtype=torch.int32, device=bench.device)
    for kernels in (triton_kernels, reference):
        kernels.copy_blocks(memory := before.clone(), sources, targets)
        assert torch.equal(memory, before[:, [0, 1, 1, 5, 1, 5]])
