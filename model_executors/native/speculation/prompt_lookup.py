"""Drafts what followed a sequence's latest tokens when they occurred before."""

import numpy as np
import torch
from torch import Tensor

from model_executors.native.kernels.transfer import upload
from model_executors.native.speculation.drafter import Drafter, Round

_SHORTEST_MATCH = 2
_LONGEST_MATCH = 4
# All sequences' histories are uploaded in each step. Beyond this many tokens, only their ends are.
_SEARCHED_TOKENS = 2**20
_NONE = -1


class PromptLookup(Drafter):
    """It searches on the device, where the newest tokens are."""

    kind = "prompt_lookup"
    cost = 0.005

    def __init__(self, most_tokens: int) -> None:
        self.most_tokens = most_tokens

    def propose(self, step: Round, count: int) -> Tensor:
        device, reach = step.drawn.device, _SEARCHED_TOKENS // max(1, len(step.drawing))
        if not (count and step.drawing):
            return step.drawn[:, :0]
        sequences = [run.sequence for run in step.drawing]
        known = [each.tokens[max(each.job.virtual_len, len(each.tokens) - reach) :] for each in sequences]
        width = _LONGEST_MATCH + max(map(len, known))
        padded = np.full((len(known), width), _NONE, np.int32)
        for row, tokens in zip(padded, known, strict=True):
            row[width - len(tokens) :] = tokens
        history = torch.cat([upload(padded, device, np.int32), step.drawn.int()], 1)
        last = width + step.accepted[:, None]

        # The longest match wins, and of those the latest.
        places = torch.arange(history.shape[1], device=device)
        matching, scores = places < last, torch.zeros_like(history, dtype=torch.int64)
        for back in range(_LONGEST_MATCH):
            matching &= history.roll(back, 1) == history.gather(1, last - back)
            scores += matching
        length, best = scores.flip(1).max(1, keepdim=True)
        following = len(places) - best + torch.arange(count, device=device)
        found = (length >= _SHORTEST_MATCH) & (following <= last)
        return history.gather(1, following.minimum(last)).long().where(found, _NONE)
