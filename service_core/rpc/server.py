"""A gRPC server with health, reflection, TLS and tokens, and the `main` that both services share."""

import asyncio
import contextlib
import json
import logging
import os
import resource
import signal
import ssl
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, NoReturn

import grpc
import prometheus_client
import uvloop
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from service_core.errors import InvalidArgument, ServiceError
from service_core.logs import start_logging
from service_core.rpc.addresses import Address, free_address, refuse_open_access
from service_core.rpc.auth import Role, Tokens
from service_core.rpc.handlers import method_handler
from service_core.settings import S, ServerSettings, Settings

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 << 20
_NEVER_SECONDS = 86_400
_OPEN_FILES = 1 << 16
_OPTIONS = (
    # gRPC's default lets a second server share a port, and take half of its calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Bursts of new calls wait their turn; by default gRPC cancels those past a thousand.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    # Pings find clients that vanished without closing their connection.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


class Server:
    """Create it first, inside the event loop: a bad address or certificate then fails before any other work."""

    def __init__(self, settings: ServerSettings) -> None:
        self.tokens = Tokens(settings.tokens_file)
        self._settings = settings
        self._health = health.aio.HealthServicer()
        self._serving: dict[str, bool] = {}
        self._names = {health.SERVICE_NAME, reflection.SERVICE_NAME}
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
        self, service: ServiceDescriptor, servicer: object, generate: Collection[str] = (), alias: str | None = None
    ) -> None:
        """Methods named in `generate` take either role's token; the others need `manage`.

        With `alias`, the service answers under that name, which reflection cannot describe.
        """
        handlers = {}
        for method in service.methods:
            if behaviour := getattr(servicer, method.name, None):
                role: Role = "generate" if method.name in generate else "manage"
                handlers[method.name] = method_handler(method, behaviour, self.tokens, role)
        name = alias or service.full_name
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        if not alias:
            self._names.add(name)

    async def set_health(self, name: str, serving: bool) -> None:
        if self._serving.get(name) != serving:
            self._serving[name] = serving
            statuses = health_pb2.HealthCheckResponse
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def serve(self, drain: Callable[[], Awaitable[None]] | None = None) -> None:
        """Run until SIGTERM or SIGINT; then refuse new calls, and give `drain` and running calls time to end."""
        stopping = _stop_signal(self._settings.stop_with_stdin)
        await self._start()
        print(json.dumps(self.announcement), flush=True)
        await stopping.wait()
        stopping.clear()
        log.info("Draining")
        await self._health.enter_graceful_shutdown()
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
        self.add(
            reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"],
            reflection.aio.ReflectionServicer(self._names),
            generate=["ServerReflectionInfo"],
        )
        for name in self._names:
            await self.set_health(name, self._serving.get(name, True))
        for server in filter(None, (self._server, self._probes)):
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            await server.start()

    def _bind(self) -> Address:
        credentials = _credentials(self._settings)
        address = free_address(self._settings.listen)
        refuse_open_access(address, self._settings, mutual_tls=self._settings.tls_client_ca is not None)
        return _listen(self._server, address, credentials)


def run(main: Callable[[S], Coroutine[Any, Any, None]], settings: S) -> NoReturn:
    """A failure that the operator can mend ends the program with its message and no traceback."""
    start_logging(settings.log_level)
    _allow_more_open_files()
    try:
        uvloop.run(main(settings))
    except ServiceError as error:
        sys.exit(f"error: {error}")
    # All is closed by now. A normal exit would also wait for any thread that a stalled store or queue still holds.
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


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """The server's TLS settings, checked; None without TLS."""
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise InvalidArgument("TLS_INVALID", "TLS needs both --tls-cert and --tls-key.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = f"{settings.tls_cert} and {settings.tls_key} as a PEM certificate and its unencrypted key"
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        if settings.tls_client_ca:
            files = f"{settings.tls_client_ca} as PEM certificates"
            context.load_verify_locations(settings.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise InvalidArgument("TLS_INVALID", f"Cannot use {files}: {error.strerror}.") from None
    return context


def _credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    if not (tls_context(settings) and settings.tls_key and settings.tls_cert):
        return None
    return grpc.ssl_server_credentials(
        [(settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())],
        root_certificates=settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None,
        require_client_auth=settings.tls_client_ca is not None,
    )


def _listen(server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None) -> Address:
    if credentials:
        return address._replace(port=server.add_secure_port(str(address), credentials))
    return address._replace(port=server.add_insecure_port(str(address)))
