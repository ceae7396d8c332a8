"""The requests of one call. Every protocol goes through here."""

from collections.abc import AsyncGenerator, Callable

from runtime_service.requests.admission import Admission, Admitted
from runtime_service.requests.costs import AnswerLimit
from runtime_service.requests.generation import Generation
from runtime_service.requests.inputs import Request
from runtime_service.requests.outbox import Outbox
from runtime_service.requests.outputs import Delta, Summary
from service_core.errors import InvalidArgument, ResourceExhausted, ServiceError
from service_core.failure import Failure


class Session:
    """Use it as a context manager: leaving cancels whatever still runs."""

    def __init__(
        self,
        admission: Admission,
        call_id: str,
        limit: AnswerLimit | None = None,
        arrival: float | None = None,
        on_admit: Callable[[int, Admitted], None] | None = None,
    ) -> None:
        """`call_id` names the call's requests in the log. Their times count from `arrival`, or from their submission.

        A call that keeps all its outputs gives one `limit` for them. Otherwise each whole request has its own.
        """
        self.limit = limit
        self._admission = admission
        self._call_id = call_id
        self._arrival = arrival
        self._on_admit = on_admit
        self._outbox = Outbox(admission.max_backlog_bytes, self._overflow)
        self._running: dict[int, Generation] = {}
        self._complete = False
        self._error: Exception | None = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel_all()
        # Its traceback refers back to `self`.
        self._error = None

    def submit(self, request_id: int, request: Request | ServiceError, whole: bool) -> None:
        """A request that could not even be read is submitted as its error, and fails alone like any other."""
        if self._error:
            raise self._error
        if request_id in self._running:
            # Its summary could not be told from that of the first.
            raise InvalidArgument("REQUEST_ID_IN_USE", f"The request_id {request_id} has not ended yet on this stream.")
        generation = Generation(
            request_id, self._call_id, whole, self._outbox, self._ended, self._arrival, self._on_admit
        )
        self._running[request_id] = generation
        if isinstance(request, ServiceError):
            generation.fail(Failure.of(request))
        else:
            generation.start(
                request, self._admission, self.limit or (self._admission.answer_limit() if whole else None)
            )

    def cancel(self, request_id: int) -> None:
        if generation := self._running.get(request_id):
            generation.cancel()

    def complete(self) -> None:
        """No more requests will come; `deltas` ends after the last summary."""
        self._complete = True
        self._outbox.wake()

    def abort(self, error: Exception) -> None:
        """Cancel every request; `deltas` raises `error`."""
        if self._error is None:
            self._error = error
            self._cancel_all()

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        while self._running or self._outbox.deltas or not self._complete or self._error:
            batch = await self._outbox.take()
            if self._error:
                raise self._error
            if batch:
                yield batch

    def _ended(self, request_id: int) -> None:
        del self._running[request_id]

    def _cancel_all(self) -> None:
        self._outbox.close()
        for generation in list(self._running.values()):
            generation.cancel()

    def _overflow(self) -> None:
        limit = self._admission.max_backlog_bytes
        self.abort(
            ResourceExhausted(
                "SLOW_READER",
                f"Over {limit} bytes of output went unread (--max-backlog-bytes), so the call's requests were "
                "cancelled. Read while sending, or send fewer at once.",
            )
        )


async def stream(
    admission: Admission, request: Request, call_id: str, limit: AnswerLimit | None = None
) -> AsyncGenerator[list[Delta], None]:
    """One request's deltas. A failure is raised, after what came before it. Closing the generator cancels.

    With a `limit`, they come whole.
    """
    with Session(admission, call_id, limit) as session:
        session.submit(0, request, whole=limit is not None)
        session.complete()
        async for batch in session.deltas():
            summary = batch[-1].summary
            if summary and summary.error:
                if batch[:-1]:
                    yield batch[:-1]
                raise summary.error.error()
            yield batch


async def generate(
    admission: Admission, request: Request, call_id: str, limit: AnswerLimit
) -> tuple[list[Delta], Summary]:
    """Each whole sequence as one delta, by index."""
    deltas = [delta async for batch in stream(admission, request, call_id, limit) for delta in batch]
    summary, deltas[-1].summary = deltas[-1].summary, None
    assert summary
    return [delta for delta in deltas if delta.finish_reason], summary
