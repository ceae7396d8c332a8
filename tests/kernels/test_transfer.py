import pytest
import torch

from model_executors.native.kernels import transfer


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1000, 64), (3, 500, 64)])
def test_weights_arrive_whole_through_pinned_pieces(monkeypatch, shape):
    """A rank's part is a view of the file, and goes into a view of the joined matrix."""
    monkeypatch.setattr(transfer, "PINNED_PIECE_BYTES", 5000)
    source = torch.randn(shape).bfloat16()[..., 8:40]
    joined = torch.zeros(*shape[:-2], shape[-2] + 7, 32, dtype=source.dtype, device="cuda")
    transfer.copy_weights(joined[..., 7:, :], source)
    assert torch.equal(joined.cpu(), torch.nn.functional.pad(source, (0, 0, 7, 0)))
