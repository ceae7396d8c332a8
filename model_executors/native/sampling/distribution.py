"""The distribution that a draw came from, written out. The draw itself never sorts, and so never has it."""

import torch
from torch import Tensor

from model_executors.native.kernels.draw import FLOOR, MIN_P, TEMPERATURE, TOP_P
from model_executors.native.sampling.settings import draw_settings
from model_executors.native.scheduling.job import Sequence

# A sort's workspace is several times its input.
SORTED_ROWS = 32


def sampled_logits(edited: Tensor, sequences: list[Sequence], tokens: Tensor) -> Tensor:
    """Float32 logits over the temperature, with minus infinity where a row's token could not have been drawn."""
    settings = draw_settings(edited, sequences)[:, :, None]
    logits, tokens, temperature = edited.float(), tokens.clamp(min=0), settings[:, TEMPERATURE]
    scaled = (logits - logits.amax(1, keepdim=True)).div_(temperature.masked_fill(temperature == 0, 1))
    scaled.masked_fill_(logits < settings[:, FLOOR], -torch.inf)
    least = settings[:, MIN_P].log()
    if any(each.job.decoding.top_p < 1 or each.job.decoding.top_p_decay < 1 for each in sequences):
        least = torch.maximum(least, _nucleus_edge(scaled, settings[:, TOP_P]))
    # The draw sums in another order, and at the very edge its own answer counts.
    drawn = scaled.gather(1, tokens)
    excluded = (scaled < torch.minimum(least, drawn)) | (temperature == 0)
    return scaled.masked_fill_(excluded, -torch.inf).scatter_(1, tokens, drawn)


def _nucleus_edge(scaled: Tensor, top_p: Tensor) -> Tensor:
    """The lowest logit whose likelier tokens together stay below `top_p`."""
    ordered = scaled.sort(descending=True).values
    masses = ordered.exp().cumsum_(1)
    last = (masses[:, :-1] < top_p * masses[:, -1:]).sum(1, keepdim=True)
    return ordered.gather(1, last).masked_fill_(top_p >= 1, -torch.inf)
