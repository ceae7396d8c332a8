"""Wraps a servicer's methods: checks the caller's token, and turns exceptions into statuses."""

import contextlib
import errno
import inspect
import logging
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodDescriptorProto
from google.protobuf.message_factory import GetMessageClass
from prometheus_client import Counter

from service_core.errors import ResourceExhausted, ServiceError
from service_core.failure import Failure
from service_core.rpc.auth import Role, Tokens
from service_core.rpc.messages import refuse_unknown_fields

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
REASON_KEY = "enginehouse-reason"
_OWN_PACKAGE = "enginehouse.v1"
# Clients drop trailing metadata beyond 8 KiB, counted after percent-encoding.
_MAX_DETAILS_BYTES = 7000
_FAILURES = Counter("enginehouse_rpc_failures", "Calls that ended with an error.", ["method", "reason"])

_HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def method_handler(method: MethodDescriptor, behaviour: Any, tokens: Tokens, role: Role) -> Any:
    shape = MethodDescriptorProto()
    method.CopyToProto(shape)
    # Of other projects' protocols, we declare only the part that we use.
    strict = not shape.client_streaming and method.containing_service.file.package == _OWN_PACKAGE

    def check(request: Any, context: Context) -> None:
        if tokens.required:
            tokens.check(header(context, "authorization"), role)
        if strict:
            refuse_unknown_fields(request)

    async def call(request: Any, context: Context) -> Any:
        try:
            check(request, context)
            return await behaviour(request, context)
        except Exception as error:
            await _abort(context, method, error)

    async def stream(request: Any, context: Context) -> None:
        try:
            check(request, context)
            async with contextlib.aclosing(behaviour(request, context)) as responses:
                async for response in responses:
                    await context.write(response)
        except Exception as error:
            await _abort(context, method, error)

    return _HANDLER_KINDS[shape.client_streaming, shape.server_streaming](
        stream if inspect.isasyncgenfunction(behaviour) else call,
        request_deserializer=GetMessageClass(method.input_type).FromString,
        response_serializer=GetMessageClass(method.output_type).SerializeToString,
    )


def header(context: Context, name: str) -> str | None:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == name), None)


async def _abort(context: Context, method: MethodDescriptor, error: Exception) -> None:
    if isinstance(error, grpc.aio.AbortError):
        raise error
    if isinstance(error, grpc.aio.InternalError):
        return  # A write to a caller that has gone.
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = ResourceExhausted("DISK_FULL", "The server's disk is full. Free some space and try again.")
    if not isinstance(error, ServiceError):
        log.error("Unexpected error", exc_info=error, extra={"method": method.name})
    failure = Failure.of(error)
    _FAILURES.labels(method.name, failure.reason).inc()
    await context.abort(grpc.StatusCode[failure.code], _shortened(failure.message), ((REASON_KEY, failure.reason),))


def _shortened(message: str) -> str:
    size = 0
    for end, character in enumerate(message):
        size += 1 if " " <= character <= "~" and character != "%" else 3 * len(character.encode(errors="replace"))
        if size > _MAX_DETAILS_BYTES:
            return message[:end] + " ..."
    return message
