"""What every drafter is given, and what it must offer. None of it waits for the device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from typing import NamedTuple

from torch import Tensor

from model_executors.native.scheduling.job import Sequence
from model_executors.native.sleep.memory import Memory


class Run(NamedTuple):
    """What a step computes of one sequence, whose earlier steps have all been read."""

    sequence: Sequence
    # The state of position p is row `offset + p` of the step's, up to `end`.
    offset: int
    end: int
    # The drafts that it checks, which are its last tokens.
    drafts: array[int]


class Round(NamedTuple):
    """A step whose draws have been launched. The tensors have a row for each of `drawing`."""

    drawing: list[Run]
    # Prompts that go on, and sequences whose draws wait for their grammar.
    others: list[Run]
    hidden: Tensor
    # The draw after the last token and after each draft, with padding, and how many drafts they confirm.
    drawn: Tensor
    accepted: Tensor


class Drafter(ABC):
    """It follows a sequence through every step from `begin` to `release`. One that keeps nothing only proposes."""

    kind: str
    most_tokens: int
    # A first guess at the time for one draft, as a share of the target's step.
    cost: float

    def reusable(self, sequence: Sequence, tokens: int) -> int:
        """How much of a prefix hit the target should take, so that the drafter can follow from there."""
        return tokens

    def begin(self, sequence: Sequence, position: int) -> bool:
        """Whether it can follow the sequence, of which the target computes `position` next."""
        return True

    def reserve(self, run: Run, count: int) -> bool:
        """Whether it has room for this step and `count` drafts. If not, the sequence must be released."""
        return True

    @abstractmethod
    def propose(self, step: Round, count: int) -> Tensor:
        """[drawing, count]: what follows each sequence's last valid draw. A negative id ends a row's drafts."""

    def release(self, sequence: Sequence) -> None:  # noqa: B027
        """Forget the sequence."""

    def register(self, memory: Memory) -> None:  # noqa: B027
        """Show it the drafter's own cache and graphs."""

    def warm_up(self) -> None:  # noqa: B027
        """Compile its kernels and capture its graphs."""
