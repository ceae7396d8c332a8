"""All cache groups as one, which is how the scheduler sees them. Amounts of memory are in the pool's blocks."""

from itertools import chain
from typing import NamedTuple

from model_executors.native.cache.groups.base import SequenceGroup
from model_executors.native.cache.groups.state import StateGroup
from model_executors.native.cache.layout import CacheLayout
from model_executors.native.cache.tiered_pool import HostTier, TieredPool, open_pool
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.native.scheduling.step import Step


class Hit(NamedTuple):
    """What the cache already holds of a job."""

    tokens: int
    source: bool
    # For each group.
    pages: list[list[int]]
    # What `tokens` would be if recurrent state were left aside.
    paged_tokens: int = 0


class HostStats(NamedTuple):
    """As in `Stats`."""

    host_pages: int = 0
    used_host_pages: int = 0
    offloaded_pages: int = 0
    restored_pages: int = 0


class CacheMap:
    """`pages` is the cache's size in pages of every layer. The calls for a sequence are those of `SequenceGroup`."""

    def __init__(self, layout: CacheLayout, pages: int, *, reuse: bool, host: HostTier | None = None) -> None:
        self.page_size, self.page_blocks = layout.page_size, layout.page_blocks
        self.pool = open_pool(pages * self.page_blocks, host)
        self._reuse = reuse
        self._groups = [
            retention.kind(retention, tables, self.pool, self.page_size, reuse)
            for retention, tables in layout.groups.items()
        ]
        self._paged = [group for group in self._groups if isinstance(group, SequenceGroup)]
        self.states = None
        if layout.state_blocks:
            self.states = StateGroup(layout.state_table, layout.state_blocks, self.pool, self.page_size, reuse)
            self._groups.append(self.states)
        self._growing = [group for group in self._groups if isinstance(group, SequenceGroup)]
        self._sliding = [group for group in self._growing if group.retention.window]
        self.has_windows = bool(self._sliding)
        self._least_window = min((group.retention.window or 0 for group in self._sliding), default=0)
        self._miss = Hit(0, False, [[] for _ in self._groups])

    def tokens_in(self, blocks: int) -> int:
        """As many tokens in every layer take this much memory."""
        return -(-blocks // self.page_blocks) * self.page_size

    def host_stats(self) -> HostStats:
        if not isinstance(pool := self.pool, TieredPool):
            return HostStats()
        blocks = pool.host.total, pool.host.used_blocks, pool.offloaded_blocks, pool.restored_blocks
        return HostStats(*(-(-count // self.page_blocks) for count in blocks))

    def sequence_blocks(self, length: int) -> int:
        return sum(group.sequence_blocks(length) for group in self._growing)

    def most_blocks(self, job: Job, length: int, hit: Hit | None = None) -> int:
        """The most that the job holds until its sequences are `length` long, less what others hold of the hit."""
        blocks = 0
        for group, pages in zip(self._groups, (hit or self._miss).pages, strict=True):
            blocks += group.most_blocks(job, length, pages)
        return blocks

    def find(self, job: Job, most: int | None = None) -> Hit:
        """The longest prefix that every group can serve."""
        if not self._reuse:
            return Hit(0, False, [[] for _ in self._groups])
        known = len(job.sequences[0].tokens) if len(job.sequences) == 1 else job.prompt_len
        if job.scores_prompt and job.scored_prompt_len < job.prompt_len:
            known = job.scored_prompt_len + 1
        # The last token is always computed, since its logits are needed.
        tokens = paged_tokens = _longest_hit(self._paged, job, known - 1 if most is None else most)
        if self.states:
            tokens = _longest_hit(self._growing, job, tokens)
        pages = [group.find(job, tokens) for group in self._groups]
        source = any(found and group.holds_source for group, found in zip(self._groups, pages, strict=True))
        return Hit(tokens, source, pages, paged_tokens)

    def admit(self, job: Job, hit: Hit, step: Step) -> None:
        # Before any group takes a page, which could evict another group's hit.
        for pages in hit.pages:
            self.pool.share(pages)
        found = [self.pool.restore(own, group.page_blocks) for group, own in zip(self._groups, hit.pages, strict=True)]
        job.awaited_transfer = self.pool.arrival(chain.from_iterable(found))
        for group, pages in zip(self._groups, found, strict=True):
            group.admit(job, pages, step)
        job.sequences[0].computed = hit.tokens
        if self.states:
            self.states.plan_snapshots(job, hit.tokens, hit.paged_tokens)

    def slack(self, start: int, end: int) -> int:
        blocks = 0
        for group in self._sliding:
            blocks += group.slack(start, end)
        return blocks

    def trim(self, sequence: Sequence) -> None:
        if self.has_windows and sequence.computed >= self._least_window:
            # First, so that what leaves a window can still be found.
            self._publish_known(sequence)
            for group in self._sliding:
                group.trim(sequence)

    def missing(self, sequence: Sequence, tokens: int) -> int:
        blocks = 0
        for group in self._growing:
            blocks += group.missing(sequence, tokens)
        return blocks

    def grow(self, sequence: Sequence, tokens: int, step: Step) -> None:
        for group in self._growing:
            group.grow(sequence, tokens, step)

    def publish(self, sequence: Sequence, tokens: int) -> None:
        if self._reuse:
            for group in self._growing:
                group.publish(sequence, tokens)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        for group in self._growing:
            group.fork(parent, child)
        child.computed = parent.computed

    def follow(self, parent: Sequence, heir: Sequence) -> None:
        for group in self._growing:
            group.follow(parent, heir)

    def release(self, sequence: Sequence) -> None:
        for group in self._growing:
            group.release(sequence)
        sequence.computed = 0

    def retire(self, sequence: Sequence) -> None:
        """Release a sequence's pages, leaving its tokens for reuse."""
        self._publish_known(sequence)
        self.release(sequence)

    def vacate(self, job: Job) -> None:
        """Retire all that the job holds."""
        for sequence in job.sequences:
            self._publish_known(sequence)
            sequence.computed = 0
        for group in self._groups:
            group.vacate(job)

    def _publish_known(self, sequence: Sequence) -> None:
        if sequence.computed:
            # The last token's keys are unwritten, or belong to a draft that was refused.
            self.publish(sequence, min(sequence.computed, len(sequence.tokens) - 1))


def _longest_hit(groups: list[SequenceGroup], job: Job, tokens: int) -> int:
    """A group that serves a prefix may not serve a shorter one, so ask in turn until all have agreed."""
    asked, agreed = 0, 0
    while tokens and agreed < len(groups):
        served = groups[asked % len(groups)].longest_hit(job, tokens)
        asked, agreed, tokens = asked + 1, agreed + 1 if served == tokens else 1, served
    return tokens
