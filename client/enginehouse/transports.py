"""The two ways to wait for gRPC.

Every call is written once, as a coroutine that waits only through a transport. `Blocking` never suspends, so
`finish` runs such a coroutine to its end on the caller's thread: no event loop, and Ctrl-C works as usual.
"""

import asyncio
import queue
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from typing import Any, Protocol, TypeVar

import grpc

T = TypeVar("T")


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
