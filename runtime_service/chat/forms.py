"""Works out a model's dialect, and what a chat allows its reply to be."""

import contextlib
import re
from collections.abc import Iterator

from msgspec.structs import replace

from model_formats.text.chat_template import ChatTemplate, Messages, in_parts
from model_formats.text.dialects.detection import ChatFormat, probes, recognise
from model_formats.text.dialects.form import Function, ReplyForm, Start
from model_formats.text.dialects.table import Dialect
from model_formats.text.tokenizer import Tokenizer
from runtime_service.chat.conversation import MAX_JSON_CHARACTERS, Chat
from runtime_service.chat.rendering import render
from runtime_service.chat.templating import always_splits, no_dialect
from service_core.errors import FailedPrecondition, InvalidArgument, refuse_all

# No dialect has a mark that is made of these.
_TOOL_NAME = re.compile(r"[A-Za-z0-9_./:-]+")
_TAIL_CHARACTERS = 256
_TURNS = [{"role": role, "content": f"Turn {number}."} for number, role in enumerate(("user", "assistant", "user"))]


async def find_format(tokenizer: Tokenizer, wanted: str) -> ChatFormat:
    """`wanted` is the load option."""
    if (template := tokenizer.chat) is None:
        if wanted not in ("auto", "none"):
            raise InvalidArgument("NO_CHAT_TEMPLATE", "dialect needs a chat template, which this model lacks.")
        return ChatFormat()
    rendered = {}
    for name, probe in probes(template, wanted).items():
        with contextlib.suppress(InvalidArgument, FailedPrecondition):
            rendered[name] = await render(template, *probe)
    found = recognise(template, tokenizer.response_template, rendered, wanted)
    return replace(found, needs_parts=await _needs_parts(template))


async def _needs_parts(template: ChatTemplate) -> bool:
    """LLaVA's and SmolVLM's templates leave out a content that is a string, without a word."""

    async def shows(messages: Messages) -> bool:
        with contextlib.suppress(InvalidArgument, FailedPrecondition):
            text = await render(template, messages, {})
            return all(turn["content"] in text for turn in _TURNS)
        return False

    return template.mentions("image") and not await shows(_TURNS) and await shows(list(map(in_parts, _TURNS)))


def check_chat(chat: Chat, template: ChatTemplate, dialect: Dialect | None) -> None:
    if chat.tools and not (dialect and dialect.opening):
        raise no_dialect("tools")
    if not (dialect and dialect.reasoning_open):
        if chat.max_reasoning_tokens:
            raise no_dialect("max_reasoning_tokens")
        if chat.reasoning_effort not in (None, "none") and not template.mentions("reasoning_effort"):
            raise no_dialect("reasoning_effort")
    refuse_all("INVALID_FIELD", "The chat cannot be used", list(_problems(chat))[:8])


def _problems(chat: Chat) -> Iterator[str]:
    if (size := chat.json_characters) > MAX_JSON_CHARACTERS:
        yield (
            f"its tools' parameters, its calls' arguments and template_variables have {size} characters in all; "
            f"the most is {MAX_JSON_CHARACTERS}"
        )
    if any(message.content and message.parts for message in chat.messages):
        yield "a message has both content and parts"
    names: set[str] = set()
    for tool in chat.tools:
        if tool.name in names:
            yield f"two tools are named {tool.name!r}"
        elif not _TOOL_NAME.fullmatch(tool.name):
            yield f"the tool name {tool.name!r} may have only letters, digits and `_./:-`"
        names.add(tool.name)
    if chat.tool_name and chat.tool_name not in names:
        yield f"tool_choice names {chat.tool_name[:128]!r}, which is not among the tools"
    if chat.tool_name and chat.tool_choice not in (None, "required"):
        yield f"tool_name asks for a call, and tool_choice is {chat.tool_choice}"
    if chat.tool_choice == "required" and not names:
        yield "tool_choice is required, but there are no tools"
    if chat.split_reasoning is False and _implies_split(chat):
        yield "split_reasoning cannot be false with tools, reasoning_effort or max_reasoning_tokens"


def _implies_split(chat: Chat) -> bool:
    return bool(chat.tools or chat.reasoning_effort) or chat.max_reasoning_tokens is not None


def reply_form(
    chat: Chat, chat_format: ChatFormat, prompt: str, continues: bool, guide: str, split_by_default: bool
) -> ReplyForm | None:
    """None if all of the output is text. `continues` says that the prompt ends inside the last message."""
    dialect, split = chat_format.dialect, chat.split_reasoning
    if split is None:
        split = _implies_split(chat) or split_by_default or always_splits(chat_format)
    if dialect is None or not (chat.tools or (split and dialect.reasoning_open)):
        return None
    choice = "required" if chat.tool_name else chat.tool_choice or "auto"
    tools = [tool for tool in chat.tools if chat.tool_name in ("", tool.name)]
    start = _start(dialect, prompt, chat.messages[-1].text if continues else "")
    budget = 0 if chat.reasoning_effort == "none" else chat.max_reasoning_tokens
    form = ReplyForm(
        dialect=dialect,
        start=start,
        functions=tuple(Function(tool.name, tool.parameters or "{}", tool.strict) for tool in tools),
        choice=choice,
        parallel=chat.parallel_tool_calls and not chat.tool_name,
        max_reasoning_tokens=budget if dialect.reasoning_open and start in ("fresh", "reasoning") else None,
        guide="" if choice == "required" else guide,
    )
    if form.may_call and start == "text" and not form.calls_follow_text:
        raise InvalidArgument("INVALID_OPTIONS", "continue_final_message leaves no place where a call could begin.")
    if form.may_call and form.guide and dialect.opening[0].startswith("{"):
        raise InvalidArgument(
            "INVALID_OPTIONS",
            f"In the {dialect.name} dialect a call is plain JSON, so {guide} needs a tool_choice other than auto.",
        )
    return form


def _start(dialect: Dialect, prompt: str, continued: str) -> Start:
    """A template may open the reasoning for the model, or open and close it."""
    first, last = dialect.reasoning_open, dialect.reasoning_close
    tail = prompt[-_TAIL_CHARACTERS:].rstrip()
    if first and (tail.endswith(first) or continued.rfind(first) > continued.rfind(last)):
        return "reasoning"
    if tail.endswith(last) and last and not dialect.answer_open:
        return "reasoned"
    return "text" if continued or tail.endswith(dialect.answer_open) else "fresh"
