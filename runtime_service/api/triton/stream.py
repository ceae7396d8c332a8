"""`ModelStreamInfer`: many calls on one stream, each failing alone."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

from runtime_service.api.triton import kserve_pb2 as pb
from runtime_service.api.triton.inference import Inference, response_to
from service_core.rpc import failures
from service_core.rpc.health import shutting_down
from service_core.rpc.wire import MAX_REQUEST_BYTES

# Beyond either, further calls wait unread, so that a caller who never reads cannot grow memory.
_MAX_CALLS = 4096
_MAX_BYTES = 4 * MAX_REQUEST_BYTES


class Stream:
    def __init__(self, prepare: Callable[[pb.InferRequest], Awaitable[Inference]], draining: asyncio.Event) -> None:
        self._prepare = prepare
        self._draining = draining
        self._responses: asyncio.Queue[pb.StreamResponse | None] = asyncio.Queue(1)
        self._bytes = 0
        self._vacated = asyncio.Event()
        # Calls are read in order, so that a stop, or a call that names an adapter, finds the call before it.
        self._reading = asyncio.Lock()
        # With the size of each one's message, which it holds until it ends.
        self._calls: dict[asyncio.Task[None], int] = {}
        self._running: dict[Inference, str] = {}

    async def serve(self, requests: AsyncIterator[pb.InferRequest]) -> AsyncGenerator[pb.StreamResponse, None]:
        reading, draining = asyncio.create_task(self._read(requests)), asyncio.create_task(self._draining.wait())
        closing = asyncio.create_task(self._close_after(reading, draining))
        try:
            while (response := await self._responses.get()) is not None:
                yield response
            if not reading.done():
                raise shutting_down()
            reading.result()
        finally:
            for task in (reading, draining, closing, *self._calls):
                task.cancel()

    async def _read(self, requests: AsyncIterator[pb.InferRequest]) -> None:
        async for request in requests:
            size = request.ByteSize()
            while len(self._calls) >= _MAX_CALLS or (self._calls and self._bytes + size > _MAX_BYTES):
                self._vacated.clear()
                await self._vacated.wait()
            task = asyncio.create_task(self._call(request))
            self._calls[task] = size
            self._bytes += size
            task.add_done_callback(self._ended)

    def _ended(self, call: "asyncio.Task[None]") -> None:
        self._bytes -= self._calls.pop(call)
        self._vacated.set()

    async def _close_after(self, *endings: "asyncio.Task[object]") -> None:
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        while self._calls:
            await asyncio.wait(self._calls)
        await self._responses.put(None)

    async def _call(self, request: pb.InferRequest) -> None:
        try:
            async with self._reading:
                inference = await self._prepare(request)
            await self._run(inference, request.id)
        except Exception as error:
            failure = failures.report("ModelStreamInfer", error, failures.call_id(request.id))
            last = response_to(request, final=True)
            await self._responses.put(pb.StreamResponse(error_message=failure.message, infer_response=last))

    async def _run(self, inference: Inference, call_id: str) -> None:
        if inference.is_stop:
            for other in [other for other, other_id in self._running.items() if other_id == call_id]:
                other.cancel()
            return  # a final response of its own would pass for that of the stopped call
        self._running[inference] = call_id
        try:
            async with contextlib.aclosing(inference.updates()) as updates:
                async for update in updates:
                    await self._responses.put(pb.StreamResponse(infer_response=update))
        finally:
            del self._running[inference]
