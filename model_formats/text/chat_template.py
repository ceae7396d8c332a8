"""Chat templates, rendered as transformers' `apply_chat_template` renders them.

One comes with a checkpoint, and can take any time and memory, even to compile. Run it only in a process with limits.
"""

import functools
import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import msgspec
from jinja2 import nodes

from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.textfiles import read_json, read_text

Messages = list[dict[str, Any]]
Variables = dict[str, Any]

_ERROR_CHARACTERS = 1000
# Follows the final message through the template, to show where its text ends.
_END_MARK = "ENGINEHOUSE_FINAL_MESSAGE_ENDS"


class ChatTemplate(msgspec.Struct, frozen=True):
    source: str
    special_tokens: dict[str, str]
    # Takes the place of `source` in a chat with tools.
    tool_source: str | None = None

    def __hash__(self) -> int:
        return hash(self.source)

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

    def render(self, messages: Messages, variables: Variables) -> str:
        """The conversation, up to where the assistant's answer begins, or to the end of the final message's text."""
        if not variables.get("continue_final_message"):
            return self._fill(messages, variables)
        content = in_parts(messages[-1])["content"][-1].get("text", "")
        marked = [*messages[:-1], with_text_added(messages[-1], f"{_END_MARK} ")]
        text, mark, rest = self._fill(marked, {"add_generation_prompt": False} | variables).rpartition(_END_MARK)
        if not mark or content.strip() not in text:
            raise InvalidArgument(
                "CHAT_REFUSED",
                "continue_final_message cannot be honoured: the model's chat template drops or rewrites that message.",
            )
        # A template that trims the space after the mark would have trimmed the message's own.
        return text if rest.startswith(" ") else text.rstrip()

    def mentions(self, *texts: str) -> bool:
        return any(text in source for text in texts for source in (self.source, self.tool_source or ""))

    def source_for(self, variables: Variables) -> str:
        return self.tool_source if self.tool_source and variables.get("tools") is not None else self.source

    def _fill(self, messages: Messages, variables: Variables) -> str:
        template = compile_template(self.source_for(variables))
        values = {"add_generation_prompt": True, "tools": None, "documents": None, **self.special_tokens, **variables}
        values.pop("continue_final_message", None)  # transformers does not show it to the template
        try:
            text = template.render(values | {"messages": messages})
            # A string literal can hold half of a surrogate pair, which is no text.
            text.encode()
        except Exception as error:  # A template's expressions can raise anything.
            raise refusal(_why(error)) from None
        return text


def in_parts(message: dict[str, Any]) -> dict[str, Any]:
    """With its content as a list."""
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def with_text_added(message: dict[str, Any], text: str) -> dict[str, Any]:
    if isinstance(content := message["content"], str):
        return message | {"content": content + text}
    *earlier, last = content if content[-1]["type"] == "text" else [*content, {"type": "text", "text": ""}]
    return message | {"content": [*earlier, last | {"text": last["text"] + text}]}


@functools.lru_cache(8)
def compile_template(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    try:
        return sandbox.from_string(source)
    except Exception as error:
        raise broken(_why(error)) from None


def refusal(cause: str) -> InvalidArgument:
    return InvalidArgument("CHAT_REFUSED", f"The model's chat template refuses this chat: {cause}")


def broken(cause: str) -> FailedPrecondition:
    return FailedPrecondition(
        "CHAT_TEMPLATE_BROKEN", f"The model's chat template does not compile ({cause}). Send text instead."
    )


def _why(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "it needs too much memory"
    return str(error)[:_ERROR_CHARACTERS].encode(errors="replace").decode()


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
