"""What the scheduler asks of one step."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from model_executors.native.scheduling.job import Job, Sequence

# The first of the device's tables has one column: the length of each row's source. Page tables follow it.
SOURCE_LENS = 0
# A pending chunk's token ids count down from this. Its tokens follow from a round of drafts that is still unread.
PENDING = -2


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: Sequence
    start: int
    tokens: array[int]
    # Who draws a token after which of these, by index into `tokens`.
    draws: list[tuple[Sequence, int]]
    # Set for a round: how many of the drafter's tokens it checks. Its draws are added once the step before is read.
    drafts: int | None = None

    @property
    def pending(self) -> bool:
        return self.tokens[0] <= PENDING


class PageRun(NamedTuple):
    """New entries for one row of one of the device's tables, from column `first`."""

    table: int
    row: int
    first: int
    entries: list[int]


class Transfer(NamedTuple):
    """Blocks that are copied between the device and the host tier, in pairs."""

    number: int
    blocks: list[int]
    host_blocks: list[int]


class Transfers(NamedTuple):
    """A step's transfers, in the order in which they run."""

    evicted: Transfer
    restored: Transfer
    # To the host, though their pages stay on the device for now.
    ahead: Transfer
    # The step waits for the transfers up to this number.
    awaited: int


@dataclass(slots=True)
class Step:
    """One that computes no token is false, but may still change pages and encode sources."""

    # Each computes its last token, which may still be on the device, and draws the next.
    decodes: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    page_runs: list[PageRun] = field(default_factory=list)
    # The source of each block that is copied to before the forward pass.
    block_sources: dict[int, int] = field(default_factory=dict)
    # Jobs whose source is not yet in its pages.
    encoded: list[Job] = field(default_factory=list)
    transfers: Transfers | None = None

    @property
    def block_copies(self) -> list[tuple[int, int]]:
        return [(source, target) for target, source in self.block_sources.items()]

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """As if after the step's earlier copies, though the device makes them all at once."""
        earlier = self.block_sources
        earlier.update(zip(targets, [earlier.get(block, block) for block in sources], strict=True))

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)
