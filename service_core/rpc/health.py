"""The standard health service. The library's own never ends a `Watch`, which would hold up every shutdown."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from grpc_health.v1 import health_pb2

from service_core.errors import NotFound, Unavailable
from service_core.rpc.handlers import Context

SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"]
_Response = health_pb2.HealthCheckResponse


class Health:
    def __init__(self) -> None:
        # The empty name stands for the whole server.
        self.serving = {"": True}
        self._draining = False
        self._changed = asyncio.Event()

    def set(self, name: str, serving: bool) -> None:
        if self.serving.get(name) != serving:
            self.serving[name] = serving
            self._wake()

    def drain(self) -> None:
        """From here on nothing is serving. Watchers hear that, and then their calls end."""
        self._draining = True
        self._wake()

    async def Check(self, request: Any, context: Context) -> Any:
        if request.service not in self.serving:
            raise NotFound("SERVICE_NOT_FOUND", f"No health is reported for {request.service[:200]!r}.")
        return _Response(status=self._status(request.service))

    async def Watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        sent = None
        while True:
            changed, draining, status = self._changed, self._draining, self._status(request.service)
            if status != sent:
                yield _Response(status=(sent := status))
            if draining:
                raise shutting_down()
            await changed.wait()

    def _status(self, name: str) -> Any:
        if name not in self.serving:
            return _Response.SERVICE_UNKNOWN
        return _Response.SERVING if self.serving[name] and not self._draining else _Response.NOT_SERVING

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def shutting_down() -> Unavailable:
    return Unavailable("SHUTTING_DOWN", "This server is shutting down. Try another.")
