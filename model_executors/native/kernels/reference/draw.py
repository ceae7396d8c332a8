"""The draw, a row at a time; `kernels/draw.py` has the method."""

import math

import torch
from torch import Tensor

from model_executors.native.kernels.draw import BLOCK, FLOOR, MIN_P, NOT_FINITE, NOTHING_ALLOWED, TEMPERATURE, TOP_P

_WORD = 0xFFFFFFFF


def draw(logits: Tensor, settings: Tensor | None = None, keys: Tensor | None = None) -> Tensor:
    # numpy's argmax uses vector instructions, and torch's does not. Both take NaN for the largest.
    values = logits.float().numpy(force=True)
    tokens = values.argmax(1)
    top = values[range(len(tokens)), tokens]
    tokens[~(top < math.inf)] = NOT_FINITE
    tokens[top == -math.inf] = NOTHING_ALLOWED
    if settings is not None and keys is not None:
        for row, (setting, key, best) in enumerate(zip(settings.tolist(), keys.tolist(), tokens.tolist(), strict=True)):
            if setting[TEMPERATURE] > 0 and best >= 0:
                tokens[row] = _sample(logits[row].float(), setting, key)
    return torch.as_tensor(tokens, device=logits.device)


def _sample(logits: Tensor, setting: list[float], key: int) -> int:
    scaled = ((logits - logits.max()) / setting[TEMPERATURE]).masked_fill(logits < setting[FLOOR], -math.inf)
    scaled = torch.nn.functional.pad(scaled, (0, -len(scaled) % BLOCK), value=-math.inf).view(-1, BLOCK)
    masses = scaled.exp().sum(1)
    limit = setting[TOP_P] * masses.sum()
    attempt = 0
    while True:
        block = int((masses.log() + _gumbel(key, 2 * attempt, len(masses), logits.device)).argmax())
        lane = int((scaled[block] + _gumbel(key, 2 * attempt + 1, BLOCK, logits.device)).argmax())
        drawn = scaled[block, lane]
        scaled = scaled.masked_fill(scaled <= drawn, -math.inf)
        masses = scaled.exp().sum(1)
        if drawn == 0 or (drawn.exp() >= setting[MIN_P] and (setting[TOP_P] >= 1 or masses.sum() < limit)):
            return block * BLOCK + lane
        attempt += 1


def _gumbel(key: int, stream: int, count: int, device: torch.device) -> Tensor:
    counters = stream * BLOCK + torch.arange(count, device=device)
    bits = _mix(_mix(counters ^ (key & _WORD)) ^ (key >> 32 & _WORD))
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def _mix(word: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on the low 32 bits."""
    word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
    return word ^ word >> 16
