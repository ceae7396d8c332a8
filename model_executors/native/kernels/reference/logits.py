"""Penalties, bit masks and block summaries of logits."""

import torch
from torch import Tensor

from model_executors.native.kernels.logits import OCCURRENCE, SUMMARY_BLOCK


def penalize(logits: Tensor, counts: Tensor, sources: Tensor, penalties: Tensor) -> Tensor:
    result = logits.to(torch.float32, copy=True)
    for row, (source, *drafts), (repetition, presence, frequency) in zip(
        result, sources.tolist(), penalties, strict=True
    ):
        if source < 0:
            continue
        own = counts[source].to(torch.int32, copy=True)
        for token in drafts[: drafts.index(-1)]:
            own[token] += OCCURRENCE
        seen = own.nonzero()[:, 0]
        x, times = row[seen], own[seen] // OCCURRENCE
        row[seen] = torch.where(x < 0, x * repetition, x / repetition) - presence * (times > 0) - frequency * times
    return result


def mask_logits(logits: Tensor, masks: Tensor, choices: Tensor) -> None:
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
    banned = (masks[..., None] & bits == 0).flatten(1)[:, : logits.shape[1]]
    for row, choice in zip(logits, choices.tolist(), strict=True):
        if choice >= 0:
            row.masked_fill_(banned[choice], -torch.inf)


def summarize_blocks(logits: Tensor) -> tuple[Tensor, Tensor]:
    padded = torch.nn.functional.pad(logits.float(), (0, -logits.shape[1] % SUMMARY_BLOCK), value=-torch.inf)
    blocks = padded.view(len(logits), -1, SUMMARY_BLOCK)
    maxima = blocks.amax(2)
    return maxima, (blocks - maxima.masked_fill(maxima.isneginf(), 0)[..., None]).exp_().sum(2)
