"""In-flight batching: admission, chunked prefill mixed with decode, and preemption by recompute."""

from __future__ import annotations

from array import array
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from model_executors.native.cache.cache_map import CacheMap, Reusable
from model_executors.native.kernels.batch import PADDING_ROW
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.native.scheduling.step import Chunk, Step
from model_executors.native.speculation import prompt_lookup as drafts

# Admission sets pages aside for a sequence's output, so that preemption is rare, but never more than one part
# in this many of the cache: `max_tokens` is often far above what is generated.
_LARGEST_RESERVE_PARTS = 256

_order = attrgetter("order")


@dataclass(frozen=True)
class StepLimits:
    rows: int
    tokens: int
    chunked_prefill: bool = True
    lookup_tokens: int = 0


class _Advance(NamedTuple):
    sequence: Sequence
    tokens: int
    draft: array[int]


class Scheduler:
    """Both queues are in order of priority, then arrival. `ready` says whether a waiting job could start."""

    def __init__(self, cache: CacheMap, limits: StepLimits, ready: Callable[[Job], bool]) -> None:
        self.cache = cache
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self.preemptions = self.cached_tokens = self.drafted_tokens = 0
        self._limits = limits
        self._ready = ready
        self._free_rows = list(range(limits.rows, PADDING_ROW, -1))
        self._claimed_pages = 0
        self._reserve_tokens = cache.pool.total * cache.page_size // _LARGEST_RESERVE_PARTS
        # What the step being planned can take beyond one token for each row in use.
        self._spare_tokens = 0

    def add(self, job: Job) -> None:
        insort(self.waiting, job, key=_order)

    def remove(self, job: Job) -> None:
        queue = self.running if job.rows else self.waiting
        del queue[bisect_left(queue, job.order, key=_order)]
        self._vacate(job)

    def retire(self, sequence: Sequence) -> None:
        """Free one sequence's pages, leaving its tokens for reuse."""
        # The last token's keys are unwritten, or belong to a draft that was refused.
        self.cache.publish(sequence, min(sequence.computed, len(sequence.tokens) - 1))
        self.cache.release(sequence)

    def branch(self, job: Job, parents: list[Sequence]) -> None:
        """Replace a job's beams by one for each entry of `parents`, sharing that parent's pages."""
        for sequence in job.sequences:
            if sequence not in parents:
                self.cache.release(sequence)
        spare_rows = list(set(job.rows) - {parent.row for parent in parents})
        job.sequences = []
        for parent in parents:
            child = parent
            if parent in job.sequences:
                child = parent.branch()
                self.cache.fork(parent, child)
                child.row = spare_rows.pop() if job.rows else PADDING_ROW
            job.sequences.append(child)

    def schedule(self) -> Step:
        self._yield_to_priority()
        step = Step()
        self._spare_tokens = self._limits.tokens - self._limits.rows + len(self._free_rows)
        preemptions, page_size, decode = self.preemptions, self.cache.page_size, step.decodes.append
        # Preemption pops jobs from the end of the list while it is walked, which skips them as it should.
        for job in self.running:
            # The usual case, kept short: one more token in a page that the sequence already has.
            sequence = job.solo
            if sequence is not None and sequence.computed % page_size:
                if sequence.computed + 1 < job.max_len:
                    sequence.computed += 1
                    sequence.unread += 1
                    decode(sequence)
            elif not job.awaits_host:
                self._advance(job, step)
        if self.preemptions == preemptions:
            self._admit(step)
        return step

    def _advance(self, job: Job, step: Step) -> None:
        advances = self._plan(job)
        for advance in advances:
            self.cache.leave_window(advance.sequence)
        missing = sum(self.cache.missing(sequence, count) for sequence, count, _ in advances)
        while missing > self.cache.pool.free:
            if self._preempt_last() is job:
                return
        for sequence, count, draft in advances:
            if self.cache.missing(sequence, count + len(draft)) > self.cache.pool.free:
                del draft[:]
            self._spare_tokens -= count + len(draft) - 1
            self.cache.grow(sequence, count + len(draft), step)
            self._append(sequence, count, draft, step)

    def _plan(self, job: Job) -> list[_Advance]:
        """How far each sequence goes in this step."""
        sequences = job.sequences if job.forked else job.sequences[:1]
        # After a preemption, beams catch up to their last token and then draw together.
        held_back = job.beams and len(sequences) > 1 and any(s.computed + 1 < len(s.tokens) for s in sequences)
        spare, advances = self._spare_tokens, []
        for sequence in sequences:
            length = len(sequence.tokens) + sequence.unread
            goal = length - held_back if job.forked else job.prompt_len
            longest = min(1 + spare, self.cache.window or 1 + spare)
            count = min(goal - sequence.computed, longest)
            if count <= 0 or length >= job.max_len:
                continue
            draft = array("i")
            lookup = self._limits.lookup_tokens
            if sequence.computed + count == length and not sequence.unread and drafts.may_draft(job, lookup):
                draft = drafts.propose(sequence, lookup, longest - count)
            spare -= count + len(draft) - 1
            advances.append(_Advance(sequence, count, draft))
        return advances

    def _append(self, sequence: Sequence, count: int, draft: array[int], step: Step) -> None:
        job, start = sequence.job, sequence.computed
        sequence.computed = end = start + count
        drawing = [sequence]
        if not job.forked and end == job.prompt_len:
            job.forked = True
            drawing = job.sequences
            for sibling in drawing[1:]:
                self.cache.fork(sequence, sibling)
        drawing = [each for each in drawing if end == len(each.tokens) + each.unread]

        if drawing and count == 1 and start >= job.prompt_len and not draft:
            step.decodes.append(sequence)
        else:
            draws = [(each, count - 1) for each in drawing]
            draws += [(guess, count + index) for index, guess in enumerate(drafts.guesses(sequence, draft))]
            step.chunks.append(Chunk(sequence, start, sequence.tokens[start:end] + draft, draws))
            self.cache.publish(sequence, end)
            self.drafted_tokens += len(draft)

        for each in drawing:
            each.unread += 1
        if drawing:
            job.awaits_host = job.beams or bool(draft)
            if job.width == 1 and not drafts.may_draft(job, self._limits.lookup_tokens):
                job.solo = sequence

    def _admit(self, step: Step) -> None:
        source_tokens = 0
        for job in self.waiting[: len(self.waiting) if self._free_rows else 0]:
            if not self._can_start(job):
                continue
            reusable = self.cache.reusable(job)
            source_tokens += 0 if reusable.source else job.source_len
            claim = self._claim(job, reusable)
            if claim is None or not self._fits_step(job, reusable):
                return
            if step.encoded and source_tokens > self._limits.tokens:
                return
            self._start(job, claim, reusable, step)

    def _can_start(self, job: Job) -> bool:
        return not any(sequence.unread for sequence in job.sequences) and self._ready(job)

    def _claim(self, job: Job, reusable: Reusable) -> int | None:
        """The pages to set aside for the job, or None if the cache or the batch has no room for it."""
        pool = self.cache.pool
        length = max(len(sequence.tokens) for sequence in job.sequences)
        in_use = sum(pool.holders(page) > 0 for page in reusable.prefix + reusable.source)
        claim = self.cache.most_pages(job, min(length + self._reserve_tokens, job.max_len - 1)) - in_use
        at_once = self.cache.most_pages(job, length) - in_use
        fits = job.width <= len(self._free_rows) and at_once <= pool.free and self._claimed_pages + claim <= pool.total
        return max(claim, 0) if fits else None

    def _fits_step(self, job: Job, reusable: Reusable) -> bool:
        if self._limits.chunked_prefill or not self.running:
            return job.width <= self._spare_tokens
        uncomputed = len(job.sequences[0].tokens) - len(reusable.prefix) * self.cache.page_size
        return job.width - 1 + uncomputed <= self._spare_tokens

    def _start(self, job: Job, claim: int, reusable: Reusable, step: Step) -> None:
        del self.waiting[bisect_left(self.waiting, job.order, key=_order)]
        job.rows = [self._free_rows.pop() for _ in range(job.width)]
        for sequence, row in zip(job.sequences, job.rows, strict=False):
            sequence.row = row
        job.forked = len(job.sequences) == 1
        job.claimed_pages = claim
        self._claimed_pages += claim
        self._spare_tokens -= job.width
        self.cache.admit(job, reusable, step)
        if job.cached_tokens is None:
            job.cached_tokens = max(0, job.sequences[0].computed - job.virtual_len)
            if reusable.source:
                job.cached_tokens = len(job.request.source or ())
            self.cached_tokens += job.cached_tokens
        insort(self.running, job, key=_order)
        # `_claim` saw that its pages are free, so this preempts nothing that the step already holds.
        self._advance(job, step)

    def _yield_to_priority(self) -> None:
        if not self.waiting:
            return
        first = self.waiting[0]
        while self.running and first.order[0] < self.running[-1].order[0] and self._can_start(first):
            if self._claim(first, self.cache.reusable(first)) is not None:
                return
            self._preempt_last()

    def _preempt_last(self) -> Job:
        job = self.running.pop()
        self._vacate(job)
        self.add(job)
        self.preemptions += 1
        return job

    def _vacate(self, job: Job) -> None:
        for sequence in job.sequences:
            self.retire(sequence)
            sequence.row = PADDING_ROW
        self.cache.release_source(job)
        self._free_rows += job.rows
        self._claimed_pages -= job.claimed_pages
        job.rows, job.claimed_pages, job.solo = [], 0, None
