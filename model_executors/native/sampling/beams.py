"""The bookkeeping of beam search. It ranks, finishes and stops as transformers does."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_executors.native.sampling.stops import append, ending
from model_executors.native.scheduling.job import Job, Sequence, TokenScores
from model_executors.protocol import Decoding, FinishReason


class Candidate(NamedTuple):
    """One way to continue a beam; `rank` is its place among that beam's."""

    beam: Sequence
    rank: int
    token: int
    logprob: float  # of the beam with this token


class Hypothesis(NamedTuple):
    score: float
    sequence: Sequence
    reason: FinishReason
    # Tokens at its end that are not output.
    dropped: int


def candidates_needed(decoding: Decoding) -> int:
    """Of one beam's: enough to fill the search, however many of them end."""
    return decoding.beam_width + len(decoding.end_ids) + len(decoding.stop_sequences)


def extend(beam: Sequence, candidate: Candidate, scores: TokenScores | None) -> None:
    append(beam, candidate.token)
    beam.logprob = candidate.logprob
    if scores is not None:
        beam.scores.append(scores)


class BeamSearch:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._decoding = job.decoding
        self._finished: list[Hypothesis] = []
        # Gathered from the step's draws until every beam has reported.
        self._candidates: list[Candidate] = []
        self._reported = 0

    def offer(self, beam: Sequence, tokens: list[int], logprobs: NDArray[np.float32]) -> bool:
        """Take one beam's best continuations. True once all beams have given theirs."""
        totals = (np.float32(beam.logprob) + logprobs).tolist()
        self._candidates += [
            Candidate(beam, rank, token, total)
            for rank, (token, total) in enumerate(zip(tokens, totals, strict=True))
            if total > -np.inf
        ]
        self._reported += 1
        return self._reported == len(self._job.sequences)

    def select(self) -> tuple[list[Candidate], list[Candidate]]:
        """The offered candidates that go on, and those that finish."""
        decoding, generated = self._decoding, self._job.sequences[0].generated
        widths = decoding.beam_widths or (decoding.beam_width,)
        width = widths[min(generated, len(widths) - 1)]
        ranked = sorted(self._candidates, key=lambda each: each.rank * decoding.beam_diversity_rate - each.logprob)
        self._candidates, self._reported = [], 0
        considered = max(2, 1 + len(decoding.end_ids) + len(decoding.stop_sequences)) * width
        going_on: list[Candidate] = []
        finishing = []
        for place, candidate in enumerate(ranked[:considered]):
            if len(going_on) == width:
                break
            if ending(candidate.beam, candidate.token) is None:
                going_on.append(candidate)
            elif place < width:
                finishing.append(candidate)
        return going_on, finishing

    def finish(self, candidate: Candidate, scores: TokenScores | None) -> None:
        end = ending(candidate.beam, candidate.token)
        assert end is not None
        sequence = candidate.beam.branch()
        extend(sequence, candidate, scores)
        self._keep(Hypothesis(self._score(sequence.logprob, sequence.generated), sequence, *end))

    def over(self, going_on: list[Candidate]) -> bool:
        decoding = self._decoding
        if not going_on:
            return True
        if len(self._finished) < decoding.beam_width:
            return False
        if decoding.early_stopping == "first":
            return True
        longest = decoding.early_stopping == "never" and decoding.length_penalty > 0
        length = decoding.max_tokens if longest else going_on[0].beam.generated + 1
        return self._score(max(each.logprob for each in going_on), length) <= self._finished[-1].score

    def interrupt(self, reason: FinishReason) -> None:
        """Count the running beams as finished."""
        for beam in self._job.sequences:
            self._keep(Hypothesis(self._score(beam.logprob, max(beam.generated, 1)), beam.branch(), reason, 0))

    def best(self) -> list[Hypothesis]:
        return self._finished[: self._decoding.n]

    def _keep(self, hypothesis: Hypothesis) -> None:
        ranked = sorted([*self._finished, hypothesis], key=lambda each: -each.score)
        self._finished = ranked[: self._decoding.beam_width]

    def _score(self, logprob: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(logprob / np.float64(length) ** self._decoding.length_penalty)
