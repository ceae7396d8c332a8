"""`run`, `generate` and `chat`."""

import argparse
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import grpc

from enginehouse.cli import flags
from enginehouse.cli.building import SOURCE_HELP
from enginehouse.cli.bulk import BulkJob
from enginehouse.cli.flags import Arguments, Parser, connect, wants_json
from enginehouse.cli.output import answer, note, print_json, write
from enginehouse.cli.servers import add_private_options, private_model
from enginehouse.cli.serving import MODEL_HELP
from enginehouse.client import Client
from enginehouse.errors import Error, invalid
from enginehouse.results import Result, Sequence, join
from enginehouse.values import Delta, Model

Piece = TypeVar("Piece", Delta, Sequence)

_ADAPTERS = ("lora", "prompt_table")
_JSON_ONLY = ("logprobs", "prompt_logprobs", "context_logits", "generation_logits")


def run(parser: Parser) -> None:
    parser.add_argument("source", help=SOURCE_HELP)
    parser.add_argument("prompt", nargs="?", help="without one: standard input, or on a terminal a conversation")
    parser.handle(_run, connects=False)
    _add_prompt_flags(parser, "the default if the model has a chat template")
    flags.GENERATION.add_to(parser, without=_ADAPTERS)
    add_private_options(parser)


def generate(parser: Parser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("prompt", nargs="?", help="the text to continue (default: standard input)")
    parser.handle(_generate)
    _add_prompt_flags(parser, "off by default")
    add = partial(parser.add_argument, group="bulk jobs")
    add("--input", type=Path, metavar="FILE", help="JSON Lines: a prompt and its own options a line")
    add("--output", type=Path, metavar="FILE", help="results, in order; a second run resumes it")
    add("--keep-columns", default="", metavar="A,B", help="fields of a line to copy to its result, in place of options")
    add("--concurrency", type=int, default=256, metavar="N", help="requests at once (default 256)")
    flags.GENERATION.add_to(parser)


def chat(parser: Parser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.handle(_chat)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    flags.CHAT.add_to(parser)
    flags.GENERATION.add_to(parser)


def _add_prompt_flags(parser: Parser, default: str) -> None:
    text = f"send a prompt as a user's message; {default}"
    parser.add_argument("--chat", action=argparse.BooleanOptionalAction, help=text)
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    flags.CHAT.add_to(parser)


class Conversation:
    """Turns what a person types into requests, and prints the answers."""

    def __init__(self, arguments: Arguments, as_chat: bool) -> None:
        self._json = wants_json(arguments)
        self._options = flags.GENERATION.read(arguments) | flags.CHAT.read(arguments)
        self.as_chat = as_chat or arguments.system is not None
        self._opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        self._history: list[dict[str, Any]] = []
        if self._opening and vars(arguments).get("chat") is False:
            raise invalid("INVALID_OPTION", "--system needs chat, which --no-chat turns off.")

    def check_printable(self) -> None:
        for name in _JSON_ONLY:
            if self._options.get(name, False) is not False and not self._json:
                raise invalid("INVALID_OPTION", f"Add --json to see the output of --{name.replace('_', '-')}.")

    def request(self, own: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a request, from its own and the command's."""
        # Elsewhere null leaves an option to the flags, but for an adapter it can only mean none.
        own = {name: value for name, value in own.items() if value is not None or name in _ADAPTERS}
        if self.as_chat and "messages" not in own:
            if own.get("images") or self._options.get("images"):
                own.setdefault("prompt", "")
            if not isinstance(own.get("prompt"), str):
                raise invalid("INVALID_PROMPT", "With --chat or --system, give a `prompt` as text, or `messages`.")
            own["messages"] = [*self._history, {"role": "user", "content": own.pop("prompt")}]
        if self._opening:
            turns = own["messages"] if isinstance(own["messages"], list) else [own["messages"]]
            if not any(isinstance(turn, dict) and turn.get("role") == "system" for turn in turns):
                own["messages"] = [*self._opening, *turns]
        return self._options | own

    def ask(self, client: Client, model: Model, text: str) -> None:
        reply = self._reply(client, model, self.request({"prompt": text}))
        # In a conversation, the pictures stay where they were first shown.
        shown = [{"type": "image", "image": each} for each in self._options.pop("images", ())] if self.as_chat else []
        self._history += [{"role": "user", "content": [*shown, {"type": "text", "text": text}]}, reply.message]
        for warning in reply.summary.warnings:
            note(f"warning: {warning}")

    def loop(self, client: Client, model: Model) -> None:
        if self.as_chat and not model.chat:
            message = f"{model.name!r} has no chat template. It can continue plain text: see `enginehouse generate`."
            raise invalid("NO_CHAT_TEMPLATE", message)
        if self.as_chat and model.dialect:
            self._options.setdefault("split_reasoning", True)
        for line in _typed_lines():
            if line == "/clear":
                self._history.clear()
                continue
            try:
                self.ask(client, model, line)
            except KeyboardInterrupt:
                note("")  # Ctrl-C stops the answer; at the prompt, it leaves
            except Error as error:
                if error.code is not grpc.StatusCode.INVALID_ARGUMENT or not sys.stdin.isatty():
                    raise
                note(f"error: {error}")

    def _reply(self, client: Client, model: Model, request: dict[str, Any]) -> Result:
        settings = model.defaults | request
        # A stream would drop a summariser's beams, and would interleave several sequences.
        if self._json or max(settings.get("beam_width", 1), settings.get("n", 1), *settings.get("beam_widths", ())) > 1:
            result = client.generate(model.name, **request)
            if self._json:
                print_json(result)
            else:
                for sequence in result.sequences:
                    _show([sequence])
            return result
        with closing(client.stream(model.name, **request)) as deltas:
            return join(_show(deltas))


def _show(pieces: Iterable[Piece]) -> list[Piece]:
    """Reasoning goes to standard error, so that a pipe gets the answer alone."""
    shown, thinking = [], False
    for piece in pieces:
        if piece.reasoning:
            note(piece.reasoning if thinking else f"Thinking: {piece.reasoning}", end="")
            thinking = True
        if thinking and (piece.text or piece.finish_reason):
            note("\n")
            thinking = False
        write(piece.text, end="")
        shown.append(piece)
    write("")
    return shown


def _run(arguments: Arguments) -> None:
    conversation = Conversation(arguments, as_chat=bool(arguments.chat))
    conversation.check_printable()
    interactive = arguments.prompt is None and "audio" not in arguments and sys.stdin.isatty()
    prompt = "" if interactive else _prompt(arguments)
    with private_model(arguments, arguments.source) as (client, model):
        conversation.as_chat |= arguments.chat is None and model.chat
        if interactive and (conversation.as_chat or "images" not in arguments):
            conversation.loop(client, model)
        else:
            conversation.ask(client, model, prompt)


def _generate(arguments: Arguments) -> int:
    conversation = Conversation(arguments, as_chat=bool(arguments.chat))
    if arguments.input or arguments.output:
        return _generate_bulk(arguments, conversation)
    conversation.check_printable()
    with connect(arguments) as client:
        conversation.ask(client, client.get_model(arguments.model), _prompt(arguments))
    return 0


def _generate_bulk(arguments: Arguments, conversation: Conversation) -> int:
    if not (arguments.input and arguments.output) or arguments.prompt is not None or arguments.concurrency < 1:
        raise invalid("INVALID_OPTION", "A bulk job takes --input, --output, no PROMPT, and a concurrency from 1.")
    with connect(arguments) as client:
        model = client.get_model(arguments.model)  # a wrong name should not fill the output with errors
        columns = [name.strip() for name in arguments.keep_columns.split(",")]
        aliases = model.options.get("aliases", ())
        job = BulkJob(client, model.name, conversation.request, arguments.concurrency, columns, aliases)
        totals = job.run(arguments.input, arguments.output)
    text = f"{totals.done} done, {totals.kept} kept from before, {totals.failed} failed: {arguments.output}"
    answer(arguments, totals, text)
    return int(totals.failed > 0)


def _chat(arguments: Arguments) -> None:
    conversation = Conversation(arguments, as_chat=True)
    conversation.check_printable()
    with connect(arguments) as client:
        conversation.loop(client, client.get_model(arguments.model))


def _prompt(arguments: Arguments) -> str:
    if arguments.prompt is not None:
        return str(arguments.prompt)
    if "audio" in arguments or ("images" in arguments and sys.stdin.isatty()):
        return ""
    if sys.stdin.isatty():
        raise invalid("INVALID_PROMPT", "Give a PROMPT, or pipe one in. For a conversation, use `enginehouse chat`.")
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError as error:
        raise invalid("INVALID_PROMPT", f"Standard input is not UTF-8 text: {error}") from None


def _typed_lines() -> Iterator[str]:
    terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a stray byte fails its request, with a message
    if terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
        note("Type a message. /clear forgets the conversation; Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            if line := input(">>> " if terminal else "").lstrip("\ufeff").strip():
                yield line
    if terminal:
        note("")
