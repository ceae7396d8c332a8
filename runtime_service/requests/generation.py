"""One request from arrival to its summary, which it sends exactly once."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from model_executors.protocol import Details, FinishReason, Output
from runtime_service.requests.admission import Admission, Admitted
from runtime_service.requests.costs import DELTA_BYTES, AnswerLimit
from runtime_service.requests.inputs import Request
from runtime_service.requests.outbox import Outbox
from runtime_service.requests.outputs import Delta, Summary
from runtime_service.requests.recordings import add_heard, cut_segments
from runtime_service.requests.sequence import Sequence
from runtime_service.requests.usage import Usage, report
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.rpc.caller import caller

log = logging.getLogger(__name__)

_MAX_ERROR_CHARACTERS = 4096


class Generation:
    def __init__(
        self,
        request_id: int,
        call_id: str,
        whole: bool,
        outbox: Outbox,
        on_end: Callable[[int], None],
        arrival: float | None,
        on_admit: Callable[[int, Admitted], None] | None,
    ) -> None:
        self._request_id = request_id
        self._usage = Usage(f"{call_id}/{request_id}", caller())
        self._whole = whole
        self._outbox = outbox
        self._on_end = on_end
        self._on_admit = on_admit
        self._arrival = arrival or time.monotonic()
        self._summary = Summary()
        self._sequences: list[Sequence] = []
        self._admitted: Admitted | None = None
        self._limit: AnswerLimit | None = None
        self._held = contextlib.ExitStack()
        self._admitting: asyncio.Task[None] | None = None
        self._ended = False

    def start(self, request: Request, admission: Admission, limit: AnswerLimit | None) -> None:
        self._limit = limit
        self._admitting = asyncio.create_task(self._admit(request, admission))

    def cancel(self) -> None:
        if self._admitted:
            self._admitted.worker.cancel(self._admitted.request.id)
        else:
            self._end(Delta(self._request_id, 0, [], finish_reason="cancelled"), "cancelled")

    def fail(self, failure: Failure) -> None:
        if not self._ended:
            # A library's complaint can quote all of a long schema, and a summary must fit in a message.
            self._summary.error = msgspec.structs.replace(failure, message=failure.message[:_MAX_ERROR_CHARACTERS])
            self._end(Delta(self._request_id, 0, []), failure.reason)

    def receive(self, output: Output) -> None:
        if self._summary.error:
            return self._discard(output, self._summary.error)
        sequence = self._sequences[output.index]
        if details := output.details:
            self._count(details)
            if details.failure or sequence.finish_reason:
                _delete_logits(details)
            if details.failure:
                return self.fail(details.failure)
        if not sequence.finish_reason:
            if not self._summary.first_token_seconds and output.token_ids:
                self._summary.first_token_seconds = time.monotonic() - self._arrival
            sequence.extend(output)
            if sequence.finish_reason and not output.finish_reason and self._admitted:
                self._admitted.worker.cancel(self._admitted.request.id, output.index)
        if self._limit and self._limit.error:
            # The request keeps what it holds, such as its adapter's file, until the worker has let go of it.
            self._summary.error = Failure.of(self._limit.error)
            return self.fail(self._summary.error) if output.final else self.cancel()
        if output.final:
            self._finish(output.finish_reason or "cancelled")
        return None

    def _count(self, details: Details) -> None:
        summary = self._summary
        summary.cached_tokens = details.cached_tokens or summary.cached_tokens
        summary.drafted_tokens = details.drafted_tokens or summary.drafted_tokens
        summary.accepted_tokens = details.accepted_tokens or summary.accepted_tokens
        if (details.language or details.segments) and self._admitted:
            add_heard(summary, details, self._admitted.reading.tokenizer)
        if details.start_time and not summary.queue_seconds:
            summary.queue_seconds = details.start_time - self._arrival

    def _discard(self, output: Output, failure: Failure) -> None:
        if output.details:
            _delete_logits(output.details)
        if output.final:
            self.fail(failure)

    async def _admit(self, request: Request, admission: Admission) -> None:
        """If the request ends meanwhile, this is cancelled, and gives back what it took."""
        try:
            with contextlib.ExitStack() as held:
                if deadline := request.options.deadline_seconds:
                    timer = asyncio.get_running_loop().call_later(
                        self._arrival + deadline - time.monotonic(), self._expire
                    )
                    held.callback(timer.cancel)
                self._submit(request, await admission.admit(request, self._whole, self._arrival, self._usage, held))
                self._held, self._admitting = held.pop_all(), None
        except Exception as error:
            if not isinstance(error, ServiceError):
                log.exception("Unexpected error", extra={"request_id": self._usage.request_id})
            self._usage.model, self._admitting = request.model if admission.serves(request.model) else "", None
            self.fail(Failure.of(error))

    def _submit(self, request: Request, admitted: Admitted) -> None:
        options, outbox = request.options, None if self._whole else self._outbox
        if self._limit and self._whole:
            self._limit.expect(admitted.request.decoding, options, len(admitted.request.prompt), admitted.vocab_size)
        admitted.worker.submit(admitted.request, self)
        self._admitted, self._usage.model, self._summary = admitted, request.model, admitted.summary
        if self._on_admit:
            self._on_admit(self._request_id, admitted)
        for index in range(options.n):
            self._sequences.append(Sequence(self._request_id, index, admitted.reading, outbox, self._limit))

    def _expire(self) -> None:
        """After admission, the executor keeps the deadline."""
        if not self._admitted:
            self._end(Delta(self._request_id, 0, [], finish_reason="deadline"), "deadline")

    def _finish(self, reason: FinishReason) -> None:
        for sequence in self._sequences:
            if not sequence.finish_reason:
                sequence.finish(reason)
        first, outbox = self._sequences[0], self._outbox
        if self._summary.segments and first.delta.stop_string:
            self._summary.segments = cut_segments(self._summary.segments, first.delta.stop_string)
        if self._whole:
            for sequence in self._sequences:
                outbox.put(sequence.delta)
            outbox.charge(sum(sequence.held_bytes for sequence in self._sequences))
        # The only sequence's unsent delta is known to be the request's last.
        last = first.open_delta() if len(self._sequences) == 1 else Delta(self._request_id, 0, [])
        self._end(last, first.finish_reason or reason, queued=len(self._sequences) == 1)

    def _end(self, last: Delta, outcome: str, queued: bool = False) -> None:
        if self._ended:
            return
        self._ended = True
        if self._admitting:
            self._admitting.cancel()
        summary = last.summary = self._summary
        summary.total_seconds = time.monotonic() - self._arrival
        summary.output_tokens = sum(sequence.tokens for sequence in self._sequences)
        summary.reasoning_tokens = sum(each.reply.reasoning_tokens for each in self._sequences if each.reply)
        if not queued:
            self._outbox.put(last)
        self._held.close()
        self._on_end(self._request_id)
        self._outbox.charge(DELTA_BYTES)
        report(self._usage, outcome, summary, len(self._sequences) or 1)


def _delete_logits(details: Details) -> None:
    for path in filter(None, (details.generation_logits, details.context_logits)):
        Path(path).unlink(missing_ok=True)
