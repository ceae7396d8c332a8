"""`rollout`."""

from enginehouse.cli.flags import Arguments, Parser, connect
from enginehouse.cli.output import answer, note, short, table, when
from enginehouse.cli.serving import MODEL_HELP, flat_options, serve_change
from enginehouse.values import ModelVersion, Replica


def rollout(parser: Parser) -> None:
    for name, handler, summary in [
        ("status", _status, "wait until every replica runs what was loaded"),
        ("promote", _promote, "make the canary the stable version"),
        ("cancel", _cancel, "stop the canary"),
        ("history", _history, "list the versions that `rollback --version` can return to"),
    ]:
        command = parser.command(name, summary)
        command.add_argument("model", help=MODEL_HELP)
        command.handle(handler)
        if name == "promote":
            command.add_argument("--adapters", choices=("keep", "drop"), help="default: as the canary was loaded")
    parser.require_command()


def _status(arguments: Arguments) -> int:
    with connect(arguments) as client:
        for update in client.watch_model(arguments.model):
            if update.converged:
                answer(arguments, update, f"{arguments.model} has converged on {len(update.replicas)} replica(s)")
                return 0
            for replica in update.replicas:
                if not replica.converged:
                    note(f"Waiting for {replica.name}: {_standing(replica)}")
    note(f"{arguments.model} was unloaded.")
    return 1


def _standing(replica: Replica) -> str:
    if replica.error:
        return str(replica.error)
    return f"it serves {short(replica.artifact)}" if replica.artifact else replica.state


def _promote(arguments: Arguments) -> None:
    serve_change(arguments, lambda client: client.promote(arguments.model, adapters=arguments.adapters))


def _cancel(arguments: Arguments) -> None:
    serve_change(arguments, lambda client: client.cancel_canary(arguments.model))


def _history(arguments: Arguments) -> None:
    def options(version: ModelVersion) -> str:
        return " ".join(f"{name}={value}" for name, value in flat_options(version.options).items())

    with connect(arguments) as client:
        found = client.list_model_versions(arguments.model)
    table(
        arguments,
        found,
        {
            "VERSION": lambda version: version.version,
            "ARTIFACT": lambda version: short(version.artifact),
            "LOADED": lambda version: when(version.load_time) if version.load_time else "",
            "OPTIONS": options,
        },
    )
