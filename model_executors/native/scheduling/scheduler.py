"""In-flight batching: admission, chunked prefill mixed with decode, and preemption by recompute."""

from __future__ import annotations

import time
from array import array
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from model_executors.native.cache.cache_map import CacheMap, Hit
from model_executors.native.kernels.batch import PADDING_ROW
from model_executors.native.scheduling.claims import Claims
from model_executors.native.scheduling.job import Drafting, Job, Sequence
from model_executors.native.scheduling.pacing import Pacer
from model_executors.native.scheduling.step import PENDING, Chunk, Step
from model_executors.native.scheduling.tenants import Tenants, by_order
from model_executors.native.speculation.guesses import callers_draft, follows_callers_draft, guesses

# The longest chunk of a prompt that is scored: all requests wait while its logits are made and read.
_SCORED_CHUNK = 256
# The most tokens that the cache's groups may lose of a prefix hit, beyond those that a drafter asks to see.
_RECOMPUTED_FOR_DRAFTS = 256


@dataclass(frozen=True)
class StepLimits:
    rows: int
    tokens: int
    chunked_prefill: bool = True


class Speculation(Protocol):
    """Sets `Job.drafting` for the jobs that a drafter follows. `load` is the scheduler's."""

    def reusable(self, job: Job, tokens: int, load: int) -> int:
        """How much of a prefix hit the job should take."""

    def admit(self, job: Job, load: int) -> None: ...

    def release(self, job: Job) -> None: ...


class _Advance(NamedTuple):
    sequence: Sequence
    tokens: int
    draft: array[int]


class Scheduler:
    """Both queues are in order of priority, then arrival. `ready` says whether a waiting job could start."""

    def __init__(
        self,
        cache: CacheMap,
        limits: StepLimits,
        ready: Callable[[Job], bool],
        speculation: Speculation | None = None,
        pacer: Pacer | None = None,
    ) -> None:
        self.cache = cache
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self.preemptions = self.cached_tokens = self.drafted_tokens = 0
        self._limits = limits
        self._ready = ready
        self._speculation = speculation
        self._pacer = pacer
        self._tenants = Tenants(limits.rows, cache.pool.total)
        self._free_rows = list(range(limits.rows, PADDING_ROW, -1))
        self._claims = Claims(cache, limits.tokens)
        # What the step being planned can take beyond one token for each row in use.
        self._spare_tokens = 0
        # Drafts may not use this many of the spare tokens, or a full batch would keep every prompt waiting.
        self._kept_for_prompts = 0

    @property
    def load(self) -> int:
        """How many sequences share a step, or will once they are admitted."""
        return self._limits.rows - len(self._free_rows) + len(self.waiting)

    def add(self, job: Job) -> None:
        if self._pacer:
            job.queued_time = self._pacer.clock()
        insort(self.waiting, job, key=by_order)
        self._tenants.enqueue(job)

    def remove(self, job: Job) -> None:
        queue = self.running if job.rows else self.waiting
        del queue[bisect_left(queue, job.order, key=by_order)]
        if not job.rows:
            self._tenants.dequeue(job)
        self._vacate(job)

    def retire(self, sequence: Sequence) -> None:
        """Free one sequence's pages, leaving its tokens for reuse."""
        self.cache.retire(sequence)

    def accept_draft(self, sequence: Sequence) -> None:
        """Count one more draft token as computed. Recurrent states leave drafts out, so there it is computed again."""
        # A sequence that was preempted meanwhile has no pages, and starts again from nothing.
        # A pending chunk has been scheduled to compute it again.
        if sequence.computed and (sequence.unread or not self.cache.states):
            sequence.computed += 1

    def schedule(self) -> Step:
        self._claims.take_back_slack()
        self._yield_to_priority()
        self._yield_to_tenant()
        step = Step()
        self._spare_tokens = self._limits.tokens - self._limits.rows + len(self._free_rows)
        self._kept_for_prompts = self._spare_tokens // 2
        if self._pacer:
            reading = sum([len(job.rows) for job in self.running if job.solo is None and job.reads_prompt])
            decoding, pool = self._limits.rows - len(self._free_rows) - reading, self.cache.pool
            self._pacer.begin(decoding, reading, pool.total - pool.free, self.waiting)
        preemptions, page_size, decode = self.preemptions, self.cache.page_size, step.decodes.append
        # Preemption pops jobs from the end of the list while it is walked, which skips them as it should.
        for job in self.running:
            # The fast path: one more token, mostly in a page that the sequence already has.
            sequence = job.solo
            if sequence is not None and (sequence.computed % page_size or self._turn_page(sequence, step)):
                if sequence.computed + 1 < job.max_len:
                    sequence.computed += 1
                    sequence.unread += 1
                    decode(sequence)
            elif not (job.awaits_host or (job.beams and self._advance_beams(job, step))):
                self._advance(job, step)
        if self.preemptions == preemptions:
            self._admit(step)
        step.transfers = self.cache.pool.transfers()
        return step

    def _turn_page(self, sequence: Sequence, step: Step) -> bool:
        """Get the page for a sequence's next token, unless it has no next token or that may take a preemption."""
        cache = self.cache
        if cache.pool.free < cache.page_blocks or sequence.computed + 1 >= sequence.job.max_len:
            return False
        cache.trim(sequence)
        cache.grow(sequence, 1, step)
        return True

    def _advance_beams(self, job: Job, step: Step) -> bool:
        """The fast path for beams: the step before decoded them all, each into a page of its own that has room."""
        first = job.sequences[0]
        if not (first.unread and job.prompt_len < first.computed < job.max_len - 1):
            return False
        if not first.computed % self.cache.page_size:
            return False
        for beam in job.sequences:
            beam.computed += 1
            beam.unread += 1
        step.decodes += job.sequences
        return True

    def _advance(self, job: Job, step: Step) -> None:
        """The general path: add the job's next chunks and drafts to the step, and preempt others for their pages."""
        if job.awaited_transfer:
            if not self.cache.pool.has_arrived(job.awaited_transfer):
                return
            job.awaited_transfer = 0
        drafting = job.drafting
        if drafting and job.sequences[0].unread and (self._append_pending(job, drafting, step) or drafting.checking):
            return
        cache, most = self.cache, _SCORED_CHUNK if job.scores_prompt else self._limits.tokens
        spare, pacer = self._spare_tokens, self._pacer if self._pacer and job.reads_prompt else None
        if pacer:
            spare = max(0, pacer.room(job.sequences[0].computed, 1 + spare) - 1)
            most = min(most, 1 + spare)
        if self._tenants.several and self._limits.chunked_prefill and self._tenants.others_wait(job):
            # One long prompt must not keep another tenant's out of every step until it has been read.
            most = min(most, 1 + spare // 2)
        if sliding := cache.has_windows:
            for sequence in job.sequences:
                cache.trim(sequence)
        # Slack is what a chunk holds beyond its sliding window, for one step. It is never worth a preemption: where
        # there is no room for it, the chunks get shorter.
        while True:
            advances, missing, slack = self._plan(job, most), 0, 0
            for sequence, count, _ in advances:
                missing += cache.missing(sequence, count)
                if sliding and count > 1:
                    slack += cache.slack(sequence.computed, sequence.computed + count)
            if not slack or most == 1 or (missing <= cache.pool.free and self._borrow(job, advances, slack)):
                break
            most = max(1, min(most, max(advance.tokens for advance in advances)) // 2)
        while missing > cache.pool.free:
            if self._preempt_last() is job:
                return
        for advance in advances:
            sequence, count, draft = advance
            if draft and not self._room_for_draft(sequence, count, len(draft)):
                del draft[:]
            self._spare_tokens -= count + len(draft) - 1
            if pacer:
                pacer.spend(sequence.computed, count)
            cache.grow(sequence, count + len(draft), step)
            self._append(sequence, count, draft, step)

    def _append_pending(self, job: Job, drafting: Drafting, step: Step) -> bool:
        """Schedule a round of drafts before the last one has been read, with room for all of those to be accepted."""
        cache, (sequence,) = self.cache, job.sequences
        behind, start = drafting.checking, sequence.computed
        replayed = behind if cache.states else 0
        spare = self._spare_tokens - replayed
        room = min(spare, max(0, spare - self._kept_for_prompts))
        drafts = min(drafting.ready, job.max_len - 2 - start - behind, room)
        cache.trim(sequence)
        if drafts < 0 or not behind + drafts or not self._room_for_draft(sequence, 1, behind + drafts):
            return False
        self._spare_tokens -= replayed + drafts
        cache.grow(sequence, 1 + behind + drafts, step)
        step.chunks.append(
            Chunk(sequence, start, array("i", range(PENDING, PENDING - 1 - replayed - drafts, -1)), [], drafts)
        )
        sequence.computed += 1
        sequence.unread += 1
        drafting.checking = drafts
        return True

    def _room_for_draft(self, sequence: Sequence, count: int, drafts: int) -> bool:
        cache = self.cache
        if cache.missing(sequence, count + drafts) > cache.pool.free:
            return False
        start, end = sequence.computed, sequence.computed + count
        slack = cache.slack(start, end + drafts) - cache.slack(start, end)
        return not slack or self._claims.borrow(sequence.job, slack)

    def _borrow(self, job: Job, advances: list[_Advance], slack: int) -> bool:
        """Find room for a step's slack: in what the job has claimed for later chunks, then in what none has claimed."""
        blocks = self.cache.sequence_blocks
        for sequence, count, _ in advances:
            slack -= max(0, blocks(len(sequence.tokens)) - blocks(sequence.computed + count))
        return self._claims.borrow(job, slack)

    def _plan(self, job: Job, most: int) -> list[_Advance]:
        """How far each sequence goes in this step, by at most `most` tokens."""
        sequences = job.sequences if job.forked else job.sequences[:1]
        # After a preemption, beams catch up to their last token and then draw together.
        held_back = job.beams and job.forked and any(s.computed + 1 < len(s.tokens) for s in sequences)
        spare, advances, states = self._spare_tokens, [], self.cache.states
        for sequence in sequences:
            length = len(sequence.tokens) + sequence.unread
            goal = length - held_back if job.forked else job.prompt_len
            longest = min(1 + spare, most)
            count = min(goal - sequence.computed, longest)
            if count <= 0 or length >= job.max_len:
                continue
            if states and count > 1:
                count = states.chunk_limit(sequence, count)
            if job.spans:
                # This leaves the step no spare tokens, so only one chunk passes its limit.
                count = job.spans.chunk_end(sequence.computed + count) - sequence.computed
                longest = max(longest, count)
            draft = array("i")
            if sequence.computed + count == length and not sequence.unread:
                room = longest - count
                if job.drafting:
                    room = min(room, max(0, spare - self._kept_for_prompts), job.max_len - length - 1)
                    draft = job.drafting.tokens[:room]
                elif job.draft and follows_callers_draft(sequence):
                    draft = callers_draft(sequence, states.draft_limit(sequence, room) if states else room)
            spare -= count + len(draft) - 1
            advances.append(_Advance(sequence, count, draft))
        return advances

    def _append(self, sequence: Sequence, count: int, draft: array[int], step: Step) -> None:
        """Put the tokens into the step. At the prompt's end, the job's other sequences fork from the first."""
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
            chunk = Chunk(sequence, start, sequence.tokens[start:end] + draft, [(each, count - 1) for each in drawing])
            if draft and job.drafting:
                chunk = chunk._replace(draws=[], drafts=len(draft))
            elif draft:
                chunk.draws.extend((guess, count + index) for index, guess in enumerate(guesses(sequence, draft)))
                self.drafted_tokens += len(draft)
                job.drafted_tokens += len(draft)
            step.chunks.append(chunk)
            self.cache.publish(sequence, end)

        for each in drawing:
            each.unread += 1
        if job.drafting:
            job.drafting.checking = len(draft)
        elif drawing:
            job.awaits_host = bool(draft)
            if job.width == 1 and not (job.draft and follows_callers_draft(sequence)):
                job.solo = sequence

    def _admit(self, step: Step) -> None:
        source_tokens = 0
        for job in self._tenants.in_turn() if self._free_rows else ():
            if not self._can_start(job):
                continue
            hit = self._find(job)
            if self.cache.states and self.cache.states.is_coming(job, hit.tokens, hit.paged_tokens):
                continue
            source_tokens += 0 if hit.source else job.source_len
            claim = self._claim(job, hit)
            if claim is None or not self._fits_step(job, hit):
                return
            if step.encoded and source_tokens > self._limits.tokens:
                return
            self._start(job, claim, hit, step)

    def _find(self, job: Job) -> Hit:
        hit = self.cache.find(job)
        if self._speculation and (most := self._speculation.reusable(job, hit.tokens, self.load)) < hit.tokens:
            shorter = self.cache.find(job, most)
            # A recurrent state may have no snapshot near there.
            return shorter if most - shorter.tokens <= _RECOMPUTED_FOR_DRAFTS else hit
        return hit

    def _can_start(self, job: Job) -> bool:
        return not any(sequence.unread for sequence in job.sequences) and self._ready(job)

    def _claim(self, job: Job, hit: Hit) -> int | None:
        """The blocks to set aside for the job, or None if the cache or the batch has no room for it."""
        return None if job.width > len(self._free_rows) else self._claims.available(job, hit, alone=not self.running)

    def _fits_step(self, job: Job, hit: Hit) -> bool:
        if self._pacer and not self._pacer.room(hit.tokens, 1):
            return False
        if self._limits.chunked_prefill or not self.running:
            return job.width <= self._spare_tokens
        uncomputed = len(job.sequences[0].tokens) - hit.tokens
        return job.width - 1 + uncomputed <= self._spare_tokens

    def _start(self, job: Job, claim: int, hit: Hit, step: Step) -> None:
        del self.waiting[bisect_left(self.waiting, job.order, key=by_order)]
        job.rows = [self._free_rows.pop() for _ in range(job.width)]
        for sequence, row in zip(job.sequences, job.rows, strict=False):
            sequence.row = row
        job.forked = len(job.sequences) == 1
        self._claims.grant(job, claim)
        job.start_time = job.start_time or time.monotonic()
        self._tenants.start(job)
        self._spare_tokens -= job.width
        self.cache.admit(job, hit, step)
        if job.cached_tokens is None:
            job.cached_tokens = max(0, job.sequences[0].computed - job.virtual_len)
            if hit.source:
                job.cached_tokens = len(job.request.source or ())
            self.cached_tokens += job.cached_tokens
        insort(self.running, job, key=by_order)
        if self._speculation:
            self._speculation.admit(job, self.load)
        # `_claim` saw that its pages are free, so this preempts nothing that the step already holds.
        self._advance(job, step)

    def _yield_to_priority(self) -> None:
        if not self.waiting:
            return
        first = self.waiting[0]
        while self.running and first.order[0] < self.running[-1].order[0] and self._can_start(first):
            if self._claim(first, self._find(first)) is not None:
                return
            self._preempt_last()

    def _yield_to_tenant(self) -> None:
        if not (self.waiting and self._tenants.several):
            return
        job = self._tenants.neediest(self.waiting[0].decoding.priority)
        while self._can_start(job) and self._claim(job, hit := self._find(job)) is None:
            if (other := self._tenants.giving_way(job, self._claims.wanted(job, hit), self.running)) is None:
                return
            self._preempt(other)
            self._tenants.put_first(job)

    def _preempt_last(self) -> Job:
        return self._preempt(self.running[-1])

    def _preempt(self, job: Job) -> Job:
        del self.running[bisect_left(self.running, job.order, key=by_order)]
        self._vacate(job)
        self.add(job)
        self.preemptions += 1
        return job

    def _vacate(self, job: Job) -> None:
        if self._speculation and job.drafting:
            self._speculation.release(job)
        self.cache.vacate(job)
        self._tenants.vacate(job)
        for sequence in job.sequences:
            sequence.row = PADDING_ROW
        self._free_rows += job.rows
        self._claims.release(job)
        job.rows, job.solo = [], None
