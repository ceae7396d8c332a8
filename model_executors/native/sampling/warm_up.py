"""Runs each of the sampler's kernels once, so that no step waits for one to compile."""

import torch
from torch import Tensor

from model_executors.native.kernels import kernels_for


def warm_up_sampling(logits: Tensor) -> None:
    kernels, (rows, vocab_size) = kernels_for(logits.device), logits.shape
    settings = logits.new_zeros(rows, 4, dtype=torch.float32)
    counts = logits.new_zeros(1, vocab_size, dtype=torch.int16)
    nothing = logits.new_full((rows, 2), -1, dtype=torch.int64)
    for each in (logits, logits.float()):
        kernels.draw(each)
        kernels.draw(each, settings, logits.new_zeros(rows, dtype=torch.int64))
        kernels.summarize_blocks(each)
        edited = kernels.penalize(each, counts, nothing, settings[:, :3].contiguous())
    kernels.mask_logits(edited, counts.view(torch.uint8), nothing[:, 0].contiguous())
