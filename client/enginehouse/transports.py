"""The two ways to wait for gRPC.

Every call is written once, as a coroutine that waits only through a transport. `Blocking` never suspends, so
`finish` runs such a coroutine to its end on the caller's thread: no event loop, and Ctrl-C works as usual.
"""

import asyncio
import queue
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from typing import Any, Protocol, TypeVar

import grpc

T = TypeVar("T")
_FAILED_WRITE = "Internal error from Core"
_STATUS_SECONDS = 10


class Outbox(Protocol):
    def put_nowait(self, item: Any, /) -> None: ...
    def get_nowait(self) -> Any: ...
    def empty(self) -> bool: ...
    def get(self) -> Any: ...


class Blocking:
    channels: Any = grpc

    async def wait(self, outcome: Any) -> Any:
        return outcome

    async def read(self, call: Any) -> Any:
        """A stream's next message, or `None` at its end."""
        return next(call, None)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        return work(*arguments)

    def outbox(self) -> Outbox:
        return queue.SimpleQueue()

    def sendable(self, messages: AsyncGenerator[Any, None]) -> Iterator[Any] | AsyncIterator[Any]:
        return iterate(messages)

    def sending(self, call: Any) -> Any:
        """What to wait for or read from, in place of a call that streams its requests."""
        return call


class Asyncio:
    channels: Any = grpc.aio

    async def wait(self, outcome: Any) -> Any:
        return await outcome

    async def read(self, call: Any) -> Any:
        message = await call.read()
        return None if message is self.channels.EOF else message

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.to_thread(work, *arguments)

    def outbox(self) -> Outbox:
        return asyncio.Queue()

    def sendable(self, messages: AsyncGenerator[Any, None]) -> Iterator[Any] | AsyncIterator[Any]:
        return messages

    def sending(self, call: Any) -> Any:
        return _SendingCall(call)


class _SendingCall:
    """An asyncio call that streams its requests, and fails with the status that really ended it.

    When a write finds the call ended, grpc.aio sets an INTERNAL status of its own, before or after the real one
    (https://github.com/grpc/grpc/issues/36066).
    """

    def __init__(self, call: Any) -> None:
        self._call = call
        self._status: grpc.aio.AioRpcError | None = None
        call.add_done_callback(self._keep_status)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._outcome(self._call).__await__()

    async def read(self) -> Any:
        # Unlike `call.read`, iterating goes on to the responses that came before a failed write.
        return await self._outcome(anext(aiter(self._call), Asyncio.channels.EOF))

    def cancel(self) -> None:
        self._call.cancel()

    def _keep_status(self, call: Any) -> None:
        # A call that is done answers without suspending.
        if (details := finish(call.details())) != _FAILED_WRITE:
            metadata = finish(call.initial_metadata()), finish(call.trailing_metadata())
            self._status = grpc.aio.AioRpcError(finish(call.code()), *metadata, details)

    async def _outcome(self, response: Awaitable[Any]) -> Any:
        try:
            if (message := await response) is not Asyncio.channels.EOF:
                return message
        except grpc.aio.AioRpcError as failure:
            if failure.details() != _FAILED_WRITE:
                raise
        # Callbacks hear only of the first status, and none follows a write that gRPC refused to begin.
        give_up = time.monotonic() + _STATUS_SECONDS
        while self._status is None:
            if time.monotonic() > give_up:
                empty = grpc.aio.Metadata()
                raise grpc.aio.AioRpcError(grpc.StatusCode.INTERNAL, empty, empty, _FAILED_WRITE)
            await asyncio.sleep(0.005)
            self._keep_status(self._call)
        if self._status.code() is not grpc.StatusCode.OK:
            raise self._status
        return Asyncio.channels.EOF


Transport = Blocking | Asyncio


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError("A blocking call waited for an event loop.")


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            try:
                item = finish(items.__anext__())
            except StopAsyncIteration:
                return
            yield item
    finally:
        finish(items.aclose())
