"""Server settings. Each is declared once, as a struct field, and becomes a flag and an `ENGINEHOUSE_*` variable."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta
from msgspec import inspect as types

from service_core.locations import Locations
from service_core.store import DEFAULT_CACHE_BYTES, Store


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """What the servers and `verify` take. A subclass adds fields, each with a description."""

    home: Annotated[Path, Meta(description="The folder for state and caches.")] = msgspec.field(
        default_factory=lambda: Path.home() / ".enginehouse"
    )
    store: Annotated[str, Meta(description="The store: a folder or an s3:// prefix. By default, HOME/store.")] = ""
    cache_bytes: Annotated[int, Meta(ge=0, description="The most that is kept of downloads from S3.")] = (
        DEFAULT_CACHE_BYTES
    )
    allowed_roots: Annotated[
        tuple[Path, ...], Meta(description="Folders on this machine that callers may name as sources.")
    ] = ()
    allowed_buckets: Annotated[
        tuple[str, ...], Meta(description="s3:// prefixes that callers may name as sources.")
    ] = ()
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="The least severe log lines to write.")
    ] = "info"
    metrics_listen: Annotated[str, Meta(description="HOST:PORT for Prometheus metrics. Off by default.")] = ""
    stop_with_stdin: Annotated[
        bool, Meta(description="Stop when standard input, a pipe, closes: so the server ends with its parent.")
    ] = False

    @property
    def store_url(self) -> str:
        return self.store or str(self.home / "store")

    def open_store(self) -> Store:
        return Store(self.store_url, self.home / "cache", self.cache_bytes)

    def open_locations(self, store: Store) -> Locations:
        return Locations(store, self.home / "cache", self.allowed_roots, self.allowed_buckets)


class ServerSettings(Settings, frozen=True, kw_only=True):
    """What a builder, a worker and a runtime take."""

    listen: Annotated[str, Meta(description="HOST:PORT for gRPC; port 0 picks a free one.")] = "127.0.0.1:0"
    health_listen: Annotated[
        str, Meta(description="HOST:PORT for health checks alone, without TLS. Off by default.")
    ] = ""
    tls_cert: Annotated[Path | None, Meta(description="A PEM certificate chain; turns TLS on.")] = None
    tls_key: Annotated[Path | None, Meta(description="The certificate's PEM private key.")] = None
    tls_client_ca: Annotated[
        Path | None, Meta(description="PEM authorities, one of which must have signed each client's certificate.")
    ] = None
    tokens_file: Annotated[
        Path | None, Meta(description="Bearer tokens, one `generate TOKEN` or `manage TOKEN` a line.")
    ] = None
    allow_unauthenticated: Annotated[
        bool, Meta(description="Listen beyond loopback with neither tokens nor client certificates.")
    ] = False
    otlp_endpoint: Annotated[
        str, Meta(description="The URL of an OTLP receiver over gRPC, for OpenTelemetry traces. Off by default.")
    ] = ""
    drain_seconds: Annotated[
        float, Meta(ge=0, description="How long running calls may take to finish after SIGTERM.")
    ] = 30.0


S = TypeVar("S", bound=Settings)


def read_settings(kind: type[S], program: str, argv: Sequence[str] | None = None, **defaults: str) -> S:
    """Flags come before variables, those before `defaults`. A bad value ends the program, naming its flag."""
    parser = argparse.ArgumentParser(prog=program, description=kind.__doc__, allow_abbrev=False)
    info = types.type_info(kind)
    assert isinstance(info, types.StructType)
    values: dict[str, Any] = dict(defaults)
    for field in info.fields:
        assert isinstance(field.type, types.Metadata), f"{field.name} needs a description"
        _add_flag(parser, field, field.type, defaults.get(field.name, field.default))
        if text := os.environ.get(_variable(field.name)):
            values[field.name] = _from_variable(field.type.type, text)
    values |= vars(parser.parse_args(argv))
    try:
        return msgspec.convert(values, kind, strict=False, dec_hook=_path)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        name = re.split(r"\W", place)[0]
        parser.error(f"{_flag(name)} ({_variable(name)}) cannot be {values[name]!r}: {problem}")


def _add_flag(parser: argparse.ArgumentParser, field: types.Field, meta: types.Metadata, default: object) -> None:
    options: dict[str, Any] = {}
    notes = _variable(field.name)
    if isinstance(meta.type, types.BoolType):
        options = {"action": argparse.BooleanOptionalAction}
    elif isinstance(meta.type, types.VarTupleType):
        options = {"action": "extend", "type": _split, "metavar": "A,B"}
    elif isinstance(meta.type, types.LiteralType):
        options = {"choices": meta.type.values}
    if default and default is not msgspec.NODEFAULT:
        notes += f"; default {default}"
    description = (meta.extra_json_schema or {})["description"]
    parser.add_argument(_flag(field.name), default=argparse.SUPPRESS, help=f"{description} [{notes}]", **options)


def _from_variable(kind: types.Type, text: str) -> object:
    return _split(text) if isinstance(kind, types.VarTupleType) else text


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _path(_: type, text: str) -> Path:
    return Path(text).expanduser().absolute()


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return "ENGINEHOUSE_" + name.upper()
