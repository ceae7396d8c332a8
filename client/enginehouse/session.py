"""Many requests on one bidirectional stream."""

import itertools
import operator
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import grpc

from enginehouse.decoding import decode
from enginehouse.encoding import Prompt, encode_request
from enginehouse.endpoint import Attempts, Endpoint
from enginehouse.errors import Error
from enginehouse.results import Result, join, with_empty_logits
from enginehouse.transports import Outbox
from enginehouse.v1.generation_pb2 import Request
from enginehouse.v1.runtime_pb2 import GenerateRequest, Submission
from enginehouse.values import Delta

_BATCH_BYTES = 1 << 20


class AsyncSession:
    """Submit and cancel at any time; read from one place. A failed request ends with `summary.error` set."""

    def __init__(self, runtime: Endpoint, after: str | None = None) -> None:
        """`after` is a replica that has just failed, and is tried last."""
        self._runtime = runtime
        self._attempts = Attempts(runtime, after=after)
        self._ids = itertools.count()
        self._unfinished: set[int] = set()
        self._unread: deque[Any] = deque()
        self._partial: dict[int, list[Delta]] = {}
        # The model of each unfinished request that asked for generation logits.
        self._wants_logits: dict[int, str] = {}
        # All that was sent, kept until the first answer so that another replica can be given it.
        self._replay: list[Submission | int] | None = []
        self._open()

    async def __aenter__(self) -> "AsyncSession":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncGenerator[Delta, None]:
        return self.deltas()

    def __len__(self) -> int:
        """The number of requests whose last delta has not been read."""
        return len(self._unfinished)

    @property
    def address(self) -> str:
        return self._attempts.address

    def submit(self, /, model: str, prompt: Prompt | None = None, *, whole: bool = False, **options: Any) -> int:
        """Start a request and return its id. With `whole`, its output comes only when it is complete."""
        return self.submit_message(encode_request(model, prompt, **options), whole=whole)

    def submit_message(self, request: Request, *, whole: bool = False) -> int:
        request_id = next(self._ids)
        self._unfinished.add(request_id)
        if request.options.generation_logits:
            self._wants_logits[request_id] = request.model
        self._send(Submission(request_id=request_id, request=request, whole=whole))
        return request_id

    def cancel(self, request_id: int) -> None:
        """Stop one request. It still ends with a summary."""
        self._send(operator.index(request_id))

    def close(self) -> None:
        """End the stream, and with it any unfinished requests."""
        self._call.cancel()
        self._outbox.put_nowait(None)

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Yield every request's deltas until none is unfinished."""
        while self._unfinished:
            yield (await self._next())[0]

    async def results(self) -> AsyncGenerator[Result, None]:
        """Yield each request's whole output as it ends."""
        while self._unfinished:
            delta, logits_model = await self._next()
            self._partial.setdefault(delta.request_id, []).append(delta)
            if delta.summary is not None:
                result = join(self._partial.pop(delta.request_id))
                yield await self._with_logits(result, logits_model) if logits_model else result

    async def read_messages(self) -> Any:
        """The next batch of deltas as protobuf messages, for callers who cannot afford to convert them."""
        messages = await self._receive()
        for request_id in [delta.request_id for delta in messages if delta.HasField("summary")]:
            self._end(request_id)
        return messages

    async def _next(self) -> tuple[Delta, str | None]:
        """The next delta and, if it ends a request for generation logits, that request's model."""
        while not self._unread:
            self._unread.extend(await self._receive())
        delta = decode(Delta, self._unread.popleft())
        return delta, None if delta.summary is None else self._end(delta.request_id)

    def _end(self, request_id: int) -> str | None:
        self._unfinished.discard(request_id)
        return self._wants_logits.pop(request_id, None)

    async def _with_logits(self, result: Result, model: str) -> Result:
        """A sequence without tokens is sent no rows, so their width must be asked for."""
        if result.summary.error or all(sequence.generation_logits is not None for sequence in result.sequences):
            return result
        width = 0
        with suppress(Error):  # the result must not be lost because its model has since gone
            width = (await self._runtime.call("GetModel", name=model)).model.vocab_size
        return with_empty_logits(result, width)

    async def _receive(self) -> Any:
        while True:
            try:
                response = await self._runtime.transport.read(self._call)
            except grpc.RpcError as failure:
                await self._attempts.advance(failure)
                self.close()
                self._open()
                continue
            if response is None:
                message = f"The runtime closed the stream with {len(self)} requests unfinished."
                raise Error(grpc.StatusCode.UNAVAILABLE, "CONNECTION_LOST", message)
            self._attempts.commit()
            self._replay = None
            return response.deltas

    def _send(self, item: Submission | int) -> None:
        if self._replay is not None:
            self._replay.append(item)
        self._outbox.put_nowait(item)

    def _open(self) -> None:
        transport = self._runtime.transport
        self._outbox = transport.outbox()
        for item in self._replay or ():
            self._outbox.put_nowait(item)
        messages = transport.sendable(self._batches(self._outbox))
        self._call = self._runtime.start(self._attempts.address, "Generate", messages)

    async def _batches(self, outbox: Outbox) -> AsyncGenerator[GenerateRequest, None]:
        """Put whatever is waiting into one message, so that a burst of requests costs one send."""
        held = None
        while (item := held or await self._runtime.transport.wait(outbox.get())) is not None:
            batch, size, held = GenerateRequest(), 0, None
            while item is not None:
                if isinstance(item, int):
                    batch.cancels.append(item)
                elif (size := size + item.ByteSize()) > _BATCH_BYTES and batch.submissions:
                    held = item
                    break
                else:
                    batch.submissions.append(item)
                if outbox.empty():
                    break
                item = outbox.get_nowait()
            if item is None:
                return
            yield batch
