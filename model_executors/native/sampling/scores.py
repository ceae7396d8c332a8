"""Log probabilities and logits for the requests that ask, from the model's logits before any edit."""

import torch
from torch import Tensor

from model_executors.native.kernels.transfer import download, upload
from model_executors.native.scheduling.job import Sequence, TokenScores
from model_executors.protocol import Logprob


class Logprobs:
    """Those of `tokens`, [rows, candidates], and of each row's `top` likeliest, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, top: int) -> None:
        logprobs = torch.log_softmax(logits, 1, dtype=torch.float32)
        self._chosen = download(logprobs.gather(1, tokens.clamp(min=0)))
        self._top_logprobs, self._top_ids = map(download, logprobs.topk(min(top, logits.shape[1])))

    def entry(self, row: int, candidate: int, token: int, top: int) -> Logprob:
        top_ids, top_logprobs = self._top_ids.numpy()[row, :top], self._top_logprobs.numpy()[row, :top]
        return Logprob(token, float(self._chosen.numpy()[row, candidate]), top_ids.tolist(), top_logprobs.tolist())


class DrawScores:
    def __init__(self, logits: Tensor, sequences: list[Sequence], tokens: Tensor) -> None:
        asking = {row: sequence.job.decoding for row, sequence in enumerate(sequences) if sequence.job.scores_tokens}
        self._tops = {row: each.logprobs for row, each in asking.items() if each.logprobs is not None}
        self._logprob_rows = {row: index for index, row in enumerate(self._tops)}
        if self._tops:
            rows = upload(list(self._tops), logits.device)
            self._logprobs = Logprobs(logits[rows], tokens[rows], max(self._tops.values()))
        whole = [row for row, each in asking.items() if each.generation_logits]
        self._logit_rows = {row: index for index, row in enumerate(whole)}
        if whole:
            self._logits = download(logits[upload(whole, logits.device)].float())

    def of(self, row: int, candidate: int, token: int) -> TokenScores:
        logprob = logits = None
        if row in self._tops:
            logprob = self._logprobs.entry(self._logprob_rows[row], candidate, token, self._tops[row])
        if row in self._logit_rows:
            logits = self._logits.numpy()[self._logit_rows[row]].copy()
        return TokenScores(logprob, logits)
