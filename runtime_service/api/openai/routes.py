"""The HTTP handlers."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from runtime_service.adapters import registry
from runtime_service.api.openai import guard
from runtime_service.api.openai.answers import Answer, Json, event
from runtime_service.api.openai.bodies import Call, CompletionBody, read_chat, read_completion
from runtime_service.api.openai.offsets import Echo, read_echo
from runtime_service.api.transcripts import deadline_passed, start
from runtime_service.models.catalog import Models
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.admission import Admission
from runtime_service.requests.costs import AnswerLimit, logprob_bytes, option_entries
from runtime_service.requests.inputs import Request
from runtime_service.requests.session import Session
from service_core import lanes
from service_core.errors import InvalidArgument
from service_core.rpc.auth import Tokens
from service_core.rpc.wire import MAX_REQUEST_BYTES

# For the lanes, in microseconds.
_BODY_BYTES_PER_COST = 8
_PROMPT_COST = 16


def application(models: Models, admission: Admission, tokens: Tokens) -> web.Application:
    routes = Routes(models, admission)
    app = web.Application(middlewares=[guard.guard(tokens)], client_max_size=MAX_REQUEST_BYTES)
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
        return guard.respond(msgspec.json.encode({"object": "list", "data": [_model(name) for name in names]}))

    async def get_model(self, request: web.Request) -> web.Response:
        await self._resolve(request.match_info["id"])
        return guard.respond(msgspec.json.encode(_model(request.match_info["id"])))

    async def complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, read_completion)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, read_chat)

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

    async def _answer(self, request: web.Request, read: Callable[[bytes], Call]) -> web.StreamResponse:
        data, arrival = await _body(request), time.monotonic()
        call = await lanes.run("", cost := len(data) // _BODY_BYTES_PER_COST, read, data)
        model, adapter = await self._resolve(call.body.model)
        instance = self._models.serving(model) or await self._ready(model, call.options.deadline_seconds)
        cost += len(call.prompts) * (_PROMPT_COST + option_entries(call.options) // 16)
        continues_prompt = not instance.spec.decoder.cross_attention
        requests = await lanes.run(model, cost, call.requests, model, adapter, continues_prompt)
        limit = self._admission.answer_limit()
        echo = isinstance(call.body, CompletionBody) and call.body.echo
        answer = Answer(call, requests, instance.tokenizer, await _echoes(instance, requests, limit) if echo else [])
        with Session(self._admission, guard.CALL_ID.get(), limit, arrival) as session:
            await start(session, requests, whole=echo or not call.body.stream)
            if call.body.stream:
                return await _stream(request, session, answer)
            await answer.transcript.finish(session)
        return guard.respond(await lanes.run(model, answer.cost(), answer.whole))

    async def _ready(self, model: str, deadline_seconds: float | None) -> ModelInstance:
        try:
            return await asyncio.wait_for(self._models.ready(model), deadline_seconds)
        except asyncio.TimeoutError:
            raise deadline_passed() from None


async def _echoes(instance: ModelInstance, requests: list[Request], limit: AnswerLimit) -> list[Echo]:
    if instance.spec.decoder.cross_attention:
        raise InvalidArgument("UNSUPPORTED_FIELD", "echo needs a model that continues its prompt.")
    echoes = []
    async for request in lanes.paced(requests):
        echoes.append(echo := await read_echo(instance, request))
        # The prompt's log probabilities are computed once, and written again for each further sequence.
        n, scores = request.options.n, len(echo.token_ids) * logprob_bytes(request.options.logprobs)
        if n <= instance.limits.max_batch_size:
            limit.reserve(n * len(echo.text) + (n - 1) * scores)
    return echoes


async def _stream(request: web.Request, session: Session, answer: Answer) -> web.StreamResponse:
    """The headers wait for the first output, so that a refused request still gets its status."""
    response = web.StreamResponse(headers=guard.headers("text/event-stream") | {"Cache-Control": "no-cache"})
    try:
        async for batch in answer.transcript.follow(session):
            await response.prepare(request)
            await response.write(await lanes.run("", answer.cost(batch), answer.chunks, batch))
        await response.write(answer.last_chunks())
    except ConnectionError:
        pass  # The caller has gone.
    except Exception as error:
        if not response.prepared:
            raise
        await response.write(event(guard.explain(request, error)[0]))
    return response


async def _body(request: web.Request) -> bytes:
    # A web page can post other types to a loopback port without the browser asking first.
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="send the header Content-Type: application/json")
    return await request.read()


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "enginehouse"}
