"""Wraps a servicer's methods: checks the token and the request's limits, and turns exceptions into statuses."""

import contextlib
import inspect
import math
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from enginehouse.errors import REASON_KEY, RETRY_KEY
from enginehouse.schema import streams
from service_core.rpc import failures, wire
from service_core.rpc.auth import Tokens
from service_core.rpc.caller import Role
from service_core.rpc.limits import check_limits
from service_core.rpc.messages import refuse_unknown_fields

Context = grpc.aio.ServicerContext[Any, Any]
_OWN_PACKAGE = "enginehouse.v1"
# Clients drop trailing metadata beyond 8 KiB, counted after percent-encoding.
_MAX_DETAILS_BYTES = 7000

_HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def method_handler(method: MethodDescriptor, behaviour: Any, tokens: Tokens, role: Role | None) -> Any:
    """Without a role, anyone may call. Requests arrive as bytes, so that none is parsed before its token is checked."""
    kind, (client_streams, server_streams) = GetMessageClass(method.input_type), streams(method)
    # Of other projects' protocols, we declare only the part that we use.
    own = method.containing_service.file.package == _OWN_PACKAGE

    async def read(data: bytes) -> Message:
        message = await wire.parse(data, kind)
        if own:
            refuse_unknown_fields(message)
            check_limits(message)
        return message

    def check_token(context: Context) -> None:
        if role:
            headers = {key: str(value) for key, value in reversed(tuple(context.invocation_metadata() or ()))}
            tokens.enter(headers.get("authorization"), role, headers)

    async def read_each(messages: AsyncIterator[bytes], context: Context) -> AsyncIterator[Message]:
        async for data in messages:
            # A two-way stream brings new requests, and can outlive its token. An upload is one request.
            if server_streams:
                check_token(context)
            yield await read(data)

    async def accept(request: Any, context: Context) -> Any:
        check_token(context)
        return read_each(request, context) if client_streams else await read(request)

    async def call(request: Any, context: Context) -> Any:
        try:
            return await behaviour(await accept(request, context), context)
        except Exception as error:
            await _abort(context, method, error)

    async def stream(request: Any, context: Context) -> None:
        try:
            async with contextlib.aclosing(behaviour(await accept(request, context), context)) as responses:
                async for response in responses:
                    await context.write(response)
        except Exception as error:
            await _abort(context, method, error)

    return _HANDLER_KINDS[streams(method)](
        stream if inspect.isasyncgenfunction(behaviour) else call,
        response_serializer=GetMessageClass(method.output_type).SerializeToString,
    )


def header(context: Context, name: str) -> str | None:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == name), None)


def call_id(context: Context) -> str:
    return failures.call_id(header(context, failures.CALL_ID_HEADER))


async def _abort(context: Context, method: MethodDescriptor, error: Exception) -> None:
    if isinstance(error, grpc.aio.AbortError):
        raise error
    if isinstance(error, grpc.aio.InternalError):
        return  # A write to a caller that has gone.
    failure = failures.report(method.name, error, call_id(context))
    metadata = [(REASON_KEY, failure.reason)]
    if failure.retry_seconds:
        metadata.append((RETRY_KEY, str(math.ceil(failure.retry_seconds))))
    await context.abort(grpc.StatusCode[failure.code], _shortened(failure.message), tuple(metadata))


def _shortened(message: str) -> str:
    size = 0
    for end, character in enumerate(message):
        size += 1 if " " <= character <= "~" and character != "%" else 3 * len(character.encode(errors="replace"))
        if size > _MAX_DETAILS_BYTES:
            return message[:end] + " ..."
    return message
