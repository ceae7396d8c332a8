"""Fits a drafter into the step loop.

device   forward N checks drafts | draws N | count the accepted, draft again | forward N+1 ...

Step N+1 is launched before N has been read, so its tokens and positions come from the device. By the time that its
draws are launched, the host has read N's tokens and drafts, and penalties, bans and grammars see them all.
"""

import time
from array import array
from collections import Counter
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from model_executors.native.kernels.transfer import download, upload
from model_executors.native.runner.model_runner import Forward, Runner
from model_executors.native.sampling.sampler import LaunchedDraws
from model_executors.native.scheduling.job import Drafting, Job, Sequence
from model_executors.native.scheduling.step import Chunk, Step
from model_executors.native.speculation.drafter import Drafter, Round, Run
from model_executors.native.speculation.guesses import follows_callers_draft, guesses, may_draft
from model_executors.native.speculation.tuner import Tuner, Work

# A sequence whose drafts have stopped paying is followed for this many more steps, in case that was a passing load.
_PATIENCE_STEPS = 4
# Running sequences can take up drafts in every so many steps. Asking each of them in every step would slow a batch.
_JOINING_PERIOD = 16
# So few find out whether drafts pay as soon as a whole batch would, and lose less if they do not.
_TRIAL_SEQUENCES = 8
_NO_DRAFT = -1


@dataclass(slots=True)
class _Launched:
    work: Work | None
    # Each job that checks drafts, how many it paid for, and its accepted tokens before.
    checks: list[tuple[Job, int, int]]
    # Who gets how many of each row of `proposals`.
    takers: list[tuple[Drafting, int]]
    proposals: Tensor | None = None


class Speculator:
    """Without a tuner, every sequence that may draft gets the most drafts."""

    def __init__(self, drafter: Drafter, runner: Runner, tuner: Tuner | None) -> None:
        self.drafted_tokens = 0
        assert runner.rounds
        self._drafter, self._rounds, self._tuner = drafter, runner.rounds, tuner
        self._device = runner.model.device
        self._followed: dict[Job, Sequence] = {}
        # How many of them each adapter has.
        self._followers: Counter[str] = Counter()
        self._runs: list[Run] = []
        self._checks: list[tuple[Job, int, int]] = []
        self._unread: _Launched | None = None
        self._read_time = 0.0
        self._steps = 0

    def reusable(self, job: Job, tokens: int, load: int) -> int:
        sequence = job.sequences[0]
        return self._drafter.reusable(sequence, tokens) if tokens and self._wants(sequence, tokens, load) else tokens

    def admit(self, job: Job, load: int) -> None:
        self._begin(job.sequences[0], job.sequences[0].computed, load)

    def release(self, job: Job) -> None:
        self._drafter.release(self._followed.pop(job))
        self._followers[adapter := _adapter(job)] -= 1
        if not self._followers[adapter]:
            del self._followers[adapter]
        job.drafting = None

    def with_guesses(self, step: Step, forward: Forward, load: int) -> Forward:
        """Adds the draws after drafts. Call it once the step before has been read."""
        self._steps += 1
        joining = self._steps % _JOINING_PERIOD == 0 and not (self._tuner and self._tuner.saturated(load))
        if not (self._followed or joining):
            return forward
        for place, sequence in enumerate(step.decodes):
            position = len(sequence.tokens) - 1
            if not sequence.ended and (sequence.job.drafting or (joining and self._begin(sequence, position, load))):
                self._runs.append(Run(sequence, place - position, position + 1, array("i")))
        draws = []
        for chunk, first in forward.chunks:
            sequence = chunk.sequence
            if sequence.ended or not sequence.job.drafting:
                continue
            run = Run(sequence, first - chunk.start, chunk.start + len(chunk.tokens), array("i"))
            if chunk.drafts is not None:
                run = self._checked(chunk, first)
                drawing = [sequence, *guesses(sequence, run.drafts)]
                draws += [(each, run.offset + len(each.tokens) - 1) for each in drawing]
            self._runs.append(run)
        return replace(forward, draws=forward.draws + draws) if draws else forward

    def launch(self, step: Step, forward: Forward, draws: LaunchedDraws, load: int) -> None:
        """Launch the drafter behind the step's draws."""
        self._unread = launched = _Launched(None, self._checks, [])
        runs, self._runs, self._checks = self._runs, [], []
        proposed = self._draft(runs, forward, draws, load, launched) if runs else 0
        if step.decodes or runs:
            rounds = [chunk.drafts for chunk in step.chunks if chunk.drafts is not None]
            if len(rounds) == len(step.chunks):
                launched.work = Work(load, len(step.decodes) + len(rounds), sum(rounds), proposed, bool(self._followed))

    def read(self) -> None:
        """Once the launched draws have been recorded."""
        if (launched := self._unread) is None:
            return
        self._unread, now = None, time.perf_counter()
        if launched.proposals is not None:
            for (drafting, count), row in zip(launched.takers, launched.proposals.tolist(), strict=True):
                drafting.tokens = array("i", takewhile(lambda token: token >= 0, row[:count]))
                drafting.missed = not drafting.tokens if count else drafting.missed
        if self._tuner:
            for job, drafts, before in launched.checks:
                if job.sequences:
                    self._tuner.count(_adapter(job), drafts, job.accepted_tokens - before)
            self._tuner.end_step(launched.work, now - self._read_time)
        self._read_time = now

    def _checked(self, chunk: Chunk, first: int) -> Run:
        sequence, job = chunk.sequence, chunk.sequence.job
        assert job.drafting and chunk.drafts is not None
        last = len(sequence.tokens) - 1
        drafts = job.drafting.tokens[: chunk.drafts]
        if guide := sequence.guide:
            del drafts[len(guide.ahead) if guide.ready else 0 :]
        if chunk.drafts:
            self._checks.append((job, chunk.drafts, job.accepted_tokens))
        job.drafted_tokens += len(drafts)
        self.drafted_tokens += len(drafts)
        start = last if chunk.pending and not self._rounds.replays else chunk.start
        return Run(sequence, first - start, last + 1 + len(drafts), drafts)

    def _draft(self, runs: list[Run], forward: Forward, draws: LaunchedDraws, load: int, launched: _Launched) -> int:
        """Returns how many drafts it proposes for each sequence."""
        groups = [(group.sequences, group.drawn) for group in draws.groups if group.drawn is not None]
        places = {sequence: place for place, sequence in enumerate(each for group, _ in groups for each in group)}
        lengths = {run.sequence: self._length(run.sequence.job, load) for run in runs}
        count = max((length for sequence, length in lengths.items() if sequence in places), default=0)
        if count and self._tuner and self._tuner.wants_plain_step(load):
            count = 0
        drawing, others = [], []
        for run in runs:
            sequence, job = run.sequence, run.sequence.job
            assert job.drafting
            job.drafting.idle_steps = 0 if lengths[sequence] else job.drafting.idle_steps + 1
            if job.drafting.idle_steps > _PATIENCE_STEPS or not self._drafter.reserve(run, count):
                self._give_up(job)
            elif sequence in places:
                drawing.append(run)
                launched.takers.append((job.drafting, own := min(count, lengths[sequence])))
                job.drafting.ready = 0 if job.drafting.missed else own
            else:
                others.append(run)
                if run.end >= len(sequence.tokens):
                    # Its draw is late or has failed, so the device holds nothing that a next round could start from.
                    job.drafting.tokens = array("i")
                    job.pause()
        if not (drawing or others):
            return 0
        try:
            drawn, accepted = self._accept(drawing, [tokens for _, tokens in groups], places)
            proposals = self._drafter.propose(Round(drawing, others, forward.hidden, drawn, accepted), count)
            if drawing:
                self._rounds.keep([run.sequence.row for run in drawing], drawn, accepted, proposals)
                launched.proposals = download(proposals)
                draws.mark_done()
        except torch.OutOfMemoryError:
            # Drafts only save time, so no request fails for them.
            for run in drawing + others:
                self._give_up(run.sequence.job)
            return 0
        return count

    def _give_up(self, job: Job) -> None:
        """How far a round has brought it, the host learns only from its draws."""
        if job.drafting and job.drafting.checking:
            job.pause()
        self.release(job)

    def _accept(self, runs: list[Run], tokens: list[Tensor], places: dict[Sequence, int]) -> tuple[Tensor, Tensor]:
        """`Round.drawn` and `Round.accepted`. A sequence's guesses draw right after it."""
        width = 1 + max((len(run.drafts) for run in runs), default=0)
        table = np.full((2, len(runs), width), _NO_DRAFT, np.int64)
        for run, own_places, drafts in zip(runs, table[0], table[1], strict=True):
            own_places[:] = places[run.sequence] + np.arange(width).clip(max=len(run.drafts))
            drafts[: len(run.drafts)] = run.drafts
        # A draw that failed ends its request once it is read. If it ran out of memory, it has no place at all.
        table[0] = table[0].clip(max=len(places) - 1)
        at, drafted = upload(table, self._device)
        drawn = torch.cat(tokens).take(at).clamp_(min=0) if runs else at
        return drawn, (drawn == drafted).cumprod(1).sum(1)

    def _begin(self, sequence: Sequence, position: int, load: int) -> bool:
        if not (self._wants(sequence, position, load) and self._drafter.begin(sequence, position)):
            return False
        job = sequence.job
        self._followed[job] = sequence
        self._followers[_adapter(job)] += 1
        job.drafting, job.solo = Drafting(), None
        return True

    def _wants(self, sequence: Sequence, position: int, load: int) -> bool:
        job, known = sequence.job, len(sequence.tokens)
        if not self._length(job, load) or known + 2 >= job.max_len:
            return False
        if self._tuner and not self._tuner.repays_prompt(known - position, job.max_len - known):
            return False
        adapter = _adapter(job)
        if self._tuner and self._followers[adapter] >= _TRIAL_SEQUENCES and self._tuner.is_on_trial(adapter):
            return False
        return may_draft(job) and not follows_callers_draft(sequence)

    def _length(self, job: Job, load: int) -> int:
        return self._tuner.length(_adapter(job), load) if self._tuner else self._drafter.most_tokens


def _adapter(job: Job) -> str:
    lora, table = job.request.lora, job.request.prompt_table
    return (lora.digest if lora else "") + (table.file.digest if table else "")
