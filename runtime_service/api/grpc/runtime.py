"""`RuntimeService`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from enginehouse.v1 import generation_pb2
from enginehouse.v1 import runtime_pb2 as pb
from runtime_service.api.grpc.deltas import MAX_ONCE_LOGITS_BYTES, responses, whole_sequences
from runtime_service.api.grpc.models import ModelServicer
from runtime_service.api.grpc.weights import WeightServicer
from runtime_service.chat.conversation import Chat
from runtime_service.models.catalog import Models
from runtime_service.models.replicas import Replicas
from runtime_service.requests import prompts
from runtime_service.requests.admission import Admission
from runtime_service.requests.inputs import Request
from runtime_service.requests.session import Session, generate, stream
from service_core import lanes
from service_core.errors import InvalidArgument, PermissionDenied, ServiceError, Unauthenticated
from service_core.rpc.handlers import Context, call_id
from service_core.rpc.health import shutting_down
from service_core.rpc.messages import refuse_unknown_fields, to_message, to_struct
from service_core.store.history import History

# A `generate` token may call these.
GENERATE_METHODS = ("GetModel", "ListModels", "Tokenize", "Generate", "GenerateStream", "GenerateOnce")
# In microseconds, to convert one of a chat's messages.
_MESSAGE_COST = 4
_CHAT_BYTES_PER_COST = 64


class RuntimeServicer(ModelServicer, WeightServicer):
    def __init__(self, models: Models, admission: Admission, history: History, replicas: Replicas) -> None:
        super().__init__(models, history, replicas, admission.draining)
        self._admission = admission

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        if request.WhichOneof("input") is None:
            raise InvalidArgument("PROMPT_EMPTY", "Give text or chat.")
        prompt: str | Chat = request.text
        if request.HasField("chat"):
            prompt = await lanes.run("", _chat_cost(request.chat), to_struct, request.chat, Chat)
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        instance = await self._models.ready(request.model)
        ids = await self._admission.tokenize(instance, prompt, special, tuple(request.images))
        return pb.TokenizeResponse(token_ids=ids)

    async def Generate(
        self, requests: AsyncIterator[pb.GenerateRequest], context: Context
    ) -> AsyncIterator[pb.GenerateResponse]:
        with Session(self._admission, call_id(context)) as session, contextlib.ExitStack() as tasks:
            reading = asyncio.create_task(_read(requests, session))
            tasks.callback(reading.cancel)
            tasks.callback(asyncio.create_task(self._complete_when_draining(session)).cancel)
            async for batch in session.deltas():
                for response in responses(batch, pb.GenerateResponse):
                    yield response
            if not reading.done():
                raise shutting_down()
            reading.result()

    async def GenerateStream(
        self, request: pb.GenerateStreamRequest, context: Context
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        batches = stream(self._admission, await _request(request.request), call_id(context))
        async with contextlib.aclosing(batches):
            async for batch in batches:
                for response in responses(batch, pb.GenerateStreamResponse):
                    yield response

    async def GenerateOnce(self, request: pb.GenerateOnceRequest, context: Context) -> pb.GenerateOnceResponse:
        limit = self._admission.answer_limit(MAX_ONCE_LOGITS_BYTES)
        deltas, summary = await generate(self._admission, await _request(request.request), call_id(context), limit)
        sequences = await lanes.run("", sum(delta.cost for delta in deltas), whole_sequences, deltas)
        return pb.GenerateOnceResponse(sequences=sequences, summary=to_message(summary, generation_pb2.Summary))

    async def _complete_when_draining(self, session: Session) -> None:
        """A stream that its caller keeps open must not hold up a shutdown."""
        await self._admission.draining.wait()
        session.complete()


async def _read(messages: AsyncIterator[pb.GenerateRequest], session: Session) -> None:
    try:
        async for message in messages:
            async for submission in lanes.paced(message.submissions):
                session.submit(submission.request_id, await _request_or_error(submission), submission.whole)
            async for request_id in lanes.paced(message.cancels):
                session.cancel(request_id)
    except (Unauthenticated, PermissionDenied):
        # The token was revoked. This ends the stream once the requests that have begun have finished.
        raise
    except Exception as error:
        session.abort(error)
    finally:
        session.complete()


async def _request_or_error(submission: pb.Submission) -> Request | ServiceError:
    try:
        refuse_unknown_fields(submission)
        return await _request(submission.request)
    except ServiceError as error:
        return error


def _chat_cost(chat: generation_pb2.Chat) -> int:
    return _MESSAGE_COST * (len(chat.messages) + len(chat.tools)) + chat.ByteSize() // _CHAT_BYTES_PER_COST


async def _request(message: generation_pb2.Request) -> Request:
    prompts.check_id_count(ids := len(message.token_ids.ids))
    # The next submission waits for this one, so only what is far from ordinary goes to a thread.
    cost = (message.options.ByteSize() + _chat_cost(message.chat)) // 8
    return await lanes.run("", cost + (ids + len(message.encoder_mask)) // 128, to_struct, message, Request)
