"""Calls to one server or its replicas: credentials, balancing, and retries of what is safe to repeat."""

import itertools
import os
import random
import re
import sys
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from enginehouse.encoding import fill
from enginehouse.errors import Error, invalid
from enginehouse.schema import streams
from enginehouse.transports import Transport
from enginehouse.v1 import adapter_pb2, artifact_pb2, builder_pb2, pooling_pb2, runtime_pb2

METHODS = {
    method.name: method
    for module in (builder_pb2, artifact_pb2, runtime_pb2, pooling_pb2, adapter_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
# A repeat of these could fail, or undo another caller's work, if the first attempt was carried out.
_NOT_REPEATABLE = {"TagArtifact", "DeleteArtifact", "CollectGarbage", "UnloadModel", "DeleteAdapter"}
_NOT_REPEATABLE |= {"PromoteCanary", "CancelCanary"}


def keepalive(seconds: float = 60) -> list[tuple[str, int]]:
    """Options with which either end of a connection notices, within this time, that the other has gone silent."""
    half = round(seconds * 500)
    return [
        ("grpc.keepalive_time_ms", half),
        # The wait for a ping's answer. Later gRPC releases read the second, whose default is a minute.
        ("grpc.keepalive_timeout_ms", half),
        ("grpc.http2.ping_timeout_ms", half),
        ("grpc.http2.max_pings_without_data", 0),
    ]


_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    *keepalive(),
    # Otherwise a new client inherits another's connection, and with it the back-off from an earlier failure.
    ("grpc.use_local_subchannel_pool", 1),
]
# gRPC would take a missing port as 443, and a URL as a host's name.
_ADDRESS = re.compile(r"unix(-abstract)?:.+|(?!https?://)\S+:\d+")
_LOOPBACK = ("127.", "localhost:", "[::1]", "unix:")

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, the system's authorities are trusted; `cert` and `key` are for mutual TLS."""

    ca: FilePath | None = None
    cert: FilePath | None = None
    key: FilePath | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert) != bool(self.key):
            raise invalid("INVALID_TLS", "Mutual TLS needs both a certificate and its key.")
        try:
            pems = [Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert)]
        except OSError as error:
            raise invalid("INVALID_TLS", f"Cannot read the TLS file {error.filename}: {error.strerror}.") from None
        return grpc.ssl_channel_credentials(*pems)


@dataclass(frozen=True)
class Policy:
    token: str | None
    credentials: grpc.ChannelCredentials | None
    timeout: float | None
    retries: int


class Endpoint:
    def __init__(self, role: str, addresses: str | Sequence[str], transport: Transport, policy: Policy) -> None:
        listed = addresses.split(",") if isinstance(addresses, str) else addresses
        self.addresses = [address.strip() for address in listed if address.strip()]
        if not self.addresses or not all(map(_ADDRESS.fullmatch, self.addresses)):
            raise invalid("INVALID_ADDRESS", f"Give the {role}'s address as HOST:PORT, not {addresses!r}.")
        self.transport = transport
        self._role = role
        self._policy = policy
        self._metadata = [("authorization", f"Bearer {policy.token}")] if policy.token else []
        self._channels: dict[str, Any] = {}
        self._turns = itertools.count(random.randrange(len(self.addresses)))

    async def call(self, method: str, /, **fields: Any) -> Any:
        """Make a unary call whose request has these fields."""
        request = fill(GetMessageClass(METHODS[method].input_type)(), fields)
        return await self.send(method, lambda: request)

    async def send(self, method: str, request: Callable[[], Any]) -> Any:
        """Make a call that has one response. `request` gives its message, or messages, for each attempt."""
        attempts = Attempts(self, repeatable=method not in _NOT_REPEATABLE)
        while True:
            try:
                return await self.transport.wait(self.start(attempts.address, method, request()))
            except grpc.RpcError as failure:
                await attempts.advance(failure)

    async def stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        """Yield a call's responses. It is retried only until the first has arrived."""
        attempts = Attempts(self)
        while True:
            call = self.start(attempts.address, method, request)
            try:
                while (response := await self.transport.read(call)) is not None:
                    attempts.commit()
                    yield response
                return
            except grpc.RpcError as failure:
                await attempts.advance(failure)
            finally:
                call.cancel()

    async def pages(self, method: str, entries: str, limit: int | None = None, /, **fields: Any) -> list[Any]:
        found: list[Any] = []
        async with aclosing(self.each_page(method, **fields)) as pages:
            async for page in pages:
                found += getattr(page, entries)
                if limit is not None and len(found) >= limit:
                    break
        return found[:limit]

    async def each_page(self, method: str, /, **fields: Any) -> AsyncGenerator[Any, None]:
        token = ""
        while True:
            yield (page := await self.call(method, page_token=token, **fields))
            if not (token := page.next_page_token):
                return

    def start(self, address: str, name: str, request: Any) -> Any:
        method = METHODS[name]
        kinds = ["stream" if many else "unary" for many in streams(method)]
        invoke = getattr(self._channel(address), "_".join(kinds))(
            f"/{method.containing_service.full_name}/{name}",
            request_serializer=lambda message: message.SerializeToString(),
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )
        call = invoke(request, metadata=self._metadata + _trace_context(), timeout=self._policy.timeout)
        return self.transport.sending(call) if kinds[0] == "stream" else call

    def route(self, after: str | None) -> Iterator[tuple[str, float]]:
        """The addresses to try, each with the pause before it: every replica in turn, for some rounds."""
        first = (self.addresses.index(after) + 1 if after else next(self._turns)) % len(self.addresses)
        order = self.addresses[first:] + self.addresses[:first]
        for retry in range(self._policy.retries + 1):
            yield order[0], min(0.1 * 2**retry, 2.0) if retry else 0.0
            yield from ((address, 0.0) for address in order[1:])

    def describe(self, address: str) -> str:
        return f"the {self._role} at {address}"

    async def close(self) -> None:
        while self._channels:
            await self.transport.wait(self._channels.popitem()[1].close())

    def _channel(self, address: str) -> Any:
        """Opened on first use, since an asyncio channel belongs to the loop that is running."""
        if address not in self._channels:
            options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not address.startswith(_LOOPBACK)))]
            channels, credentials = self.transport.channels, self._policy.credentials
            if credentials is None:
                self._channels[address] = channels.insecure_channel(address, options)
            else:
                self._channels[address] = channels.secure_channel(address, credentials, options)
        return self._channels[address]


class Attempts:
    """Decides whether a failed call is tried again, and where."""

    def __init__(self, endpoint: Endpoint, repeatable: bool = True, after: str | None = None) -> None:
        self._endpoint = endpoint
        self._repeatable = repeatable
        self._route = endpoint.route(after)
        self.address, _ = next(self._route)

    def commit(self) -> None:
        """The caller has seen output, which another attempt would repeat."""
        self._route = iter(())

    async def advance(self, failure: grpc.RpcError) -> None:
        """Move to the next attempt, or raise the failure."""
        error = Error.from_call(failure, self._endpoint.describe(self.address))
        safe = error.reason == "UNREACHABLE" or (self._repeatable and error.code is grpc.StatusCode.UNAVAILABLE)
        following = next(self._route, None) if safe else None
        # A server that gave its own reason is not asked twice; only the other replicas are.
        if following is None or (following[1] and not error.is_connection_failure):
            raise error from None
        self.address, pause = following
        await self._endpoint.transport.sleep(pause)


def _trace_context() -> list[tuple[str, str]]:
    """The W3C headers of the present span, in a program that uses OpenTelemetry."""
    if "opentelemetry.trace" not in sys.modules:
        return []
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return list(headers.items())
