"""RuntimeService: generation. Options are the fields of `Request` and `GenerationOptions`, and `messages`."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from itertools import islice
from typing import Any

from enginehouse.calls.base import Connections
from enginehouse.decoding import decode
from enginehouse.encoding import Prompt, encode_request
from enginehouse.errors import invalid
from enginehouse.results import Result
from enginehouse.session import AsyncSession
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
        if isinstance(prompts, str) or concurrency < 1:
            raise invalid("INVALID_OPTION", "`generate_many` takes a list of prompts, and a concurrency of 1 or more.")
        requests = (
            encode_request(**{"model": model, **options, **(own if isinstance(own, Mapping) else {"prompt": own})})
            for own in prompts
        )
        results = []
        async with self.session() as session, aclosing(session.results()) as ended:
            for request in islice(requests, concurrency):
                session.submit_message(request, whole=True)
            async for result in ended:
                if raise_errors and result.summary.error:
                    raise result.summary.error
                results.append(result)
                for request in islice(requests, 1):
                    session.submit_message(request, whole=True)
        return sorted(results, key=lambda result: result.request_id)

    def session(self) -> AsyncSession:
        """Open a stream that many requests share, each with its own cancel."""
        return AsyncSession(self._runtime)
