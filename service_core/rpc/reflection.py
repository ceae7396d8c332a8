"""The reflection service. Tools keep its stream open for as long as they run, which must not hold up a shutdown."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from grpc_reflection.v1alpha import reflection

from service_core.rpc.handlers import Context
from service_core.rpc.health import shutting_down


class Reflection:
    def __init__(self, names: Iterable[str], draining: asyncio.Event) -> None:
        self._library = reflection.aio.ReflectionServicer(names)
        self._draining = draining

    async def ServerReflectionInfo(self, requests: AsyncIterator[Any], context: Context) -> AsyncIterator[Any]:
        async for response in self._library.ServerReflectionInfo(self._until_draining(requests), context):
            yield response

    async def _until_draining(self, requests: AsyncIterator[Any]) -> AsyncIterator[Any]:
        while True:
            reading, draining = asyncio.ensure_future(anext(requests, None)), asyncio.create_task(self._draining.wait())
            try:
                done, _ = await asyncio.wait([reading, draining], return_when=asyncio.FIRST_COMPLETED)
            finally:
                reading.cancel()
                draining.cancel()
            if reading not in done:
                raise shutting_down()
            if (request := reading.result()) is None:
                return
            yield request
