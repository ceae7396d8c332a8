"""`load`, `update`, `rollback`, `sleep`, `wake`, `unload`, `models`, `lora` and `prompt-table`."""

from collections.abc import Callable, Mapping
from typing import Any

import grpc

from enginehouse.cli import flags
from enginehouse.cli.artifacts import in_full
from enginehouse.cli.flags import Arguments, Handler, Options, Parser, connect
from enginehouse.cli.output import answer, note, note_device, note_unapplied, short, size, table
from enginehouse.cli.progress import Stages
from enginehouse.client import Client
from enginehouse.errors import Error
from enginehouse.v1.adapter_pb2 import AdapterHeader
from enginehouse.v1.runtime_pb2 import UpdateModelRequest
from enginehouse.values import Adapter, Model

MODEL_HELP = "the served model's name"
_SOURCE_HELP = "a folder or file, a hub id, an s3:// prefix, or an earlier version's digest"
_HEADER = Options("source options", AdapterHeader, without=("model", "name", "source"))
_UPDATE = Options("load options", UpdateModelRequest, without=("name",))


def load(parser: Parser) -> None:
    parser.epilog = "Without load options, a served model keeps its own. Any that are given replace them all."
    parser.add_argument("model", help="the name that requests will use")
    parser.add_argument("artifact", nargs="?", help="NAME, NAME:TAG or NAME@sha256:... (default: MODEL)")
    parser.handle(_load)
    flags.LOAD.add_to(parser)


def update(parser: Parser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.handle(_update)
    _UPDATE.add_to(parser)


def rollback(parser: Parser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.handle(_rollback)
    parser.add_argument("--adapters", choices=("keep", "drop"), help="required if the base weights differ")
    parser.add_argument("--version", type=int, metavar="N", help="one that `rollout history` lists")


def sleep(parser: Parser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.handle(_sleep)


def wake(parser: Parser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.handle(_wake)


def unload(parser: Parser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.handle(_unload)
    parser.add_argument("--adapters", choices=("keep", "drop"), help="kept ones return with the next load (default)")


def models(parser: Parser) -> None:
    parser.add_argument("model", nargs="?", help="describe this model in full")
    parser.handle(_models)
    parser.add_argument("--include-unloaded", action="store_true", help="also those of which only adapters are kept")
    flags.add_label_filter(parser)


def lora(parser: Parser) -> None:
    _adapter_commands(parser, "lora")


def prompt_table(parser: Parser) -> None:
    _adapter_commands(parser, "prompt_table")


def _load(arguments: Arguments) -> None:
    def change(client: Client) -> Model:
        artifact = arguments.artifact and in_full(client, arguments.artifact)
        earlier.update(_served_options(client, arguments.model))
        return client.load(arguments.model, artifact, **given)

    given = flags.LOAD.read(arguments)
    earlier: dict[str, Any] = {}
    model = serve_change(arguments, change)
    kept = flat_options(model.canary.options if model.canary and "traffic" in given else model.options)
    if dropped := [f"{name}={value}" for name, value in earlier.items() if name not in kept and name not in given]:
        note(f"note: This load dropped {', '.join(dropped)}: options that are given replace all the earlier ones.")


def _served_options(client: Client, name: str) -> dict[str, Any]:
    try:
        return flat_options(client.get_model(name).options)
    except Error as error:
        if error.code is not grpc.StatusCode.NOT_FOUND:
            raise
        return {}


def flat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """As flags name them, without their groups."""
    flat: dict[str, Any] = {}
    for name, value in options.items():
        flat |= flat_options(value) if isinstance(value, Mapping) else {name: value}
    return flat


def _update(arguments: Arguments) -> None:
    serve_change(arguments, lambda client: client.update_model(arguments.model, **_UPDATE.read(arguments)))


def _rollback(arguments: Arguments) -> None:
    given = {"adapters": arguments.adapters, "version": arguments.version}
    serve_change(arguments, lambda client: client.rollback(arguments.model, **given))


def serve_change(arguments: Arguments, change: Callable[[Client], Model]) -> Model:
    with connect(arguments) as client, Stages() as stages:
        stages.show("load")
        model = change(client)
    note_device(model.device_reason)
    note_unapplied(model.unapplied_options)
    text = f"{model.name} serves {short(model.artifact)} with {model.backend} on {model.device}"
    if canary := model.canary:
        text += f", and {short(canary.artifact)} to {100 * canary.traffic:g}% of its requests"
    answer(arguments, model, text)
    return model


def _sleep(arguments: Arguments) -> None:
    with connect(arguments) as client:
        _say_state(arguments, client.sleep(arguments.model))


def _wake(arguments: Arguments) -> None:
    with connect(arguments) as client:
        _say_state(arguments, client.wake(arguments.model))


def _say_state(arguments: Arguments, model: Model) -> None:
    place = {"host": " in host memory", "disk": " on disk"}.get(model.asleep_in, "")
    answer(arguments, model, f"{model.name} is {model.state}{place}")


def _unload(arguments: Arguments) -> None:
    with connect(arguments) as client:
        kept = client.unload(arguments.model, adapters=arguments.adapters)
    rest = f", and kept its {kept} adapter(s) for the next load; --adapters drop removes them" if kept else ""
    answer(arguments, {"kept_adapters": kept}, f"Unloaded {arguments.model}{rest}")


def _models(arguments: Arguments) -> None:
    with connect(arguments) as client:
        if arguments.model:
            answer(arguments, client.get_model(arguments.model))
            return
        found = client.list_models(include_unloaded=arguments.include_unloaded, labels=arguments.labels)
    table(
        arguments,
        found,
        {
            "NAME": lambda model: model.name,
            "STATE": lambda model: model.state,
            "ARTIFACT": lambda model: short(model.artifact),
            "BACKEND": lambda model: model.backend,
            "DEVICE": lambda model: model.device,
            "RUNNING": lambda model: model.stats.running,
            "WAITING": lambda model: model.stats.waiting,
        },
    )


def _adapter_commands(parser: Parser, kind: str) -> None:
    def command(name: str, handler: Handler, summary: str, *positionals: str) -> Parser:
        texts = {"model": MODEL_HELP, "name": "the name that requests use", "source": _SOURCE_HELP}
        command = parser.command(name, summary)
        for positional in positionals:
            command.add_argument(positional, help=texts[positional])
        command.handle(handler)
        command.add_argument("--tenant", metavar="TEXT", help="with a manage token: act as this tenant")
        return command

    put = command("put", _put, "add or replace one", "model", "name", "source")
    _HEADER.add_to(put, without=("task",) if kind == "lora" else ())
    flags.add_label_filter(command("list", _list_adapters, "list a model's", "model"))
    command("history", _list_versions, "list the versions of one", "model", "name")
    back = command("rollback", _roll_adapter_back, "return to an earlier version", "model", "name")
    back.add_argument("--version", type=int, metavar="N", help="default: the one before the present")
    command("show", _show_adapter, "describe one", "model", "name")
    command("delete", _delete_adapter, "remove one", "model", "name")
    parser.set_defaults(kind=kind)
    parser.require_command()


def _put(arguments: Arguments) -> None:
    with connect(arguments) as client, Stages() as stages:
        put = client.put_lora if arguments.kind == "lora" else client.put_prompt_table
        options = {"progress": stages.counter("upload"), **_HEADER.read(arguments)}
        adapter = put(arguments.model, arguments.name, arguments.source, **options)
    _say_version(arguments, adapter)


def _roll_adapter_back(arguments: Arguments) -> None:
    with connect(arguments) as client:
        _adapter_of_kind(client, arguments)
        given = {"version": arguments.version, "tenant": arguments.tenant}
        _say_version(arguments, client.rollback_adapter(arguments.model, arguments.name, **given))


def _say_version(arguments: Arguments, adapter: Adapter) -> None:
    # In full, since it is a way back to this version once another has replaced it.
    answer(arguments, adapter, f"{adapter.name} is at version {adapter.version}, {adapter.digest}")


def _list_adapters(arguments: Arguments) -> None:
    with connect(arguments) as client:
        found = client.list_adapters(arguments.model, arguments.kind, labels=arguments.labels, tenant=arguments.tenant)
    _adapter_table(arguments, found)


def _list_versions(arguments: Arguments) -> None:
    with connect(arguments) as client:
        _adapter_of_kind(client, arguments)
        found = client.list_adapter_versions(arguments.model, arguments.name, tenant=arguments.tenant)
    _adapter_table(arguments, found)


def _adapter_table(arguments: Arguments, found: list[Adapter]) -> None:
    columns: dict[str, Callable[[Adapter], object]] = {
        "NAME": lambda adapter: adapter.name,
        "VERSION": lambda adapter: adapter.version,
        "DIGEST": lambda adapter: short(adapter.digest),
        "SIZE": lambda adapter: size(adapter.size),
        "RESIDENCY": lambda adapter: adapter.residency,
    }
    if arguments.kind == "lora":
        columns |= {"RANK": lambda adapter: adapter.rank, "TARGETS": lambda adapter: ",".join(adapter.targets)}
    else:
        columns["TOKENS"] = lambda adapter: adapter.virtual_tokens
    if any(adapter.tenant for adapter in found):
        columns["TENANT"] = lambda adapter: adapter.tenant
    table(arguments, found, columns)


def _show_adapter(arguments: Arguments) -> None:
    with connect(arguments) as client:
        answer(arguments, _adapter_of_kind(client, arguments))


def _delete_adapter(arguments: Arguments) -> None:
    with connect(arguments) as client:
        _adapter_of_kind(client, arguments)
        client.delete_adapter(arguments.model, arguments.name, tenant=arguments.tenant)
    answer(arguments, {}, f"Deleted {arguments.name}")


def _adapter_of_kind(client: Client, arguments: Arguments) -> Adapter:
    """The two kinds share their names, and `lora delete` must not remove a prompt table."""
    adapter = client.get_adapter(arguments.model, arguments.name, tenant=arguments.tenant)
    if adapter.kind != arguments.kind:
        message = f"{adapter.name!r} is of the other kind. Use `enginehouse {adapter.kind.replace('_', '-')}`."
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, "WRONG_ADAPTER_KIND", message)
    return adapter
