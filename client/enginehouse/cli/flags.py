"""Flags that commands share. Those for options are made from the protos' fields and comments."""

import argparse
import difflib
import json
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from enginehouse.calls.base import DEFAULT_BUILDER, DEFAULT_RUNTIME, tls_from_environment
from enginehouse.client import Client
from enginehouse.schema import comment, has_text_keys, is_map, is_repeated, option_fields
from enginehouse.v1.builder_pb2 import SubmitBuildRequest
from enginehouse.v1.generation_pb2 import Chat, Request
from enginehouse.v1.runtime_pb2 import LoadModelRequest

Arguments = argparse.Namespace
Handler = Callable[[Arguments], int | None]


class Parser(argparse.ArgumentParser):
    """Keeps its complaints short: with a hundred flags, a full usage line would bury them."""

    def __init__(self, **settings: Any) -> None:
        self._commands: Any = None
        self._groups: dict[str, Any] = {}
        self._arguments: list[argparse.Action] = []
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: Any, group: str = "", **settings: Any) -> argparse.Action:
        """`group` is a heading in the help."""
        if group and group not in self._groups:
            self._groups[group] = self.add_argument_group(group)
        add = self._groups[group].add_argument if group else super().add_argument
        self._arguments.append(add(*names, **settings))
        return self._arguments[-1]

    @property
    def flags(self) -> list[str]:
        return [flag for argument in self._arguments for flag in argument.option_strings]

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        # The plain way would not find PROMPT in `run SOURCE --flag PROMPT`, but only it supports subcommands.
        parse = self.parse_known_args if self._commands else self.parse_known_intermixed_args
        parsed, unknown = parse(args, namespace)
        if unknown and not unknown[0].startswith("-"):
            self.error(f"`{unknown[0]}` is one argument too many. Put a text with spaces in quotes.")
        if unknown:
            nearest = difflib.get_close_matches(unknown[0].partition("=")[0], self.flags, 1, 0.7)
            self.error(f"`{unknown[0]}` is not an argument." + (f" Did you mean `{nearest[0]}`?" if nearest else ""))
        return parsed

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")

    def handle(self, handler: Handler, *, connects: bool = True) -> None:
        """Call this once the positional arguments are in."""
        self.set_defaults(handler=handler)
        positionals = [action for action in self._arguments if not action.option_strings]
        names = [f"[{a.dest.upper()}]" if a.nargs == "?" else a.dest.upper() for a in positionals]
        self.usage = " ".join(["%(prog)s", *names, "[options]"])
        self.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON, for scripts")
        if connects:
            _add_connection(self)

    def command(self, name: str, summary: str) -> "Parser":
        self._commands = self._commands or self.add_subparsers(title="commands", metavar="COMMAND", prog=self.prog)
        parser: Parser = self._commands.add_parser(name, help=summary, description=summary)
        return parser

    def listing(self, handler: Handler, summary: str) -> tuple["Parser", "Parser"]:
        """Add a `list` command, which also runs when none is named. Returns the two parsers, for their flags."""
        self.handle(handler)
        self.usage = "%(prog)s [COMMAND] [options]"
        command = self.command("list", f"{summary} (the default)")
        command.handle(handler)
        command.argument_default = argparse.SUPPRESS  # or it would erase a flag that came before `list`
        return self, command

    def require_command(self) -> None:
        self._commands.required = True


def wants_json(arguments: Arguments) -> bool:
    return "json" in arguments


def _add_connection(parser: Parser) -> None:
    # Unset flags stay absent, or a subcommand's defaults would erase what came before its name.
    add = partial(parser.add_argument, group="connection", default=argparse.SUPPRESS)
    for name, metavar, text in [
        ("builder", "HOST:PORT", f"the builder, or its replicas with commas between (default {DEFAULT_BUILDER})"),
        ("runtime", "HOST:PORT", f"the runtime, likewise (default {DEFAULT_RUNTIME})"),
        ("token", "TOKEN", "a bearer token; the variable keeps it out of the process list"),
        ("tls_ca", "FILE", "use TLS, and trust these authorities"),
        ("client_cert", "FILE", "a certificate for mutual TLS"),
        ("client_key", "FILE", "its private key"),
    ]:
        add(_flag(name), metavar=metavar, help=f"{text} [ENGINEHOUSE_{name.upper()}]")
    add("--tls", action="store_true", help="use TLS, and trust the system's authorities [ENGINEHOUSE_TLS]")


def connect(arguments: Arguments) -> Client:
    given = vars(arguments)
    tls = tls_from_environment({name: given.get(name) for name in ("tls", "tls_ca", "client_cert", "client_key")})
    return Client(given.get("builder"), given.get("runtime"), token=given.get("token"), tls=tls)


def add_home(parser: Parser) -> None:
    parser.add_argument("--home", metavar="DIR", help="the state folder (default ~/.enginehouse) [ENGINEHOUSE_HOME]")


class Options:
    """The fields of a request message, as flags."""

    def __init__(self, title: str, message: Any, without: Collection[str]) -> None:
        self._title = title
        fields = {name: path[-1] for name, path in option_fields(message.DESCRIPTOR).items() if name not in without}
        self._fields = {name: field for name, field in fields.items() if _has_flag(field)}

    def add_to(self, parser: Parser, without: Collection[str] = ()) -> None:
        """A name that two groups have, such as `backend`, is one flag for both."""
        for name, field in self._fields.items():
            flag = "--image" if name == "images" else _flag(name)
            if name not in without and flag not in parser.flags:
                style, note = _style(field)
                text = f"{comment(field)} {note}".replace("%", "%%")
                parser.add_argument(flag, dest=name, group=self._title, default=argparse.SUPPRESS, help=text, **style)

    def read(self, arguments: Arguments, without: Collection[str] = ()) -> dict[str, Any]:
        return {name: getattr(arguments, name) for name in self._fields if name in arguments and name not in without}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _has_flag(field: Any) -> bool:
    return field.message_type is None or is_repeated(field)


def _style(field: Any) -> tuple[dict[str, Any], str]:
    """A field's settings for argparse, and a note for its help."""
    if is_map(field) and has_text_keys(field):
        return _LABELS, "Repeatable."
    if is_map(field):
        return {"action": "append", "type": id_and_number, "metavar": "ID=X"}, "Repeatable."
    if field.message_type is not None:
        return {"action": "append", "type": integers, "metavar": "ID,ID"}, "Repeatable."
    if field.type == field.TYPE_BYTES:
        file = {"type": file_content, "metavar": "FILE"}
        return (file | {"action": "append"}, "Repeatable.") if is_repeated(field) else (file, "")
    if field.cpp_type == field.CPPTYPE_BOOL:
        return {"action": argparse.BooleanOptionalAction}, ""
    if field.cpp_type == field.CPPTYPE_DOUBLE:
        return {"type": float, "metavar": "X"}, ""
    if field.cpp_type != field.CPPTYPE_STRING:
        many = {"action": "extend", "type": integers, "metavar": "N,N"}
        return (many if is_repeated(field) else {"type": int, "metavar": "N"}), ""
    if field.name in ("lora_targets", "paths", "reset"):  # names, unlike free text, hold no commas
        return {"action": "extend", "type": names, "metavar": "A,B"}, ""
    if field.name == "json_schema":
        return {"type": json_or_file, "metavar": "JSON|FILE"}, ""
    return ({"action": "append", "metavar": "TEXT"}, "Repeatable.") if is_repeated(field) else ({"metavar": "TEXT"}, "")


def integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give whole numbers with commas between, not {text!r}") from None


def names(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def id_and_number(text: str) -> tuple[int, float]:
    key, _, value = text.partition("=")
    try:
        return int(key), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a token id and a number, such as 42=-1.5, not {text!r}") from None


def key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"give a key and a value, such as team=search, not {text!r}")
    return key, value


def add_label_filter(parser: Parser) -> None:
    parser.add_argument("--labels", help="list only those with this label; repeatable", **_LABELS)


def file_content(path: str) -> bytes:
    """Read at once, so that a wrong name does not wait for a build."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None


def json_or_file(text: str) -> str:
    try:
        return text if text.lstrip().startswith("{") else json.dumps(json.loads(Path(text).read_bytes()))
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error.strerror}") from None
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text} is not JSON: {error}") from None


_LABELS: dict[str, Any] = {"action": "append", "type": key_and_value, "metavar": "KEY=VALUE"}
BUILD = Options("build options", SubmitBuildRequest, without=("source",))
LOAD = Options("load options", LoadModelRequest, without=("name", "artifact"))
CHAT = Options("chat options", Chat, without=("messages", "tools", "tool_choice", "tool_name", "parallel_tool_calls"))
GENERATION = Options("generation options", Request, without=("model", "text", "encoder_mask"))
