"""Log probabilities and logits for the requests that ask, by default from the logits before any edit."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.transfer import download, upload
from model_executors.native.sampling.distribution import SORTED_ROWS, sampled_logits
from model_executors.native.sampling.top_k import rows_of, top_k
from model_executors.native.scheduling.job import Sequence, TokenScores
from model_executors.protocol import Logprob


class Logprobs:
    """Those of `tokens`, [rows, candidates], and of each row's `top` likeliest, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, top: int) -> None:
        maxima, sums = kernels_for(logits.device).summarize_blocks(logits)
        largest = maxima.amax(1, keepdim=True)
        log_total = (maxima - largest).exp_().mul_(sums).sum(1, keepdim=True).log_()
        best, ids = top_k(logits, min(top, logits.shape[1]), maxima)
        chosen = logits.gather(1, tokens.clamp(min=0))
        self._tensors = download(chosen - largest - log_total), download(ids), download(best - largest - log_total)

    def entry(self, row: int, candidate: int, token: int, top: int) -> Logprob:
        chosen, top_ids, top_logprobs = self._lists
        return Logprob(token, chosen[row][candidate], top_ids[row][:top], top_logprobs[row][:top])

    @cached_property
    def _lists(self) -> list[Any]:
        return [tensor.tolist() for tensor in self._tensors]


class DrawScores:
    def __init__(self, logits: Tensor, sequences: list[Sequence], tokens: Tensor, edited: Tensor | None = None) -> None:
        """`edited` are the logits that the draw read."""
        asking = {row: sequence.job.decoding for row, sequence in enumerate(sequences) if sequence.job.scores_tokens}
        self._tops = {row: each.logprobs for row, each in asking.items() if each.logprobs is not None}
        self._logprob_rows = {row: index for index, row in enumerate(self._tops)}
        if rows := list(self._tops):
            scored = rows_of(logits, rows)
            if edited is not None and (sampled := [row for row in rows if asking[row].sampled_logprobs]):
                scored = scored.to(torch.float32, copy=True)
                for start in range(0, len(sampled), SORTED_ROWS):
                    some = sampled[start : start + SORTED_ROWS]
                    own = sampled_logits(rows_of(edited, some), [sequences[row] for row in some], rows_of(tokens, some))
                    scored.index_copy_(0, upload([self._logprob_rows[row] for row in some], own.device), own)
            self._logprobs = Logprobs(scored, rows_of(tokens, rows), max(self._tops.values()))
        whole = [row for row, each in asking.items() if each.generation_logits]
        self._logit_rows = {row: index for index, row in enumerate(whole)}
        if whole:
            self._logits = download(rows_of(logits, whole).float())

    def logprob(self, row: int, candidate: int, token: int) -> Logprob:
        return self._logprobs.entry(self._logprob_rows[row], candidate, token, self._tops[row])

    def of(self, row: int, candidate: int, token: int) -> TokenScores:
        logprob = self.logprob(row, candidate, token) if row in self._tops else None
        logits = self._logits.numpy()[self._logit_rows[row]].copy() if row in self._logit_rows else None
        return TokenScores(logprob, logits)
