"""The bookkeeping of beam search, after the device has chosen. It finishes and stops as transformers does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from model_executors.native.cache.cache_map import CacheMap
from model_executors.native.sampling.beam_choice import Choice
from model_executors.native.sampling.stops import append, ending
from model_executors.native.scheduling.job import Job, Sequence, TokenScores
from model_executors.protocol import FinishReason

# Of a beam's candidate, by its rank and token.
ScoresOf = Callable[[Sequence, int, int], TokenScores]


class Chosen(NamedTuple):
    """One search's row of a `Choice`."""

    parents: list[int]
    ranks: list[int]
    tokens: list[int]
    logprobs: list[float]
    heirs: list[int]
    overflowed: bool


@dataclass(slots=True)
class BeamDraws:
    """For searches of one width. The choice may be read once the step is done, and is None if memory ran out."""

    jobs: list[Job]
    choice: Choice | None

    def rows(self) -> list[Chosen] | list[None]:
        if self.choice is None:
            return [None] * len(self.jobs)
        return list(map(Chosen, *(tensor.tolist() for tensor in self.choice)))


class Hypothesis(NamedTuple):
    score: float
    sequence: Sequence
    reason: FinishReason
    # Tokens at its end that are not output.
    dropped: int


class BeamSearch:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._decoding = job.decoding
        self._finished: list[Hypothesis] = []

    def advance(self, chosen: Chosen, scores_of: ScoresOf, cache: CacheMap) -> bool:
        """Take in a step's choice. False if that ends the search."""
        job, beams, width = self._job, self._job.sequences, self._job.width
        parents, ranks, tokens, logprobs = [beams[number] for number in chosen.parents], *chosen[1:4]

        def extend(beam: Sequence, place: int) -> None:
            append(beam, tokens[place])
            beam.logprob = logprobs[place]
            if job.scores_tokens and beam.logprob > -math.inf:
                beam.scores.append(scores_of(parents[place], ranks[place], tokens[place]))

        for place in range(width, 2 * width):
            if logprobs[place] > -math.inf:
                end, sequence = ending(parents[place], tokens[place]), parents[place].branch()
                assert end is not None
                extend(sequence, place)
                self._keep(Hypothesis(self._score(sequence.logprob, sequence.generated), sequence, *end))
        if self._over(max(logprobs[:width])):
            return False
        job.sequences = heirs = [beams[number] for number in chosen.heirs]
        # Before the first token all beams are alike, and a preempted job has no pages.
        for parent, heir in zip(parents, heirs, strict=False) if beams[0].generated else ():
            if parent is not heir:
                if job.rows:
                    cache.follow(parent, heir)
                heir.follow(parent)
        for place, heir in enumerate(heirs):
            extend(heir, place)
        return True

    def interrupt(self, reason: FinishReason) -> None:
        """Count the running beams as finished."""
        for beam in self._job.sequences:
            if beam.logprob > -math.inf:
                self._keep(Hypothesis(self._score(beam.logprob, max(beam.generated, 1)), beam.branch(), reason, 0))

    def best(self) -> list[Hypothesis]:
        return self._finished[: self._decoding.n]

    def _over(self, best_going_on: float) -> bool:
        decoding = self._decoding
        if best_going_on == -math.inf:
            return True
        if len(self._finished) < decoding.beam_width:
            return False
        if decoding.early_stopping == "first":
            return True
        longest = decoding.early_stopping == "never" and decoding.length_penalty > 0
        length = decoding.max_tokens if longest else self._job.sequences[0].generated + 1
        return self._score(best_going_on, length) <= self._finished[-1].score

    def _keep(self, hypothesis: Hypothesis) -> None:
        ranked = sorted([*self._finished, hypothesis], key=lambda each: -each.score)
        self._finished = ranked[: self._decoding.beam_width]

    def _score(self, logprob: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(logprob / np.float64(length) ** self._decoding.length_penalty)
