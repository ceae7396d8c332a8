"""Recurrent layers: one page for a sequence, whatever its length, and snapshots of it for reuse.

A state cannot be taken back to an earlier token, so a prefix hit needs a snapshot from exactly its end. Snapshots are
taken at the ends of other groups' pages, between two steps, and lie in the pool like any released page.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from model_executors.native.cache.groups.base import Retention, SequenceGroup
from model_executors.native.cache.pool import PagePool
from model_executors.native.cache.prefix_keys import prefix_keys
from model_executors.native.kernels.recurrence import NO_DRAFT
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.native.scheduling.step import PageRun, Step

# A chat template ends a prompt with a few tokens that open the answer. One that drops earlier reasoning writes others
# there in the next turn, so a prompt's snapshot lies at least this far before its end.
_GENERATION_PROMPT_TOKENS = 16
# A snapshot costs as much as reading several tokens of a prompt, and most are never used. So one that follows
# another must save more than this many.
_LEAST_DISTANCE = 64


@dataclass(slots=True)
class Holding:
    # None before the first token, else one.
    pages: list[int] = field(default_factory=list)
    # What the device's table has in the sequence's row: None until the page is written there.
    first_draft: int | None = None
    # The key of the snapshot that follows the output.
    latest: bytes | None = None
    latest_end: int = 0


class StateGroup(SequenceGroup):
    def __init__(self, table: int, blocks: int, pool: PagePool, page_size: int, reuse: bool) -> None:
        super().__init__(Retention(StateGroup), range(table, table + 1), pool, page_size, reuse)
        self.page_blocks = blocks
        self._holdings: dict[Sequence, Holding] = defaultdict(Holding)
        # Prompts that have been read up to a snapshot's place, which their next step takes.
        self._stopped: dict[Sequence, int] = {}

    def sequence_blocks(self, length: int) -> int:
        return self.page_blocks

    def most_blocks(self, job: Job, length: int, found: list[int]) -> int:
        # Each sequence that shares a state is counted as copying it, though the last need not.
        return (job.width + (job.width > 1)) * self.page_blocks

    def longest_hit(self, job: Job, tokens: int) -> int:
        ends = range(tokens - tokens % self._page_size, 0, -self._page_size)
        return next((end for end in ends if self.find(job, end)), 0)

    def find(self, job: Job, tokens: int) -> list[int]:
        return self._pool.find([self._key(job.sequences[0], tokens)]) if tokens else []

    def admit(self, job: Job, found: list[int], step: Step) -> None:
        self._holdings[job.sequences[0]] = Holding(found)

    def plan_snapshots(self, job: Job, tokens: int, paged_tokens: int) -> None:
        """For a job that starts from `tokens`, and could from `paged_tokens` if there were a snapshot."""
        size, prompt = self._page_size, job.sequences[0].tokens
        history = job.prompt_len - _GENERATION_PROMPT_TOKENS
        # A chat's turns end as its answers do. The first is the system prompt, with any tools.
        first_turn = history
        for end_id in job.decoding.end_ids:
            with suppress(ValueError):
                first_turn = prompt.index(end_id, 1, max(first_turn, 0))
        parts = paged_tokens <= job.prompt_len and (not tokens or paged_tokens - tokens > _LEAST_DISTANCE + size)
        stops = (history, first_turn, paged_tokens if parts else 0) if self._reuse else ()
        job.snapshot_stops = tuple(stop - stop % size for stop in stops)

    def is_coming(self, job: Job, tokens: int, paged_tokens: int) -> bool:
        """Whether the next step takes a snapshot that would make the job's hit longer than `tokens`."""
        return any(
            tokens < end <= paged_tokens and self._key(other, end) == self._key(job.sequences[0], end)
            for other, end in self._stopped.items()
        )

    def chunk_limit(self, sequence: Sequence, tokens: int) -> int:
        """The next `tokens`, or as many as lead up to a snapshot."""
        ahead = (stop - sequence.computed for stop in sequence.job.snapshot_stops if stop > sequence.computed)
        return min([tokens, *ahead])

    def draft_limit(self, sequence: Sequence, tokens: int) -> int:
        """With all of this many drafts accepted, the sequence has not passed the place of its next snapshot."""
        return min(tokens, -(len(sequence.tokens) + 1) % self._page_size) if self._reuse else tokens

    def missing(self, sequence: Sequence, tokens: int) -> int:
        pages = self._holdings[sequence].pages
        return 0 if pages and self._pool.holders(pages[0]) == 1 else self.page_blocks

    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        holding, pool, size = self._holdings[sequence], self._pool, self.page_blocks
        if not holding.pages:
            holding.pages = [pool.take(size)]
        elif self._reuse and sequence.computed % self._page_size == 0:
            self._snapshot(sequence, holding, step)
        if pool.holders(holding.pages[0]) > 1 or pool.is_published(holding.pages[0]):
            # Released first, so that a snapshot can give its own blocks where there are no others.
            blocks = pool.blocks(holding.pages[0], size)
            pool.release(holding.pages, size)
            holding.pages, holding.first_draft = [pool.take(size)], None
            step.copy(blocks, pool.blocks(holding.pages[0], size))
        self._stopped.pop(sequence, None)
        if (end := sequence.computed + tokens) in sequence.job.snapshot_stops:
            self._stopped[sequence] = end
        known = len(sequence.tokens) + sequence.unread
        first_draft = known if end > known else NO_DRAFT
        if first_draft != holding.first_draft:
            blocks = pool.blocks(holding.pages[0], size) if holding.first_draft is None else []
            step.page_runs.append(PageRun(self._tables.start, sequence.row, 0, [first_draft, *blocks]))
            holding.first_draft = first_draft

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Only `grow` can, since it takes a copy."""

    def fork(self, parent: Sequence, child: Sequence) -> None:
        if holding := self._holdings.get(parent):
            self._pool.share(holding.pages)
            self._holdings[child] = Holding(holding.pages[:])

    def release(self, sequence: Sequence) -> None:
        self._stopped.pop(sequence, None)
        if holding := self._holdings.pop(sequence, None):
            self._pool.release(holding.pages, self.page_blocks)
            if holding.latest:
                self._pool.set_provisional(holding.latest, False)

    def _snapshot(self, sequence: Sequence, holding: Holding, step: Step) -> None:
        job, end, pool, size = sequence.job, sequence.computed, self._pool, self.page_blocks
        for_prompt = end in job.snapshot_stops
        # An output's end is seen too late for a snapshot, so one moves along with it.
        due = (
            not holding.latest
            or end - holding.latest_end >= _LEAST_DISTANCE
            or end + self._page_size >= job.max_len - 1
        )
        for_output = due and job.prompt_len <= end <= len(sequence.tokens) and not job.beams
        if not (for_prompt or for_output) or pool.free < size or pool.find([key := self._key(sequence, end)]):
            return
        if not for_prompt:
            if holding.latest:
                pool.withdraw(holding.latest)
                pool.set_provisional(holding.latest, False)
            holding.latest, holding.latest_end = key, end
            pool.set_provisional(key, True)
        page = pool.take(size)
        step.copy(pool.blocks(holding.pages[0], size), pool.blocks(page, size))
        pool.publish([page], [key])
        pool.release([page], size)

    def _key(self, sequence: Sequence, tokens: int) -> bytes:
        pages = tokens // self._page_size
        return self._tag + prefix_keys(sequence, range(pages - 1, pages), self._page_size)[0]
