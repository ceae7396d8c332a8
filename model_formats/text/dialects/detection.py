"""Finds a model's dialect, and proves it: a call that the chat template renders must parse back to itself.

A template runs only in a process with limits, so the caller renders the `probes` and hands in the texts.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from model_formats.text.chat_template import ChatTemplate, Messages, Variables
from model_formats.text.dialects.form import Function, ReplyForm
from model_formats.text.dialects.parser import ReplyParser
from model_formats.text.dialects.table import DIALECTS, REASONING_ONLY, Dialect, named, with_reasoning

# How a template takes earlier calls: with arguments as objects or as JSON text, or only written out in the content.
CallsAs = Literal["objects", "text", "content"]

_QUESTION = {"role": "user", "content": "How warm is it there?"}
_DESCRIPTION = "Reads one thermometer."
_REMINDER = "Answer in degrees Celsius."
_NAME = "read_thermometer"
_ARGUMENTS = {"place": "Oslo harbour", "tries": 2}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "place": {"type": "string", "description": "Where."},
        "tries": {"type": "integer", "description": "How often."},
    },
    "required": ["place"],
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}}]


class ChatFormat(msgspec.Struct, frozen=True):
    """What a model writes, and what its template reads."""

    dialect: Dialect | None = None
    calls_as: CallsAs = "objects"
    lists_tools: bool = True
    # Whether every message's content must be a list.
    needs_parts: bool = False
    # Whether it shows a system message that is not the first message.
    takes_later_system: bool = True

    @property
    def name(self) -> str:
        return self.dialect.name if self.dialect else ""


def tool_variables(tools: list[dict[str, Any]]) -> Variables:
    """SmolLM3's template has a name of its own for them."""
    return {"tools": tools, "xml_tools": tools}


def probes(template: ChatTemplate, wanted: str = "auto") -> dict[str, tuple[Messages, Variables]]:
    """There are none for a template that has no word of tools, unless the dialect is given."""
    if wanted == "auto" and not template.mentions("tool"):
        return {}

    def with_call(arguments: object) -> tuple[Messages, Variables]:
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [_QUESTION, answer], tool_variables(_TOOLS) | {"add_generation_prompt": False}

    prompt: tuple[Messages, Variables] = [_QUESTION], tool_variables(_TOOLS)
    reminded = [{"role": "system", "content": "Be brief."}, _QUESTION, {"role": "system", "content": _REMINDER}]
    return {
        "prompt": prompt,
        "objects": with_call(_ARGUMENTS),
        "text": with_call(json.dumps(_ARGUMENTS)),
        "reminded": (reminded, tool_variables(_TOOLS)),
    }


def recognise(
    template: ChatTemplate, response_template: Any, rendered: Mapping[str, str], wanted: str = "auto"
) -> ChatFormat:
    """`rendered` has the probes that the template took. `response_template` is the tokenizer's, if it has one."""
    found = _with_dialect(template, response_template, rendered, wanted)
    return replace(found, takes_later_system="prompt" not in rendered or _REMINDER in rendered.get("reminded", ""))


def _with_dialect(
    template: ChatTemplate, response_template: Any, rendered: Mapping[str, str], wanted: str
) -> ChatFormat:
    prompt = rendered.get("prompt", "")
    lists_tools = _DESCRIPTION in prompt
    ways: tuple[CallsAs, ...] = ("objects", "text")
    replies = {way: _reply(prompt, rendered.get(way, "")) for way in ways}
    shown = [way for way in ways if str(_ARGUMENTS["place"]) in replies[way]]
    if wanted != "auto":
        dialect = named(wanted)
        proven = [way for way in shown if dialect and _parses_back(dialect, replies[way])]
        return ChatFormat(dialect, next(iter(proven or shown), "content"), lists_tools)
    thinking = _declared(response_template, "reasoning_content") or _declared(response_template, "thinking")
    for dialect in (*_declared_dialects(response_template), *DIALECTS.values()):
        for way in shown:
            if _parses_back(dialect, replies[way]):
                return ChatFormat(_reasoning(dialect, template, thinking), way, lists_tools)
    # Such a template tells the model how to call, and expects earlier calls as the model wrote them.
    hermes = DIALECTS["hermes"]
    if not shown and lists_tools and hermes.opening[0] in prompt and '"arguments"' in prompt:
        return ChatFormat(_reasoning(hermes, template, thinking), "content")
    if thinking or template.mentions(REASONING_ONLY.reasoning_open, REASONING_ONLY.reasoning_close):
        return ChatFormat(_reasoning(REASONING_ONLY, template, thinking))
    return ChatFormat()


def _reply(prompt: str, rendered: str) -> str:
    """What follows the prompt. A prompt may go on to open the reasoning, which an earlier turn lacks."""
    start = len(prompt) if rendered.startswith(prompt) else rendered.rfind(_QUESTION["content"])
    return rendered[max(start, 0) :]


def _parses_back(dialect: Dialect, reply: str) -> bool:
    parser = ReplyParser(ReplyForm(dialect=dialect, functions=(Function(_NAME, json.dumps(_PARAMETERS)),)))
    parser.feed(reply)
    parser.finish()
    try:
        calls = [(call.name, json.loads("".join(call.arguments)), call.complete) for call in parser.calls]
    except (ValueError, RecursionError):
        return False
    return calls == [(_NAME, _ARGUMENTS, True)]


def _reasoning(dialect: Dialect, template: ChatTemplate, declared: tuple[str, str] | None) -> Dialect:
    if declared and not dialect.answer_open:
        dialect = replace(dialect, reasoning_open=declared[0], reasoning_close=declared[1])
    marked = template.mentions(dialect.reasoning_open, dialect.reasoning_close)
    return with_reasoning(dialect, bool(declared) or marked)


def _declared(response_template: Any, field: str) -> tuple[str, str] | None:
    """A field's two marks, if they are plain texts. A pattern cannot be turned into a grammar's marks."""
    try:
        entry = response_template["fields"][field]
        first, last = entry["open"].strip(), entry["close"].strip()
    except (TypeError, KeyError, AttributeError):
        return None
    return (first, last) if first and last else None


def _declared_dialects(response_template: Any) -> Iterator[Dialect]:
    """Hermes' JSON between marks of the model's own."""
    hermes = DIALECTS["hermes"]
    if (found := _declared(response_template, "tool_calls")) and found[0] not in hermes.opening:
        first, last = found
        yield replace(hermes, name="response-template", opening=(first,), after_arguments=(f"}}\n{last}", f"}}{last}"))
