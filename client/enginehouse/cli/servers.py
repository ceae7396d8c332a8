"""`up`, and the private services behind `run`, `serve` and `bench`."""

import argparse
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from enginehouse.calls.base import DEFAULT_BUILDER, DEFAULT_RUNTIME
from enginehouse.cli import flags
from enginehouse.cli.building import describe
from enginehouse.cli.flags import Arguments, Parser
from enginehouse.cli.output import answer, note, note_device, note_unapplied
from enginehouse.cli.progress import Stages
from enginehouse.client import Client
from enginehouse.errors import Error
from enginehouse.files import local_path
from enginehouse.launch import Role, Service, Settings, home_folder, start_all, stop_all, throwaway, wait_or_cancel
from enginehouse.names import default_name
from enginehouse.values import Artifact, Model

# They steer a lasting service, or mean something else to a generation request.
_NOT_FOR_PRIVATE = ("priority", "request_id", "adapters", "traffic")


def up(parser: Parser) -> None:
    parser.epilog = "Both servers also read their ENGINEHOUSE_* variables: see `enginehouse runtime --help`."
    parser.handle(_up, connects=False)
    flags.add_home(parser)
    for role, default in (("builder", DEFAULT_BUILDER), ("runtime", DEFAULT_RUNTIME)):
        text = f"where the {role} listens (default {default}) [ENGINEHOUSE_{role.upper()}]"
        chosen = os.environ.get(f"ENGINEHOUSE_{role.upper()}") or default
        parser.add_argument(f"--{role}", metavar="HOST:PORT", default=chosen, help=text)
    parser.add_argument("--http-listen", metavar="HOST:PORT", help="also serve the HTTP APIs here")
    parser.add_argument("--allowed-roots", metavar="A,B", help="folders that are read in place, and not uploaded")


def _up(arguments: Arguments) -> int:
    shared = {"home": home_folder(arguments.home), "allowed_roots": arguments.allowed_roots}
    settings: dict[Role, Settings] = {
        "builder": {**shared, "listen": arguments.builder},
        "runtime": {**shared, "listen": arguments.runtime, "http_listen": arguments.http_listen},
    }
    with lasting(settings) as services:
        addresses = {name: address for service in services for name, address in service.addresses.items()}
        text = ", ".join(f"{name} on {address}" for name, address in addresses.items())
        answer(arguments, addresses, f"Serving {shared['home']}: {text}. Ctrl-C stops.")
        return wait_for_an_end(services)


def wait_for_an_end(services: list[Service]) -> int:
    while all(service.process.poll() is None for service in services):
        time.sleep(0.2)
    ended = next(service for service in services if service.process.returncode is not None)
    note(f"error: The {ended.role} ended with exit status {ended.process.returncode}.")
    return 1


@contextmanager
def lasting(settings: Mapping[Role, Settings]) -> Iterator[list[Service]]:
    """Services that others call, with the deployment's own variables."""
    services = start_all(settings)
    try:
        yield services
    finally:
        for service in services:
            service.process.terminate()  # unlike a closed pipe, this lets running calls finish
        with ExitStack() as stack:
            stack.callback(stop_all, services)
            for service in services:
                service.process.wait()


def add_private_options(parser: Parser) -> None:
    flags.add_home(parser)
    text = "the artifact's NAME or NAME:TAG (default: the source's name, with the tag `run`)"
    parser.add_argument("--name", metavar="TEXT", default=argparse.SUPPRESS, help=text)
    flags.BUILD.add_to(parser, _NOT_FOR_PRIVATE)
    flags.LOAD.add_to(parser, _NOT_FOR_PRIVATE)


def private_options(arguments: Arguments) -> tuple[dict[str, Any], dict[str, Any]]:
    return flags.BUILD.read(arguments, _NOT_FOR_PRIVATE), flags.LOAD.read(arguments, _NOT_FOR_PRIVATE)


@contextmanager
def private_model(arguments: Arguments, source: str) -> Iterator[tuple[Client, Model]]:
    """Build and serve a source with a queue and a pool of its own. Only the artifact outlasts the block."""
    _, load_options = private_options(arguments)
    with ExitStack() as stack:
        with Stages() as stages:
            stages.show("start")
            client = stack.enter_context(throwaway(arguments.home, runtime={"pool": private_pool()}))
            artifact, unapplied = private_build(client, arguments, source, stages)
            stages.show("load")
            model = client.load(artifact.name, artifact, **load_options)
            stack.callback(unload_quietly, client, model.name)
        note_served(artifact, model, unapplied)
        yield client, model


def private_pool() -> str:
    return f"run-{uuid.uuid4().hex[:12]}"


def private_build(client: Client, arguments: Arguments, source: str, stages: Stages) -> tuple[Artifact, dict[str, str]]:
    """Also gives the build's unapplied options."""
    options, _ = private_options(arguments)
    job = client.build(source, **options | {"name": options.get("name") or private_tag(source)})
    return wait_or_cancel(job, stages.event), job.get().unapplied_options


def note_served(artifact: Artifact, model: Model, unapplied: dict[str, str]) -> None:
    note(f"{describe(artifact)}; {model.backend} on {model.device}\n")
    note_device(model.device_reason)
    note_unapplied(unapplied | model.unapplied_options)


def private_tag(source: str) -> str:
    """Taking `latest` from another artifact would leave that one to the garbage collector."""
    path = local_path(source)
    return f"{default_name(path.as_posix() if path else source.removeprefix('random:')) or 'model'}:run"


def unload_quietly(client: Client, name: str) -> None:
    with suppress(Error):
        client.unload(name, adapters="drop")
