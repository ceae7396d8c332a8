"""Picks the draft length, zero included, that gives the most tokens a second. Lists and numbers only.

Acceptance is counted for each adapter and each depth. What drafts add to a step's time starts from a formula, which
is scaled by timings at each load. Old evidence fades, so that drafts which stopped paying are tried again.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

# A step of this many tokens takes about twice as long as one of a single token.
DOUBLING_TOKENS = {"cuda": 300, "cpu": 16}
# Drafts must promise this much, since the timings are not exact.
_LEAST_GAIN = 1.08
# The acceptance that is assumed at first, and as how many drafts it counts.
_PRIOR = 0.7
_PRIOR_DRAFTS = 4
_REMEMBERED_ROUNDS = 128
_FADING_STEPS = 1024
# While drafts run, a few steps go without so that the plain step's time is known: this many, and at most this often.
_PLAIN_STEPS = 3
_PLAIN_PERIOD = 256
_TIMINGS = 9
# As a share of a step's time. Drafts that add less say little about the formula.
_NOISE = 0.1


class Work(NamedTuple):
    """Of a step that reads no prompt."""

    load: int
    sequences: int
    # How many drafts it checks in all, and how many are then proposed for each sequence.
    drafts: int
    proposed: int
    # Whether the drafter runs, which takes one pass even if it proposes nothing.
    follows: bool


@dataclass(slots=True)
class _Acceptance:
    """By depth: how often all earlier drafts of a round were kept, and how often this one too."""

    reached: list[float]
    kept: list[float]

    def fade(self) -> None:
        self.reached, self.kept = ([count / 2 for count in counts] for counts in (self.reached, self.kept))


@dataclass(slots=True)
class _Timings:
    plain: deque[float] = field(default_factory=lambda: deque(maxlen=_PLAIN_STEPS))
    plain_step: int = -_PLAIN_PERIOD
    # What drafts really added, over what the formula says.
    scales: deque[float] = field(default_factory=lambda: deque([1.0] * 3, _TIMINGS))


class Tuner:
    """`load` is the number of sequences that share a step, or soon will. An adapter is its digest, or ""."""

    def __init__(self, most_tokens: int, pass_cost: float, doubling_tokens: int, rows: int) -> None:
        self._most, self._pass_cost, self._doubling, self._rows = most_tokens, pass_cost, doubling_tokens, rows
        self._acceptance: dict[str, _Acceptance] = {}
        self._timings: dict[int, _Timings] = defaultdict(_Timings)
        self._lengths: dict[tuple[str, int], int] = {}
        self._steps = 0
        self._plain_from = -_PLAIN_PERIOD

    def saturated(self, load: int) -> bool:
        """Whether checking a draft takes nearly as long as computing its token would."""
        return min(load, self._rows) > 2 * self._doubling

    def length(self, adapter: str, load: int) -> int:
        load = min(load, self._rows)
        if (length := self._lengths.get((adapter, load))) is None:
            length = self._lengths[adapter, load] = 0 if self.saturated(load) else self._best_length(adapter, load)
        return length

    def is_on_trial(self, adapter: str) -> bool:
        """Whether its length still comes more from the assumed acceptance than from a counted one."""
        return adapter not in self._acceptance or self._acceptance[adapter].reached[0] < 2 * _PRIOR_DRAFTS

    def repays_prompt(self, prompt_tokens: int, most_new_tokens: int) -> bool:
        """Whether the least gain on the output would make up for the drafter's pass over the prompt."""
        return prompt_tokens / self._doubling * self._pass_cost <= most_new_tokens * (_LEAST_GAIN - 1)

    def wants_plain_step(self, load: int) -> bool:
        """Asked of each step that would draft."""
        if self._steps - max(self._at(load).plain_step, self._plain_from) >= _PLAIN_PERIOD:
            self._plain_from = self._steps
        return self._steps - self._plain_from < _PLAIN_STEPS

    def count(self, adapter: str, drafts: int, accepted: int) -> None:
        own = self._acceptance.setdefault(adapter, _Acceptance([0.0] * self._most, [0.0] * self._most))
        for depth in range(min(drafts, accepted + 1)):
            own.reached[depth] += 1
            own.kept[depth] += depth < accepted
        if own.reached[0] > _REMEMBERED_ROUNDS:
            own.fade()
        self._lengths.clear()

    def end_step(self, work: Work | None, seconds: float) -> None:
        self._steps += 1
        if work is not None:
            self._time(work, seconds)
        if self._steps % _FADING_STEPS == 0:
            for own in self._acceptance.values():
                own.fade()
            self._acceptance = {name: own for name, own in self._acceptance.items() if own.reached[0] >= 1}
            for timings in self._timings.values():
                timings.scales.extend([1.0] * 2)
            self._lengths.clear()

    def _time(self, work: Work, seconds: float) -> None:
        timings = self._at(work.load)
        added = self._added(work.sequences, work.drafts, max(work.proposed, work.follows))
        fresh = self._steps - timings.plain_step <= 2 * _PLAIN_PERIOD
        if not (work.drafts or work.proposed):
            if self._steps - timings.plain_step > _PLAIN_STEPS:
                timings.plain.clear()
            timings.plain.append(seconds / (1 + added * median(timings.scales)) if added else seconds)
            timings.plain_step = self._steps
        elif fresh and timings.plain:
            # Whatever else the machine does only ever adds time.
            measured = max(0, seconds / min(timings.plain) - 1)
            timings.scales.append((measured + _NOISE) / (added + _NOISE))
            self._lengths.clear()

    def _best_length(self, adapter: str, load: int) -> int:
        own, scale = self._acceptance.get(adapter), median(self._at(load).scales)
        rate, chance, tokens, best = _PRIOR, 1.0, 1.0, (_LEAST_GAIN, 0)
        for depth in range(self._most):
            if own:
                rate = (own.kept[depth] + _PRIOR_DRAFTS * rate) / (own.reached[depth] + _PRIOR_DRAFTS)
            chance *= rate
            tokens += chance
            length = depth + 1
            best = max(best, (tokens / (1 + scale * self._added(load, load * length, length)), length))
        return best[1]

    def _added(self, sequences: int, drafts: int, passes: int) -> float:
        """As a share of the plain step's time."""
        return drafts / (self._doubling + sequences) + passes * self._pass_cost

    def _at(self, load: int) -> _Timings:
        return self._timings[round(2 * math.log2(max(1, min(load, self._rows))))]
