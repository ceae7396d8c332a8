"""The largest logits of each row, found without going through a row more than once."""

import torch
from torch import Tensor

from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.logits import SUMMARY_BLOCK
from model_executors.native.kernels.transfer import upload


def most_by_blocks(vocab_size: int) -> int:
    """For a larger k, too much of a row would be read again."""
    return vocab_size // (4 * SUMMARY_BLOCK)


def top_k(logits: Tensor, k: int, block_maxima: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """As `logits.topk(k)`. The `k` largest lie in the `k` blocks whose own largest are the largest."""
    vocab_size = logits.shape[1]
    if not 0 < k <= most_by_blocks(vocab_size):
        values, ids = logits.topk(k)
        return values, ids
    if block_maxima is None:
        block_maxima = kernels_for(logits.device).summarize_blocks(logits)[0]
    blocks = block_maxima.topk(k, sorted=False).indices
    ids = torch.arange(SUMMARY_BLOCK, device=logits.device).add(blocks[..., None], alpha=SUMMARY_BLOCK).flatten(1)
    if vocab_size % SUMMARY_BLOCK:
        beyond = ids >= vocab_size
        candidates = logits.gather(1, ids.clamp_(max=vocab_size - 1)).masked_fill_(beyond, -torch.inf)
    else:
        candidates = logits.gather(1, ids)
    values, places = candidates.topk(k)
    return values, ids.gather(1, places)


def rows_of(tensor: Tensor, rows: list[int]) -> Tensor:
    """The rows are ascending. Where they are also neighbours, nothing is copied."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return tensor[rows[0] : rows[-1] + 1]
    return tensor.index_select(0, upload(rows, tensor.device))
