"""The HTTP handlers."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from aiohttp import web

from runtime_service.api.anthropic.answers import MessageWriter
from runtime_service.api.anthropic.bodies import MessagesBody, read_messages
from runtime_service.api.http import audio, guard, names
from runtime_service.api.http.calls import Call, Writer
from runtime_service.api.http.pooling import EmbeddingsBody, PooledBody, RerankBody, read_pooled
from runtime_service.api.http.streams import stream_answer
from runtime_service.api.openai.answers import Answer
from runtime_service.api.openai.bodies import CompletionBody, read_chat, read_completion
from runtime_service.api.openai.offsets import Echo, read_echo
from runtime_service.api.openai.response_answers import ResponseWriter
from runtime_service.api.openai.response_bodies import ResponsesBody, read_response
from runtime_service.api.pooling import pool
from runtime_service.api.transcripts import deadline_passed, one_side, start
from runtime_service.api.vllm import tokens as vllm
from runtime_service.models.catalog import Models
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.admission import Admission
from runtime_service.requests.costs import AnswerLimit, logprob_bytes, option_entries
from runtime_service.requests.inputs import Request
from runtime_service.requests.session import Session
from service_core import lanes
from service_core.errors import InvalidArgument, Unavailable
from service_core.rpc.auth import Tokens
from service_core.rpc.health import shutting_down
from service_core.rpc.wire import MAX_REQUEST_BYTES

T = TypeVar("T")

# For the lanes, in microseconds.
_BODY_BYTES_PER_COST = 8
_PROMPT_COST = 16


def application(models: Models, admission: Admission, tokens: Tokens, healthy: asyncio.Event) -> web.Application:
    routes = Routes(models, admission, healthy)
    app = web.Application(middlewares=[guard.guard(tokens)], client_max_size=MAX_REQUEST_BYTES)
    app.router.add_get("/v1/models", routes.list_models)
    app.router.add_get("/v1/models/{id:.+}", routes.get_model)
    app.router.add_post("/v1/completions", routes.complete)
    app.router.add_post("/v1/chat/completions", routes.chat)
    app.router.add_post("/v1/embeddings", routes.embed)
    app.router.add_post("/v1/rerank", routes.rerank)
    app.router.add_post("/v1/audio/transcriptions", routes.transcribe)
    app.router.add_post("/v1/audio/translations", routes.translate)
    app.router.add_post("/v1/responses", routes.respond)
    app.router.add_post(guard.MESSAGES_PATH, routes.message)
    app.router.add_post(f"{guard.MESSAGES_PATH}/count_tokens", routes.count_tokens)
    app.router.add_get(guard.HEALTH_PATH, routes.health)
    app.router.add_post("/tokenize", routes.tokenize)
    app.router.add_post("/detokenize", routes.detokenize)
    return app


class Routes:
    def __init__(self, models: Models, admission: Admission, healthy: asyncio.Event) -> None:
        self._models = models
        self._admission = admission
        self._healthy = healthy

    async def health(self, request: web.Request) -> web.Response:
        if self._admission.draining.is_set():
            raise shutting_down()
        if not self._healthy.is_set():
            raise Unavailable("NOT_READY", "The runtime's models are loading, or have all failed.")
        return guard.respond(b"{}")

    async def list_models(self, request: web.Request) -> web.Response:
        return guard.respond(msgspec.json.encode({"object": "list", "data": names.listing(self._models)}))

    async def get_model(self, request: web.Request) -> web.Response:
        model, adapter = await names.resolve(self._models, model_id := request.match_info["id"])
        return guard.respond(msgspec.json.encode(names.card(self._models, model_id, model, bool(adapter))))

    async def complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, read_completion)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, read_chat)

    async def respond(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, read_response)

    async def message(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, read_messages)

    async def embed(self, request: web.Request) -> web.Response:
        return await self._pool(request, EmbeddingsBody)

    async def rerank(self, request: web.Request) -> web.Response:
        return await self._pool(request, RerankBody)

    async def transcribe(self, request: web.Request) -> web.StreamResponse:
        return await audio.hear(self._models, self._admission, False, request)

    async def translate(self, request: web.Request) -> web.StreamResponse:
        return await audio.hear(self._models, self._admission, True, request)

    async def count_tokens(self, request: web.Request) -> web.Response:
        _, instance, (only,) = await self._translate(await _body(request), read_messages)
        assert only.chat
        ids = await self._admission.tokenize(instance, only.chat)
        return guard.respond(msgspec.json.encode({"input_tokens": len(ids)}))

    async def tokenize(self, request: web.Request) -> web.Response:
        body, prompt = await _read(await _body(request), vllm.read_tokenize)
        instance = await self._named(body.model)
        ids = await self._admission.tokenize(instance, prompt, body.add_special_tokens is not False)
        return guard.respond(await vllm.write_tokens(instance, body, ids))

    async def detokenize(self, request: web.Request) -> web.Response:
        body = await _read(await _body(request), vllm.read_detokenize)
        return guard.respond(await vllm.detokenize(await self._named(body.model), body.tokens))

    async def _answer(self, request: web.Request, read: Callable[[bytes], Call]) -> web.StreamResponse:
        data, arrival = await _body(request), time.monotonic()
        call, instance, requests = await self._translate(data, read)
        limit = self._admission.answer_limit()
        answer = await _writer(call, instance, requests, limit)
        with Session(self._admission, guard.CALL_ID.get(), limit, arrival, answer.transcript.admit) as session:
            await start(session, requests, whole=_echoes_prompt(call) or not call.body.stream)
            if call.body.stream:
                return await stream_answer(request, session, answer)
            await answer.transcript.finish(session)
        return guard.respond(await lanes.run(requests[0].model, answer.cost(), answer.whole))

    async def _pool(self, request: web.Request, kind: type[PooledBody]) -> web.Response:
        data = await _body(request)
        body = await _read(data, lambda data: read_pooled(data, kind))
        model, adapter = await names.resolve(self._models, body.model)
        asked = await lanes.run(model, len(data) // _BODY_BYTES_PER_COST, body.request, model, adapter)
        values, summary = await pool(self._admission, asked, guard.CALL_ID.get())
        cost = (values.size + len(data)) // _BODY_BYTES_PER_COST
        return guard.respond(await lanes.run(model, cost, body.answer, model, values, summary))

    async def _translate(self, data: bytes, read: Callable[[bytes], Call]) -> tuple[Call, ModelInstance, list[Request]]:
        call = await _read(data, read)
        model, adapter = await names.resolve(self._models, call.body.model)
        call.body.model = call.body.model or model
        call.body.session_id = one_side(call.body.session_id)
        routing = self._models.route(model, call.body.session_id, bool(adapter or call.body.prompt_table))
        instance = await (routing if self._models.serving(model) else _in_time(routing, call.options.deadline_seconds))
        cost = len(data) // _BODY_BYTES_PER_COST
        cost += len(call.prompts) * (_PROMPT_COST + option_entries(call.options) // 16)
        return call, instance, await lanes.run(model, cost, call.requests, model, adapter)

    async def _named(self, model_id: str) -> ModelInstance:
        return await self._models.ready((await names.resolve(self._models, model_id))[0])


async def _in_time(waiting: Awaitable[T], deadline_seconds: float | None) -> T:
    try:
        return await asyncio.wait_for(waiting, deadline_seconds)
    except asyncio.TimeoutError:
        raise deadline_passed() from None


async def _writer(call: Call, instance: ModelInstance, requests: list[Request], limit: AnswerLimit) -> Writer:
    if isinstance(call.body, ResponsesBody):
        return ResponseWriter(call.body, call.options)
    if isinstance(call.body, MessagesBody):
        return MessageWriter(call.body.model, call.body.thinking.display == "omitted")
    echoed = await _echoes(instance, requests, limit) if _echoes_prompt(call) else []
    return Answer(call, requests, instance, echoed, limit)


def _echoes_prompt(call: Call) -> bool:
    return isinstance(call.body, CompletionBody) and call.body.echo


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


async def _body(request: web.Request) -> bytes:
    # A web page can post other types to a loopback port without the browser asking first.
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="send the header Content-Type: application/json")
    return await request.read()


async def _read(data: bytes, read: Callable[[bytes], T]) -> T:
    return await lanes.run("", len(data) // _BODY_BYTES_PER_COST, read, data)
