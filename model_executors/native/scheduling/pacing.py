"""Keeps a step that reads prompts short while others decode, since its time is their gap between two tokens.

Short steps are a little less efficient, so a model that cannot keep up goes back to full ones. Lists and numbers only.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from model_executors.native.scheduling.job import Job
from model_executors.native.scheduling.step import Step
from service_core.options.load import LoadOptions

_DEFAULT_SECONDS = 0.026
# By whether the device is a GPU.
_UNIT_TOKENS = {True: 128, False: 8}
# A model is overloaded once this many requests wait, in all or for each that decodes, or one has waited for this many
# steps. It stays so until all prompts are read.
_MOST_WAITING = 32
_MOST_WAITING_FOR_EACH = 4
_PATIENCE_STEPS = 10
# Where decoding alone takes more of a step than this, what is left would not read prompts as fast as they come.
_LARGEST_DECODE_SHARE = 2 / 3
_LEAST_TIMINGS = 4
# What a timing's weight is multiplied by with each later one.
_FADING = 0.98
_SWEEPS = 8


class Work(NamedTuple):
    """What a step's time is taken to be linear in."""

    tokens: float
    # Of a prompt's token and one that it attends to.
    pairs: float
    # What running requests hold of the cache, which decoding reads.
    blocks: float
    steps: float = 1


class StepTimes:
    """Non-negative least squares over the latest steps. Errors count relative to a step's time, so that a stall
    weighs little."""

    def __init__(self) -> None:
        self.count = 0
        self.fewest_tokens, self.most_tokens = math.inf, 0.0
        self.costs = Work(0, 0, 0, 0)
        self._products = [[0.0] * len(Work._fields) for _ in Work._fields]
        self._sums = [0.0] * len(Work._fields)

    def add(self, work: Work, seconds: float, weight: float = 1) -> None:
        self.count += 1
        self.fewest_tokens, self.most_tokens = min(self.fewest_tokens, work.tokens), max(self.most_tokens, work.tokens)
        rates, costs = [weight * amount / seconds for amount in work], list(self.costs)
        for index, (rate, row) in enumerate(zip(rates, self._products, strict=True)):
            row[:] = [_FADING * product + rate * other for product, other in zip(row, rates, strict=True)]
            self._sums[index] = _FADING * self._sums[index] + weight * rate
        # Coordinate descent, from the last solution.
        for _ in range(_SWEEPS):
            for index, row in enumerate(self._products):
                if row[index]:
                    error = self._sums[index] - sum(map(float.__mul__, row, costs))
                    costs[index] = max(0.0, costs[index] + error / row[index])
        self.costs = Work(*costs)


class Pacer:
    """A step's tokens are a multiple of `unit`, as the shapes of graphs are, and at least one unit is for prompts."""

    def __init__(self, seconds: float, unit: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self._seconds, self._unit = seconds, unit
        self._times = StepTimes()
        self._overloaded = False
        # Of the step being planned: its tokens so far, the fewest that it may end with, and its time that is left.
        self._tokens = self._least_tokens = self._blocks = 0
        self._left = math.inf

    def begin(self, decoding: int, reading: int, blocks: int, waiting: list[Job]) -> None:
        """Plan a step in which `decoding` sequences get a token, and `reading` go on with their prompts."""
        self._tokens, self._least_tokens = decoding, decoding + self._unit
        self._blocks = blocks if decoding else 0
        if waiting:
            waited = self.clock() - waiting[0].queued_time
            most = min(_MOST_WAITING, _MOST_WAITING_FOR_EACH * (decoding + 1))
            self._overloaded |= len(waiting) >= most or waited > _PATIENCE_STEPS * self._seconds
        elif not reading:
            self._overloaded = False
        costs = self._times.costs
        taken = costs.steps + costs.blocks * blocks + costs.tokens * decoding
        reachable = taken <= min(_LARGEST_DECODE_SHARE * self._seconds, self._seconds - costs.tokens * self._unit)
        paced = decoding and reachable and not self._overloaded and self._knows_costs()
        self._left = self._seconds - taken if paced else math.inf

    def room(self, start: int, most: int) -> int:
        """How many of `most` tokens the step can still read of a prompt, from this position."""
        if self._left == math.inf:
            return most
        costs, left = self._times.costs, max(0.0, self._left)
        first = costs.tokens + costs.pairs * start
        # The root of `first * count + costs.pairs * count**2 / 2 = left`.
        count = 2 * left / (first + math.sqrt(first**2 + 2 * costs.pairs * left)) if left else 0
        total = max(self._least_tokens + self._unit - 1, self._tokens + int(min(count, most + self._unit)))
        return max(0, min(most, total - total % self._unit - self._tokens))

    def spend(self, start: int, count: int) -> None:
        costs = self._times.costs
        self._tokens += count
        self._left -= costs.tokens * count + costs.pairs * _pairs(start, count)

    def work(self, step: Step) -> Work | None:
        """Of the step that was last planned, if it is worth timing."""
        tokens = sum(len(chunk.tokens) for chunk in step.chunks)
        # Fewer tokens wait for the weights to be read, and their time says little about that of more.
        if tokens < self._unit:
            return None
        # The middle of a lone prompt is unlike a paced step, and may be scored too.
        if not (step.decodes or any(chunk.draws or chunk.drafts for chunk in step.chunks)):
            return None
        pairs = sum(_pairs(chunk.start, len(chunk.tokens)) for chunk in step.chunks)
        return Work(len(step.decodes) + tokens + sum(job.source_len for job in step.encoded), pairs, self._blocks)

    def timed(self, work: Work, seconds: float) -> None:
        if seconds > 0:
            # Far longer steps run other kernels, whose costs must not drown out those of paced ones.
            self._times.add(work, seconds, min(1, self._seconds / seconds))

    def _knows_costs(self) -> bool:
        """Steps of one size do not tell a step's own cost from its tokens', and pacing to that size never would."""
        times, costs = self._times, self._times.costs
        varied = times.most_tokens >= 2 * times.fewest_tokens or times.most_tokens * costs.tokens >= 2 * self._seconds
        return varied and times.count >= _LEAST_TIMINGS and costs.tokens + costs.pairs > 0


def pacer_for(options: LoadOptions, on_gpu: bool, *, experts: bool = False) -> Pacer | None:
    # A CPU's steps differ too much from model to model for a default. And the shortest chunk reads every expert, which
    # a small batch of decodes does not, so there short steps cost throughput.
    default = _DEFAULT_SECONDS if on_gpu and not experts else 0
    seconds = default if options.target_gap_seconds is None else options.target_gap_seconds
    return Pacer(seconds, _UNIT_TOKENS[on_gpu]) if seconds and options.chunked_prefill is not False else None


def _pairs(start: int, count: int) -> float:
    return count * (start + count / 2)
