"""What every HTTP call passes through: its token is checked, it gets an id, and a failure gets its API's shape."""

import contextvars
import math
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from runtime_service.api.anthropic.answers import anthropic_error
from runtime_service.api.http.metrics import METRICS_PATH
from service_core.errors import ServiceError
from service_core.rpc import failures
from service_core.rpc.auth import Tokens

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

CALL_ID = contextvars.ContextVar[str]("call_id")
# Probes and endpoint pickers have no token.
HEALTH_PATH = "/health"
MESSAGES_PATH = "/v1/messages"
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    # Clients retry 429 and every status from 500 up, which cannot help with these two.
    "UNIMPLEMENTED": 400,
    "RESPONSE_TOO_LARGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
# Clients shorten the chat or try another model only on words that they know: Claude Code the first, LiteLLM the last.
_TOO_LONG = "The prompt is too long: it is longer than the model's context length."


def guard(tokens: Tokens) -> Any:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        CALL_ID.set(failures.call_id(request.headers.get(failures.CALL_ID_HEADER)))
        try:
            if request.path not in (HEALTH_PATH, METRICS_PATH):
                tokens.enter(_authorization(request), "generate", request.headers)
            return await handler(request)
        except Exception as error:
            body, status = explain(request, error)
            response = respond(msgspec.json.encode(body), status)
            if isinstance(error, ServiceError) and error.retry_seconds:
                response.headers["Retry-After"] = str(math.ceil(error.retry_seconds))
            return response

    return middleware


def _authorization(request: web.Request) -> str | None:
    """Anthropic's clients send the token in a header of their own."""
    key = request.headers.get("X-Api-Key")
    return request.headers.get("Authorization") or (key and f"Bearer {key}")


def headers(content_type: str) -> dict[str, str]:
    """Anthropic's clients read the id under the second name."""
    return {"Content-Type": content_type, failures.CALL_ID_HEADER: CALL_ID.get(), "Request-Id": CALL_ID.get()}


def respond(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, headers=headers("application/json"))


def explain(request: web.Request, error: Exception) -> tuple[dict[str, Any], int]:
    """Also counts and logs the failure, under its route: a caller can make up any method and path."""
    status, resource = None, request.match_info.route.resource
    if isinstance(error, web.RequestPayloadError | ConnectionError):
        error = web.HTTPBadRequest(text="the body is cut short, or is not encoded as its headers say")
    if isinstance(error, web.HTTPException):
        status, message = error.status, f"{request.method} {request.path}: {error.text}"
        error = ServiceError(error.reason.upper().replace(" ", "_"), message)
    route = f"{request.method} {resource.canonical}" if resource else "HTTP"
    failure = failures.report(route, error, CALL_ID.get())
    if failure.reason == "PROMPT_TOO_LONG":
        failure = msgspec.structs.replace(failure, message=f"{_TOO_LONG} {failure.message}")
    status = status or _STATUSES.get(failure.reason) or _STATUSES.get(failure.code, 500)
    if request.path.startswith(MESSAGES_PATH):
        return anthropic_error(failure, status, CALL_ID.get()), status
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.reason}}, status
