"""Takes drawn tokens into their sequences, ends what has finished, and writes the outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from model_executors.guides.guide import Guide
from model_executors.logit_files import write_logits
from model_executors.native.kernels.draw import NOT_FINITE, NOTHING_ALLOWED
from model_executors.native.sampling import stops
from model_executors.native.sampling.beams import BeamDraws, BeamSearch
from model_executors.native.sampling.sampler import OUT_OF_MEMORY, Draws, LaunchedDraws
from model_executors.native.scheduling.job import Job, Sequence, TokenScores
from model_executors.native.scheduling.scheduler import Scheduler
from model_executors.protocol import Details, FinishReason, Output
from service_core.errors import FailedPrecondition, InvalidArgument, ServiceError
from service_core.failure import Failure

_DRAW_ERRORS = {
    NOT_FINITE: FailedPrecondition(
        "NON_FINITE_LOGITS",
        "The logits are NaN or infinite. If the model is float16 it has overflowed: build it as bfloat16.",
    ),
    NOTHING_ALLOWED: InvalidArgument(
        "NO_TOKEN_ALLOWED",
        "The request's bans, min_tokens, processors and guide together leave no token to generate. Loosen one.",
    ),
}


class Recorder:
    """`on_end` hears of each job once, after the scheduler has let go of it."""

    def __init__(self, scheduler: Scheduler, on_end: Callable[[Job], None]) -> None:
        self.outputs: list[Output] = []
        self.accepted_tokens = 0
        self.searches: dict[Job, BeamSearch] = {}
        # Sequences whose guides have yet to be told of their last token.
        self.guided: list[Sequence] = []
        self._scheduler = scheduler
        self._on_end = on_end

    def record(self, launched: LaunchedDraws) -> None:
        for draws in launched.groups:
            self._record_tokens(draws)
        if launched.beams:
            self._record_beams(launched.candidates, launched.beams)

    def interrupt(self, job: Job, reason: FinishReason, index: int | None = None) -> None:
        with self.failing_alone(job):
            if job.beams:
                self.searches[job].interrupt(reason)
                self._end_search(job)
                return
            for sequence in job.sequences[:]:
                if index is None or index == sequence.index:
                    self._end_sequence(sequence, reason, 0)

    def conclude(self, sequence: Sequence, guide: Guide) -> None:
        """End a sequence whose guide has failed or is complete, or that had reached its length meanwhile."""
        with self.failing_alone(sequence.job):
            if guide.error:
                raise guide.error
            self._end_sequence(sequence, "end" if guide.complete else "length", 0)

    @contextmanager
    def failing_alone(self, job: Job) -> Iterator[None]:
        """For work that can fail for the job's own reasons, such as writing its logits."""
        try:
            yield
        except ServiceError as error:
            self.fail(job, error)
        except (torch.OutOfMemoryError, MemoryError):
            self.fail(job, OUT_OF_MEMORY)

    def fail(self, job: Job, error: ServiceError) -> None:
        self.outputs.append(Output(job.request.id, 0, [], None, True, Details(failure=Failure.of(error))))
        self._end_job(job)

    def _record_tokens(self, draws: Draws) -> None:
        emit, errors = self.outputs.append, draws.errors
        for row, (sequence, token) in enumerate(zip(draws.sequences, draws.tokens[:, 0].tolist(), strict=True)):
            if sequence.guess_of is None:
                sequence.unread -= 1
            elif self._confirm(sequence, sequence.guess_of):
                sequence = sequence.guess_of
            else:
                continue
            job, tokens = sequence.job, sequence.tokens
            job.awaits_host = False
            if sequence.ended:
                continue
            if token < 0 or row in errors:
                self.fail(job, errors.get(row) or _DRAW_ERRORS[token])
            elif len(tokens) + 1 >= job.max_len or token in job.decoding.end_ids or not job.sends_at_once:
                with self.failing_alone(job):
                    self._take(sequence, token, draws.scores.of(row, 0, token) if job.scores_tokens else None)
            # The fast path: a token in the middle of the output.
            else:
                tokens.append(token)
                sequence.sent += 1
                emit(output := Output(job.request.id, sequence.index, [token]))
                if job.guided:
                    self.guided.append(sequence)
                if job.scores_tokens:
                    entry = draws.scores.logprob(row, 0, token)
                    sequence.logprob += entry.logprob
                    output.details = Details(logprobs=[entry])

    def _confirm(self, guess: Sequence, sequence: Sequence) -> bool:
        """Whether the draws so far have given the guess's draft tokens."""
        if sequence.ended or guess.tokens != sequence.tokens:
            return False
        self.accepted_tokens += 1
        sequence.job.accepted_tokens += 1
        self._scheduler.accept_draft(sequence)
        return True

    def _take(self, sequence: Sequence, token: int, scores: TokenScores | None) -> None:
        end = stops.ending(sequence, token)
        stops.append(sequence, token)
        if scores is not None:
            sequence.scores.append(scores)
        if sequence.guide is not None and not (end and end.dropped):
            self.guided.append(sequence)
            # Whether its length cut it short is for the guide to say.
            if end is not None:
                return
        if end is not None:
            self._end_sequence(sequence, *end)
        elif (decided := len(sequence.tokens) - stops.undecided(sequence)) > sequence.sent:
            self._send(sequence, decided)

    def _record_beams(self, candidates: list[Draws], beams: list[BeamDraws]) -> None:
        places = {beam: (draws, row) for draws in candidates for row, beam in enumerate(draws.sequences)}

        def scores_of(beam: Sequence, rank: int, token: int) -> TokenScores:
            draws, row = places[beam]
            return draws.scores.of(row, rank, token)

        for beam, (draws, row) in places.items():
            beam.unread -= 1
            if row in draws.errors and not beam.ended and beam.logprob > -np.inf:
                self.fail(beam.job, draws.errors[row])
        for group in beams:
            for job, chosen in zip(group.jobs, group.rows(), strict=True):
                if (search := self.searches.get(job)) is None:
                    continue
                if chosen is None or chosen.overflowed:
                    self.fail(job, OUT_OF_MEMORY if chosen is None else _DRAW_ERRORS[NOT_FINITE])
                    continue
                with self.failing_alone(job):
                    if not search.advance(chosen, scores_of, self._scheduler.cache):
                        self._end_search(job)

    def _end_search(self, job: Job) -> None:
        hypotheses = self.searches[job].best()
        if not hypotheses:
            self.fail(job, _DRAW_ERRORS[NOTHING_ALLOWED])
            return
        for index, (score, sequence, reason, dropped) in enumerate(hypotheses):
            sequence.index, logprob = index, sequence.logprob
            details = self._send_last(sequence, reason, dropped)
            details.score, details.cumulative_logprob = score, logprob
        self.outputs[-1].final = True
        self._end_job(job)

    def _end_sequence(self, sequence: Sequence, reason: FinishReason, dropped: int) -> None:
        job = sequence.job
        details = self._send_last(sequence, reason, dropped)
        if job.decoding.logprobs is not None:
            details.cumulative_logprob = sequence.logprob
        sequence.ended = True
        self._scheduler.retire(sequence)
        job.sequences.remove(sequence)
        if not job.sequences:
            self.outputs[-1].final = True
            self._end_job(job)

    def _end_job(self, job: Job) -> None:
        for sequence in job.sequences:
            sequence.ended = True
        self._scheduler.remove(job)
        # A job and its sequences refer to each other; parting them frees both without the collector.
        job.sequences = []
        self.searches.pop(job, None)
        self._on_end(job)

    def _send_last(self, sequence: Sequence, reason: FinishReason, dropped: int) -> Details:
        output = self._send(sequence, len(sequence.tokens) - dropped)
        output.finish_reason = reason
        output.details = details = output.details or Details()
        details.cached_tokens = sequence.job.cached_tokens or 0
        details.drafted_tokens, details.accepted_tokens = sequence.job.drafted_tokens, sequence.job.accepted_tokens
        details.start_time = sequence.job.start_time
        return details

    def _send(self, sequence: Sequence, end: int) -> Output:
        """Output the tokens up to `end` that have not been sent."""
        job, tokens = sequence.job, sequence.tokens[sequence.sent : end].tolist()
        sequence.sent = end
        output = Output(job.request.id, sequence.index, tokens)
        if job.scores_tokens and tokens:
            scores, sequence.scores = sequence.scores[: len(tokens)], sequence.scores[len(tokens) :]
            output.details = details = Details(logprobs=[each.logprob for each in scores if each.logprob])
            sequence.logprob += sum(each.logprob for each in details.logprobs)
            if rows := [each.logits for each in scores if each.logits is not None]:
                details.generation_logits = write_logits(np.stack(rows))
        self.outputs.append(output)
        return output
