"""The routers' metrics on the HTTP port, where an endpoint picker looks for them. It has no token."""

import prometheus_client
from aiohttp import web

from runtime_service.models.catalog import Models
from runtime_service.routing import RouterCollector

METRICS_PATH = "/metrics"


def add_metrics(app: web.Application, models: Models) -> None:
    collector = RouterCollector(models)

    async def metrics(request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(collector)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    app.router.add_get(METRICS_PATH, metrics)
