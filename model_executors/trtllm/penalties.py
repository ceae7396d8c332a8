"""Biases and penalties for one sequence.

TensorRT-LLM has its own, but counts tokens by a request's place in the batch, which changes as others come and go.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_executors.protocol import Request


class Penalties:
    def __init__(self, request: Request) -> None:
        self._decoding = decoding = request.decoding
        virtual = request.prompt_table.count if request.prompt_table else 0
        # Where the tokens begin that count for repetition, and for presence and frequency.
        self._starts = (virtual, virtual + min(decoding.prompt_ignore_length, len(request.prompt)))
        self._bias: tuple[Tensor, Tensor] | None = None
        self._counts: Tensor | None = None
        self._counted = 0

    def apply(self, logits: Tensor, tokens: Sequence[int]) -> None:
        """Change one row in place. `tokens` are all so far, from the first virtual one."""
        decoding = self._decoding
        if decoding.logit_bias:
            if self._bias is None:
                biased, values = zip(*decoding.logit_bias, strict=True)
                self._bias = torch.tensor(biased, device=logits.device), logits.new_tensor(values)
            logits.index_add_(0, *self._bias)
        if decoding.penalises:
            seen, counts = self._count(tokens, logits)
            repeated = torch.where(
                logits < 0, logits * decoding.repetition_penalty, logits / decoding.repetition_penalty
            )
            subtracted = decoding.presence_penalty * (counts > 0) + decoding.frequency_penalty * counts
            logits.copy_(torch.where(seen > 0, repeated, logits) - subtracted)

    def _count(self, tokens: Sequence[int], logits: Tensor) -> Tensor:
        if self._counts is None:
            self._counts = torch.zeros(len(self._starts), len(logits), device=logits.device)
        for counts, start in zip(self._counts, self._starts, strict=True):
            new = torch.tensor(tokens[max(start, self._counted) :], dtype=torch.long, device=logits.device)
            counts.index_add_(0, new, counts.new_ones(len(new)))
        self._counted = len(tokens)
        return self._counts
