"""The HTTP handlers."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from runtime_service.adapters import registry
from runtime_service.api.openai.answers import Answer, Json
from runtime_service.api.openai.bodies import Call, CompletionBody, read_chat, read_completion
from runtime_service.api.openai.offsets import read_echo
from runtime_service.api.transcripts import start
from runtime_service.models.catalog import Models
from runtime_service.requests.admission import Admission
from runtime_service.requests.session import CALL_ID_HEADER, Session
from service_core.errors import InvalidArgument, ServiceError
from service_core.failure import Failure
from service_core.rpc.auth import Tokens
from service_core.rpc.server import MAX_REQUEST_BYTES

log = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    # Clients retry every status from 500 up, which cannot help here.
    "UNIMPLEMENTED": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}


def application(models: Models, admission: Admission, tokens: Tokens) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            tokens.check(request.headers.get("Authorization"), "generate")
            return await handler(request)
        except web.HTTPException as error:
            message = f"{request.method} {request.path}: {error.text}"
            return _respond(_error_body(error.status, error.reason.upper().replace(" ", "_"), message), error.status)
        except Exception as error:
            return _respond(*_explain(error))

    routes = Routes(models, admission)
    app = web.Application(middlewares=[guard], client_max_size=MAX_REQUEST_BYTES)
    app.router.add_get("/v1/models", routes.list_models)
    app.router.add_get("/v1/models/{id}", routes.get_model)
    app.router.add_post("/v1/completions", routes.complete)
    app.router.add_post("/v1/chat/completions", routes.chat)
    return app


class Routes:
    def __init__(self, models: Models, admission: Admission) -> None:
        self._models = models
        self._admission = admission

    async def list_models(self, request: web.Request) -> web.Response:
        names = []
        for name, record in sorted(self._models.pool.records.items()):
            names += [name, *(f"{name}:{adapter}" for adapter in sorted(record.adapters))]
        return _respond({"object": "list", "data": [_model(name) for name in names]})

    async def get_model(self, request: web.Request) -> web.Response:
        await self._resolve(request.match_info["id"])
        return _respond(_model(request.match_info["id"]))

    async def complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, read_completion(await _body(request)))

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, read_chat(await _body(request)))

    async def _resolve(self, model_id: str) -> tuple[str, dict[str, str]]:
        """`name:adapter` gives the model's name, and the request's field for that kind of adapter."""
        name, colon, reference = model_id.partition(":")
        await self._models.find(name)
        if not colon:
            return name, {}
        adapter, record = reference.partition("@")[0], self._models.pool.records.get(name)
        if record is None or adapter not in record.adapters:
            record = await self._models.pool.read(name)
        return name, {registry.find(name, record, adapter).kind: reference}

    async def _answer(self, request: web.Request, call: Call) -> web.StreamResponse:
        model, adapter = await self._resolve(call.body.model)
        requests = call.requests(model, adapter)
        instance = await self._models.ready(model)
        echo = isinstance(call.body, CompletionBody) and call.body.echo
        if echo and instance.spec.decoder.cross_attention:
            raise InvalidArgument("UNSUPPORTED_FIELD", "echo needs a model that continues its prompt.")
        echoed = [await read_echo(instance, each) for each in requests] if echo else []
        answer = Answer(call, requests, instance.tokenizer, echoed)
        with Session(self._admission, request.headers.get(CALL_ID_HEADER) or answer.id) as session:
            await start(session, requests, whole=echo or not call.body.stream)
            if call.body.stream:
                return await _stream(request, session, answer, call.body.wants_usage)
            await answer.transcript.finish(session)
        return _respond(answer.whole())


async def _stream(request: web.Request, session: Session, answer: Answer, wants_usage: bool) -> web.StreamResponse:
    """The headers wait for the first output, so that a refused request still gets its status."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    try:
        async for batch in answer.transcript.follow(session):
            await response.prepare(request)
            await response.write(b"".join(map(_event, answer.chunks(batch))))
        await response.write((_event(answer.usage_chunk()) if wants_usage else b"") + b"data: [DONE]\n\n")
    except ConnectionError:
        pass  # The caller has gone.
    except Exception as error:
        if not response.prepared:
            raise
        await response.write(_event(_explain(error)[0]))
    return response


async def _body(request: web.Request) -> bytes:
    # A web page can post other types to a loopback port without the browser asking first.
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="send the header Content-Type: application/json")
    return await request.read()


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "enginehouse"}


def _event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def _respond(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def _explain(error: Exception) -> tuple[Json, int]:
    if not isinstance(error, ServiceError):
        log.error("Unexpected error", exc_info=error)
    failure = Failure.of(error)
    status = _STATUSES.get(failure.code, 500)
    return _error_body(status, failure.reason, failure.message), status


def _error_body(status: int, reason: str, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": reason}}
