"""Chat templates, rendered as transformers' `apply_chat_template` renders them."""

import asyncio
import contextlib
import functools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
from jinja2 import nodes

from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.textfiles import read_json, read_text

Messages = list[dict[str, str]]
Variables = dict[str, Any]

_INLINE_SECONDS = 0.001
_INLINE_CHARACTERS = 1 << 17
_MOST_SECONDS = 5.0
_TURN_SECONDS = 0.0002
_CLOCK = "enginehouse_clock"
# Follows the final message through the template, to show where its text ends.
_END_MARK = "ENGINEHOUSE_FINAL_MESSAGE_ENDS"
_THREADS = ThreadPoolExecutor(2, "chat")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], tool_source: str | None = None) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._for_tools = ChatTemplate(tool_source, special_tokens) if tool_source else self

    @classmethod
    def find(cls, folder: Path, config: dict[str, Any]) -> "ChatTemplate | None":
        file, token_map = folder / "chat_template.jinja", folder / "special_tokens_map.json"
        source = read_text(file) if file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}
        sources = source if isinstance(source, dict) else {"default": source}
        if not (default := sources.get("default")):
            return None
        named = (read_json(token_map) if token_map.exists() else {}) | config
        tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        return cls(default, tokens, sources.get("tool_use"))

    def render(self, messages: Messages, variables: Variables, seconds: float = _MOST_SECONDS) -> str:
        """The conversation, up to where the assistant's answer begins, or to the end of the final message's text."""
        chosen = self._chosen(variables)
        if not variables.get("continue_final_message"):
            return chosen._fill(messages, variables, seconds)
        content = messages[-1]["content"]
        marked = [*messages[:-1], messages[-1] | {"content": f"{content}{_END_MARK} "}]
        whole = chosen._fill(marked, {"add_generation_prompt": False} | variables, seconds)
        text, mark, rest = whole.rpartition(_END_MARK)
        if not mark or content.strip() not in text:
            raise InvalidArgument(
                "CHAT_REFUSED",
                "continue_final_message cannot be honoured: the model's chat template drops or rewrites that message.",
            )
        # A template that trims the space after the mark would have trimmed the message's own.
        return text if rest.startswith(" ") else text.rstrip()

    async def render_politely(self, messages: Messages, variables: Variables) -> str:
        """What is not done at once starts again in a thread, so that it holds up no stream."""
        compiled = "_compiled" in vars(self._chosen(variables))
        if compiled and sum(len(message["content"]) for message in messages) <= _INLINE_CHARACTERS:
            with contextlib.suppress(TemplateTooSlow):
                return self.render(messages, variables, _INLINE_SECONDS)
        return await asyncio.wrap_future(_THREADS.submit(self.render, messages, variables))

    def _chosen(self, variables: Variables) -> "ChatTemplate":
        return self if variables.get("tools") is None else self._for_tools

    def _fill(self, messages: Messages, variables: Variables, seconds: float) -> str:
        template = self._compiled
        values = {"add_generation_prompt": True, "tools": None, "documents": None, **self._special_tokens, **variables}
        values.pop("continue_final_message", None)  # transformers does not show it to the template
        try:
            return template.render(values | {"messages": messages, _CLOCK: _Clock(seconds)})
        except TemplateTooSlow:
            raise
        except Exception as error:  # A template's expressions can raise anything.
            raise InvalidArgument("CHAT_REFUSED", f"The model's chat template refuses this chat: {error}") from None

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            return sandbox.from_string(_with_checks_in_loops(sandbox, self._source))
        except jinja2.TemplateError as error:
            raise FailedPrecondition(
                "CHAT_TEMPLATE_BROKEN", f"The model's chat template does not compile ({error}). Send text instead."
            ) from None


class TemplateTooSlow(InvalidArgument):
    pass


class _Clock:
    """Counts the rendering thread's own time, so that a busy machine refuses nothing."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next_look = time.monotonic() + _TURN_SECONDS
        self._began = time.thread_time()

    def check(self) -> None:
        if time.monotonic() < self._next_look:
            return
        if time.thread_time() - self._began > self._seconds:
            raise TemplateTooSlow(
                "CHAT_TOO_SLOW", f"The model's chat template needs over {self._seconds:g} s for this chat. Send text."
            )
        # Hands the GIL to the event loop, which would otherwise wait 5 ms for it after every system call.
        time.sleep(0)
        self._next_look = time.monotonic() + _TURN_SECONDS


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A template comes with a checkpoint, so it is untrusted. Each call that it makes looks at the clock."""

    def call(self, context: jinja2.runtime.Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        context[_CLOCK].check()
        return super().call(context, function, *arguments, **keywords)


def _with_checks_in_loops(sandbox: _Sandbox, source: str) -> nodes.Template:
    template = sandbox.parse(source)
    for loop in list(template.find_all(nodes.For)):
        check = nodes.Call(nodes.Getattr(nodes.Name(_CLOCK, "load"), "check", "load"), [], [], None, None)
        loop.body.insert(0, nodes.ExprStmt(check).set_lineno(loop.lineno).set_environment(sandbox))
    return template


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
