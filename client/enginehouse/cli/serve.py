"""`serve`: one source, from its build to a runtime that answers gRPC and HTTP."""

import os
import re
from contextlib import ExitStack

from enginehouse.calls.base import DEFAULT_RUNTIME
from enginehouse.cli.building import SOURCE_HELP
from enginehouse.cli.flags import Arguments, Parser
from enginehouse.cli.output import answer
from enginehouse.cli.progress import Stages
from enginehouse.cli.servers import (
    add_private_options,
    lasting,
    note_served,
    private_build,
    private_options,
    private_pool,
    unload_quietly,
    wait_for_an_end,
)
from enginehouse.client import Client
from enginehouse.files import local_path
from enginehouse.launch import home_folder, throwaway

_DEFAULT_HTTP = "127.0.0.1:8000"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_ALIAS = re.compile(r"[^:\s]+")


def serve(parser: Parser) -> None:
    parser.epilog = "The runtime also reads its ENGINEHOUSE_* variables: see `enginehouse runtime --help`."
    parser.add_argument("source", help=SOURCE_HELP)
    parser.handle(_serve, connects=False)
    for flag, variable, default, what in (
        ("--runtime", "ENGINEHOUSE_RUNTIME", DEFAULT_RUNTIME, "gRPC"),
        ("--http-listen", "ENGINEHOUSE_HTTP_LISTEN", _DEFAULT_HTTP, "HTTP"),
    ):
        text = f"where {what} is served (default {default}) [{variable}]"
        parser.add_argument(flag, metavar="HOST:PORT", default=os.environ.get(variable) or default, help=text)
    parser.add_argument("--http-allowed-origins", metavar="A,B", help="origins whose web pages may call HTTP")
    parser.add_argument("--served-model-name", metavar="NAME", help="default: a hub id, or else the artifact's name")
    add_private_options(parser)


def _serve(arguments: Arguments) -> int:
    source, (_, load_options) = arguments.source, private_options(arguments)
    settings = {"home": home_folder(arguments.home), "pool": private_pool(), "require_model": True}
    settings |= {"listen": arguments.runtime, "http_listen": arguments.http_listen}
    with ExitStack() as stack:
        with Stages() as stages:
            stages.show("start")
            # First, so that a port in use does not cost a build.
            own = settings | {"http_allowed_origins": arguments.http_allowed_origins}
            (runtime,) = stack.enter_context(lasting({"runtime": own}))
            client = stack.enter_context(Client(runtime=runtime.address))
            client.list_models()  # and neither does a missing token
            with throwaway(arguments.home, runtime={"pool": private_pool()}) as builder:
                artifact, unapplied = private_build(builder, arguments, source, stages)
            from_hub = _HUB_ID.fullmatch(source) and not local_path(source)
            name = arguments.served_model_name or (source if from_hub else artifact.name)
            if name != source and _ALIAS.fullmatch(source) and not arguments.served_model_name:
                # Scripts written for vLLM name a model by its path.
                load_options["aliases"] = [*load_options.get("aliases", ()), source]
            stages.show("load")
            model = client.load(name, artifact, **load_options)
            stack.callback(unload_quietly, client, name)
        note_served(artifact, model, unapplied)
        addresses = runtime.addresses
        text = f"Serving {name}: gRPC on {runtime.address}, HTTP on {addresses['http']}. Ctrl-C stops."
        answer(arguments, {"model": name, **addresses}, text)
        return wait_for_an_end([runtime])
