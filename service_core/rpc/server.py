"""A gRPC server with health, reflection, TLS and tokens, and the `main` that both services share."""

import asyncio
import contextlib
import json
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, NoReturn

import grpc
import prometheus_client
import uvloop
from google.protobuf.descriptor import ServiceDescriptor
from grpc_reflection.v1alpha import reflection, reflection_pb2

from enginehouse.endpoint import keepalive
from service_core.errors import ServiceError
from service_core.logs import start_logging
from service_core.rpc import health
from service_core.rpc.addresses import Address, free_address, refuse_open_access
from service_core.rpc.auth import Tokens
from service_core.rpc.caller import Role
from service_core.rpc.handlers import method_handler
from service_core.rpc.reflection import Reflection
from service_core.rpc.tls import grpc_credentials
from service_core.rpc.wire import MAX_REQUEST_BYTES
from service_core.settings import S, ServerSettings, Settings

log = logging.getLogger(__name__)

_NEVER_SECONDS = 86_400
_OPEN_FILES = 1 << 16
# The event loop waits this long for a busy thread each time that it needs the GIL back.
_SWITCH_SECONDS = 0.0005
_OPTIONS = (
    # gRPC's default lets a second server share a port, and take half of its calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Bursts of new calls wait their turn; by default gRPC cancels those past a thousand.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    *keepalive(),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


class Server:
    """Create it first, inside the event loop: a bad address or certificate then fails before any other work."""

    def __init__(self, settings: ServerSettings) -> None:
        self.tokens = Tokens(settings.tokens_file)
        self._settings = settings
        self._health = health.Health()
        self._draining = asyncio.Event()
        self._names = {health.SERVICE.full_name, reflection.SERVICE_NAME}
        self._server = grpc.aio.server(options=_OPTIONS)
        self._probes = grpc.aio.server(options=_OPTIONS) if settings.health_listen else None
        self.address = self._bind()
        # Printed as JSON once the server is ready.
        self.announcement = {"listening": str(self.address)}
        if self._probes:
            self.announcement["health"] = str(_listen(self._probes, free_address(settings.health_listen), None))
        if metrics := _serve_metrics(settings):
            self.announcement["metrics"] = str(metrics)

    def add(
        self,
        service: ServiceDescriptor,
        servicer: object,
        generate: Collection[str] = (),
        adapt: Collection[str] = (),
        alias: str | None = None,
    ) -> None:
        """`generate` and `adapt` name the methods for which that role is enough; the others need `manage`.

        With `alias`, the service answers under that name, which reflection cannot describe.
        """
        handlers = {}
        for method in service.methods:
            if behaviour := getattr(servicer, method.name, None):
                role: Role = "generate" if method.name in generate else "adapt" if method.name in adapt else "manage"
                handlers[method.name] = method_handler(method, behaviour, self.tokens, role)
        name = alias or service.full_name
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        if not alias:
            self._names.add(name)

    async def set_health(self, name: str, serving: bool) -> None:
        self._health.set(name, serving)

    async def serve(self, drain: Callable[[], Awaitable[None]] | None = None) -> None:
        """Run until SIGTERM or SIGINT; then refuse new calls, and give `drain` and running calls time to end."""
        stopping = _stop_signal(self._settings.stop_with_stdin)
        await self._start()
        print(json.dumps(self.announcement), flush=True)
        await stopping.wait()
        stopping.clear()
        log.info("Draining")
        self._draining.set()
        self._health.drain()
        seconds = self._settings.drain_seconds
        # Only our timer ends the wait: gRPC's crashes the process if it fires as the stop below frees the server.
        drained = asyncio.gather(self._server.stop(seconds + _NEVER_SECONDS), *([drain()] if drain else []))
        # A second signal ends the wait.
        impatient: asyncio.Future[Any] = asyncio.create_task(stopping.wait())
        await asyncio.wait([drained, impatient], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        impatient.cancel()
        for server in filter(None, (self._server, self._probes)):
            await server.stop(None)

    async def _start(self) -> None:
        described = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
        self.add(described, Reflection(self._names, self._draining), generate=["ServerReflectionInfo"])
        for name in self._names:
            self._health.serving.setdefault(name, True)
        handlers = {
            name: method_handler(health.SERVICE.methods_by_name[name], getattr(self._health, name), self.tokens, None)
            for name in ("Check", "Watch")
        }
        for server in filter(None, (self._server, self._probes)):
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(health.SERVICE.full_name, handlers)])
            await server.start()

    def _bind(self) -> Address:
        credentials = grpc_credentials(self._settings)
        address = free_address(self._settings.listen)
        refuse_open_access(address, self._settings, mutual_tls=self._settings.tls_client_ca is not None)
        return _listen(self._server, address, credentials)


def run(main: Callable[[S], Coroutine[Any, Any, None]], settings: S) -> NoReturn:
    """A failure that the operator can mend ends the program with its message and no traceback."""
    start_logging(settings.log_level)
    _allow_more_open_files()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        uvloop.run(_run_and_exit(main(settings)))
    except ServiceError as error:
        sys.exit(f"error: {error}")


async def _run_and_exit(main: Coroutine[Any, Any, None]) -> NoReturn:
    await main
    # All is closed by now. Closing the loop would also wait for any thread that a stalled store or queue still holds.
    logging.shutdown()
    os._exit(0)


def _allow_more_open_files() -> None:
    """Each connection takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _stop_signal(with_stdin: bool) -> asyncio.Event:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    if with_stdin:
        loop = asyncio.get_running_loop()
        threading.Thread(target=_wait_for_end_of_input, args=(loop, stopping), daemon=True).start()
    return stopping


def _wait_for_end_of_input(loop: asyncio.AbstractEventLoop, stopping: asyncio.Event) -> None:
    with contextlib.suppress(OSError):
        while os.read(0, 4096):
            pass
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(stopping.set)


def _serve_metrics(settings: Settings) -> Address | None:
    if not settings.metrics_listen:
        return None
    address = free_address(settings.metrics_listen)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    server, _ = prometheus_client.start_http_server(address.port, address.host)
    return address._replace(port=server.server_port)


def _listen(server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None) -> Address:
    if credentials:
        return address._replace(port=server.add_secure_port(str(address), credentials))
    return address._replace(port=server.add_insecure_port(str(address)))
