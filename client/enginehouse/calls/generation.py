"""RuntimeService: generation.

Options are the fields of `Request`, `Chat` and `GenerationOptions`.
"""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from itertools import islice
from typing import Any

import grpc

from enginehouse.calls.base import Connections
from enginehouse.decoding import decode
from enginehouse.encoding import Prompt, check_ordered, encode_request
from enginehouse.errors import Error, invalid
from enginehouse.results import Result
from enginehouse.session import AsyncSession
from enginehouse.v1.generation_pb2 import Request
from enginehouse.v1.runtime_pb2 import GenerateStreamRequest
from enginehouse.values import Delta


class GenerationCalls(Connections):
    async def generate(self, /, model: str, prompt: Prompt | None = None, **options: Any) -> Result:
        """Return one request's whole output. A prompt is text, or token ids that are used as given."""
        # Unlike GenerateOnce, the shared stream can carry logits of any size.
        (result,) = await self.generate_many(model, [{"prompt": prompt, **options}])
        return result

    async def stream(self, /, model: str, prompt: Prompt | None = None, **options: Any) -> AsyncGenerator[Delta, None]:
        """Yield one request's output as it is made. Closing the generator cancels the request."""
        request = GenerateStreamRequest(request=encode_request(model, prompt, **options))
        async with aclosing(self._runtime.stream("GenerateStream", request)) as responses:
            async for response in responses:
                for delta in response.deltas:
                    yield decode(Delta, delta)

    async def generate_many(
        self,
        /,
        model: str,
        prompts: Iterable[Prompt | Mapping[str, Any]],
        *,
        concurrency: int = 1024,
        raise_errors: bool = True,
        **options: Any,
    ) -> list[Result]:
        """Run prompts on one stream, `concurrency` at a time, and return their results in order.

        A mapping in place of a prompt holds that request's own arguments. Without `raise_errors`, a failed
        request's result has `summary.error`, and the others go on.
        """
        check_ordered("prompts", prompts)
        if concurrency < 1:
            raise invalid("INVALID_OPTION", f"`concurrency` cannot be {concurrency}: it must be 1 or more.")
        requests = (
            encode_request(**{"model": model, **options, **(own if isinstance(own, Mapping) else {"prompt": own})})
            for own in prompts
        )
        batch, failed, spare = _Batch(requests, concurrency, raise_errors), None, len(self._runtime.addresses) - 1
        # Nothing has reached the caller, so what one replica left unfinished can start again on the next.
        while True:
            async with AsyncSession(self._runtime, after=failed) as session:
                try:
                    return await batch.run(session, can_move=spare > 0)
                except Error as error:
                    if error.code is not grpc.StatusCode.UNAVAILABLE or error.reason == "UNREACHABLE" or not spare:
                        raise
                    failed, spare = session.address, spare - 1

    def session(self) -> AsyncSession:
        """Open a stream that many requests share, each with its own cancel."""
        return AsyncSession(self._runtime)


class _Batch:
    """Requests whose progress outlasts a session."""

    def __init__(self, requests: Iterable[Request], concurrency: int, raise_errors: bool) -> None:
        self._waiting = enumerate(requests)
        self._concurrency = concurrency
        self._raise_errors = raise_errors
        self._running: dict[int, tuple[int, Request]] = {}
        self._results: list[Result] = []

    async def run(self, session: AsyncSession, can_move: bool) -> list[Result]:
        unfinished, self._running = list(self._running.values()), {}
        self._submit(session, unfinished)
        self._submit(session, islice(self._waiting, self._concurrency - len(unfinished)))
        async with aclosing(session.results()) as ended:
            async for result in ended:
                error = result.summary.error
                if error and (self._raise_errors or (can_move and error.code is grpc.StatusCode.UNAVAILABLE)):
                    raise error
                place, _ = self._running.pop(result.request_id)
                self._results.append(replace(result, request_id=place))
                self._submit(session, islice(self._waiting, 1))
        return sorted(self._results, key=lambda result: result.request_id)

    def _submit(self, session: AsyncSession, entries: Iterable[tuple[int, Request]]) -> None:
        for place, request in entries:
            self._running[session.submit_message(request, whole=True)] = place, request
