"""The HTTP port, under the same TLS and tokens as gRPC."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from runtime_service.api.http.cors import allow_origins
from runtime_service.api.http.metrics import add_metrics
from runtime_service.api.http.routes import application
from runtime_service.models.catalog import Models
from runtime_service.requests.admission import Admission
from runtime_service.settings import RuntimeSettings
from service_core.rpc.addresses import free_address, refuse_open_access
from service_core.rpc.server import Server
from service_core.rpc.tls import tls_context

# By now requests have drained, and only their last bytes can be waiting.
_CLOSE_SECONDS = 2.0


@contextlib.asynccontextmanager
async def serve_http(
    settings: RuntimeSettings, server: Server, models: Models, admission: Admission, healthy: asyncio.Event
) -> AsyncIterator[None]:
    address = free_address(settings.http_listen)
    refuse_open_access(address, settings, mutual_tls=settings.tls_client_ca is not None)
    app = application(models, admission, server.tokens, healthy)
    if settings.http_metrics:
        add_metrics(app, models)
    if settings.http_allowed_origins:
        allow_origins(app, settings.http_allowed_origins)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_CLOSE_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, *address, ssl_context=tls_context(settings), backlog=4096).start()
        server.announcement["http"] = str(address._replace(port=runner.addresses[0][1]))
        yield
    finally:
        await runner.cleanup()
