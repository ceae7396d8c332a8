"""`embed`."""

import json
import sys

from enginehouse.cli.flags import Arguments, Options, Parser, connect
from enginehouse.cli.output import answer
from enginehouse.cli.servers import add_private_options, private_model, private_options
from enginehouse.errors import invalid
from enginehouse.files import local_path
from enginehouse.v1.pooling_pb2 import EmbedRequest

_OPTIONS = Options("embedding options", EmbedRequest, without=("model", "texts", "token_ids"))


def embed(parser: Parser) -> None:
    text = "a served model's name; or with no set-up, a source to build and load: a folder, or a hub id with its slash"
    parser.add_argument("model", help=text)
    parser.add_argument("texts", nargs="*", help="the texts (default: the lines of standard input)")
    parser.epilog = "Prints one JSON list for each text. With --runtime, MODEL is always a served model's name."
    parser.handle(_embed)
    _OPTIONS.add_to(parser)
    add_private_options(parser)


def _embed(arguments: Arguments) -> None:
    model, texts, options = arguments.model, arguments.texts or _lines(), _OPTIONS.read(arguments)
    if "runtime" not in arguments and (local_path(model) or "/" in model or ":" in model):
        vars(arguments).setdefault("task", "embed")
        with private_model(arguments, model) as (client, served):
            rows = client.embed(served.name, texts, **options).tolist()
    else:
        if unused := [name for given in private_options(arguments) for name in given]:
            raise invalid("INVALID_OPTION", f"{unused[0]} is for a source to build, and {model!r} is a served model.")
        with connect(arguments) as client:
            rows = client.embed(model, texts, **options).tolist()
    answer(arguments, {"embeddings": rows}, "\n".join(map(json.dumps, rows)))


def _lines() -> list[str]:
    """An empty line is a text too, so that the output's lines match the input's."""
    if sys.stdin.isatty():
        raise invalid("INVALID_PROMPT", "Give TEXTS, or pipe them in, one a line.")
    try:
        lines = [line.decode("utf-8-sig") for line in sys.stdin.buffer.read().splitlines()]
    except UnicodeDecodeError as error:
        raise invalid("INVALID_PROMPT", f"Standard input is not UTF-8 text: {error}") from None
    if not lines:
        raise invalid("INVALID_PROMPT", "Standard input holds no texts.")
    return lines
