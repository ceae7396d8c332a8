"""The ranks that compute one model together. The first leads: it alone schedules and samples."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from model_executors.commands import Outcome, WeightCommand
from model_executors.native.runner.inputs import PageChanges, Pass
from model_executors.protocol import TensorFile


class Group:
    """A group of one rank. In a larger group, all ranks make the same calls in the same order."""

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, x: Tensor) -> Tensor:
        """The sum over all ranks, which may overwrite `x`."""
        return x

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with the leader's."""

    def least(self, number: int) -> int:
        return number


ALONE = Group()


class Followers(Protocol):
    """Has the other ranks do what the leader is about to."""

    def map_pages(self, changes: PageChanges) -> None: ...

    def move_beams(self, count: int, last_position: int) -> None: ...

    def run(self, work: Pass) -> None: ...

    def perform(self, command: WeightCommand, own: Callable[[WeightCommand], Outcome]) -> Outcome:
        """The followers perform it while the leader calls `own`. The outcome is that of all ranks together."""

    def filling(self, slot: int, file: TensorFile) -> AbstractContextManager[None]:
        """Ends when all of them have the adapter in that slot, or raises why one has not. For any thread."""
