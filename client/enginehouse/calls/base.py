"""The connections that all calls share."""

import os
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import grpc

from enginehouse.endpoint import Endpoint, Policy, Tls
from enginehouse.errors import Error, invalid
from enginehouse.transports import Asyncio, Transport
from enginehouse.values import Adapter, ModelVersion

DEFAULT_BUILDER = "127.0.0.1:50061"
DEFAULT_RUNTIME = "127.0.0.1:50062"

Labels = Mapping[str, str] | None
V = TypeVar("V", Adapter, ModelVersion)


class Connections:
    _transport: ClassVar[Transport] = Asyncio()

    def __init__(
        self,
        builder: str | Sequence[str] | None = None,
        runtime: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        tls: Tls | bool | None = None,
        timeout: float | None = None,
        retries: int = 2,
    ) -> None:
        """Each address is `HOST:PORT`, or several replicas. What is unset comes from `ENGINEHOUSE_*`.

        `timeout` limits each call, in seconds. `retries` counts further rounds over the replicas.
        """
        tls = tls_from_environment({}) if tls is None else tls
        token = (token or _setting("TOKEN") or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise invalid("INVALID_TOKEN", "The token must be one line of ASCII text.")
        if retries < 0 or (timeout is not None and not timeout > 0):
            raise invalid("INVALID_OPTION", "`retries` must be 0 or more, and `timeout` above 0 or None.")
        credentials = (Tls() if tls is True else tls).credentials() if tls else None
        policy = Policy(token, credentials, timeout, retries)
        self._builder = Endpoint("builder", builder or _setting("BUILDER") or DEFAULT_BUILDER, self._transport, policy)
        self._runtime = Endpoint("runtime", runtime or _setting("RUNTIME") or DEFAULT_RUNTIME, self._transport, policy)

    @property
    def builder_address(self) -> str:
        return ",".join(self._builder.addresses)

    @property
    def runtime_address(self) -> str:
        return ",".join(self._runtime.addresses)

    async def close(self) -> None:
        """Close the connections, which ends any calls in progress."""
        await self._builder.close()
        await self._runtime.close()

    def _sendable(self, messages: Iterator[Any]) -> Any:
        """Messages that are read from disk, without holding up an event loop."""

        async def read() -> AsyncGenerator[Any, None]:
            while (message := await self._transport.offload(next, messages, None)) is not None:
                yield message

        return self._transport.sendable(read())


def numbered(versions: Sequence[V], number: int, name: str) -> V:
    for version in versions:
        if version.version == number:
            return version
    kept = ", ".join(str(version.version) for version in versions)
    raise Error(grpc.StatusCode.NOT_FOUND, "VERSION_NOT_FOUND", f"{name!r} has no version {number}. It has: {kept}.")


def _setting(name: str) -> str | None:
    return os.environ.get(f"ENGINEHOUSE_{name}") or None


def tls_from_environment(overrides: Mapping[str, Any]) -> Tls | bool:
    # Servers read ENGINEHOUSE_TLS_CERT and ENGINEHOUSE_TLS_KEY, so a client's own have other names.
    files = [overrides.get(name) or _setting(name.upper()) for name in ("tls_ca", "client_cert", "client_key")]
    if any(files):
        return Tls(*files)
    return bool(overrides.get("tls")) or (_setting("TLS") or "").lower() not in ("", "0", "false", "no", "off")
