"""Lets the pages of chosen origins call the port from a browser."""

from collections.abc import Callable, Collection

from aiohttp import web

from runtime_service.api.http.guard import Handler
from service_core.rpc.failures import CALL_ID_HEADER

_PREFLIGHT_SECONDS = "600"
_ALLOWED = web.AppKey[Callable[[web.Request], bool]]("allowed")


def refuse_other_origins(request: web.Request) -> None:
    """For a route that a browser calls without asking first."""
    if "Origin" in request.headers and not (_ALLOWED in request.app and request.app[_ALLOWED](request)):
        raise web.HTTPForbidden(text="pages of this origin are not among --http-allowed-origins")


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    wanted = {origin.rstrip("/").lower() for origin in origins}

    def allowed(request: web.Request) -> bool:
        return "Origin" in request.headers and not wanted.isdisjoint(("*", request.headers["Origin"]))

    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        """A browser asks without the token."""
        if request.method != "OPTIONS" or not allowed(request):
            return await handler(request)
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": _PREFLIGHT_SECONDS,
        }
        return web.Response(status=204, headers=headers)

    async def mark(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["Vary"] = "Origin"
        if allowed(request):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in wanted else request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = f"{CALL_ID_HEADER}, Retry-After"

    app[_ALLOWED] = allowed
    app.middlewares.insert(0, preflight)
    app.on_response_prepare.append(mark)
