"""A conversation as its model's template takes it: transformers' messages and variables."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from model_formats.text.chat_template import ChatTemplate, Messages, Variables, in_parts, with_text_added
from model_formats.text.dialects.detection import ChatFormat, tool_variables
from model_formats.text.dialects.table import Dialect
from runtime_service.chat.conversation import Chat, ChatMessage, ContentPart, Tool, ToolCall
from service_core.errors import InvalidArgument, refuse_all

# Arguments of transformers' `apply_chat_template` that never reach the template, and that are not honoured here.
_NOT_VARIABLES = {
    *("chat_template", "tokenize", "tokenizer_kwargs", "sanitize_control_tokens"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
# Templates differ in what they call these.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_USUAL_ROLES = ("system", "user", "assistant")
_MOST_WARNINGS = 8
_SOUGHT_CHARACTERS = 200


def template_input(chat: Chat, chat_format: ChatFormat) -> tuple[Messages, Variables]:
    turns, variables = in_call_order(chat.messages), _own_variables(chat)
    if variables.get("continue_final_message") and turns and turns[-1].tool_calls:
        raise InvalidArgument("CHAT_REFUSED", "A last message with calls cannot be continued. Add their results.")
    if not chat_format.takes_later_system:
        turns = _without_later_system(turns)
    messages = [_message(each, chat_format, each is turns[-1]) for each in turns]
    if chat.reasoning_effort:
        # gpt-oss cannot be told not to reason, and is stopped by the grammar.
        level = "low" if chat.reasoning_effort == "none" and always_splits(chat_format) else chat.reasoning_effort
        variables = effort_variables(chat.reasoning_effort) | {"reasoning_effort": level} | variables
    if chat.tools:
        if variables.get("tools"):
            raise InvalidArgument("INVALID_FIELD", "Give tools in `tools` or in template_variables, not in both.")
        variables |= tool_variables([_tool(tool) for tool in chat.tools])
        if chat_format.dialect and not chat_format.lists_tools:
            messages = _with_tools_listed(messages, variables["tools"], chat_format.dialect)
    if chat_format.needs_parts:
        messages = list(map(in_parts, messages))
    return messages, variables


def continues_text(chat: Chat) -> bool:
    """Whether the output goes on from what the last message says."""
    # Variables can be long, and few chats have this one.
    if "continue_final_message" not in (chat.template_variables or ""):
        return False
    return bool(_own_variables(chat).get("continue_final_message") and chat.messages[-1].text)


def effort_variables(effort: str) -> Variables:
    return {"reasoning_effort": effort, **dict.fromkeys(_THINKING_SWITCHES, effort != "none")}


def always_splits(chat_format: ChatFormat) -> bool:
    """Text that comes under headers cannot be read without them."""
    return bool(chat_format.dialect and chat_format.dialect.answer_open)


def warnings(chat: Chat, template: ChatTemplate | None, prompt: str) -> tuple[str, ...]:
    """Roles pass unchanged, and a template may leave out or copy one that it does not know."""
    if template is None:
        return ()
    roles = [role for role in dict.fromkeys(each.role for each in chat.messages) if role not in _USUAL_ROLES]
    found = [
        f"The model's chat template does not name the role {role[:80]!r}, so the model may not see or follow it."
        for role in roles[:_MOST_WARNINGS]
        if not template.mentions(f"'{role}'", f'"{role}"')
    ]
    # Many templates take only one system message, or only a first one.
    system = [(number, each.text.strip()) for number, each in enumerate(chat.messages) if each.role == "system"]
    if system and system[-1][0] > 0:
        found += [
            f"The model's chat template left out or changed the system message at index {number}."
            for number, text in system[:_MOST_WARNINGS]
            if text[:_SOUGHT_CHARACTERS] not in prompt
        ]
    if chat.reasoning_effort not in (None, "none") and not template.mentions("reasoning_effort"):
        found.append("This model's reasoning is on or off, with no levels. max_reasoning_tokens shortens it.")
    return tuple(found)


def json_object(text: str, subject: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument("INVALID_FIELD", f"{subject} must be a JSON object: {error}") from None


def _own_variables(chat: Chat) -> Variables:
    variables = json_object(chat.template_variables or "", "template_variables")
    refuse_all("INVALID_FIELD", "The chat template's variables cannot be used", list(_variable_problems(variables)))
    return variables


def _variable_problems(variables: Variables) -> Iterator[str]:
    for name, value in variables.items():
        if name in ("messages", "conversation", "conversations"):
            yield f"`{name}` cannot be among them; the chat gives the messages"
        elif name in _NOT_VARIABLES:
            yield f"`{name}` is an argument of apply_chat_template that is not supported"
        elif name == "continue_final_message" and value not in (None, False, True, "content"):
            yield "`continue_final_message` must be true or false"
    if variables.get("continue_final_message") and variables.get("add_generation_prompt"):
        yield "`continue_final_message` and `add_generation_prompt` exclude each other"


def _tool(tool: Tool) -> dict[str, Any]:
    """Templates read all three fields without asking whether they are there."""
    schema = json_object(tool.parameters, f"The parameters of {tool.name}") or {"type": "object", "properties": {}}
    if schema.get("type", "object") != "object":
        raise InvalidArgument("INVALID_FIELD", f"The parameters of {tool.name} must be a schema of type `object`.")
    return {"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": schema}}


def in_call_order(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Most templates leave ids out, so that only its place ties a result to its call."""
    ordered: list[ChatMessage] = []
    for are_results, group in itertools.groupby(messages, lambda each: each.role == "tool"):
        run = list(group)
        places = {call.id: place for place, call in enumerate(ordered[-1].tool_calls)} if ordered else {}
        if are_results and all(each.tool_call_id in places for each in run):
            run = [run[at] for _, at in sorted((places[each.tool_call_id], at) for at, each in enumerate(run))]
        ordered += run
    return ordered


def _without_later_system(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Each joins a turn beside it, so that roles still alternate. At the start, it would end the cached prefix."""
    runs: list[list[ChatMessage]] = []
    for message in messages:
        first = runs[-1][0].role if runs else ""
        leads_user = first == "system" and len(runs) > 1 and runs[-1][-1].role == "system" and message.role == "user"
        if leads_user or (message.role == "system" and first in ("system", "user", "tool")):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run, "user" if at and run[0].role == "system" else run[0].role) for at, run in enumerate(runs)]


def _joined(run: Sequence[ChatMessage], role: str) -> ChatMessage:
    parts = [part for each in run for part in (ContentPart("\n\n"), *(each.parts or [ContentPart(each.content)]))]
    host = next((each for each in run if each.role == role), run[0])
    return msgspec.structs.replace(host, role=role, content="", parts=tuple(parts[1:]))


def _message(message: ChatMessage, chat_format: ChatFormat, is_last: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": message.role, "content": _content(message)}
    if message.name:
        entry["name"] = message.name
    if message.reasoning:
        entry |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
    if message.tool_call_id:
        entry["tool_call_id"] = _call_id(message.tool_call_id, chat_format.dialect)
    return entry | _with_calls(message, chat_format, is_last) if message.tool_calls else entry


def _content(message: ChatMessage) -> str | list[dict[str, str]]:
    """Text alone is a string, which is all that most templates read. A template only marks a picture's place."""
    if all(part.image is None for part in message.parts):
        return message.text
    return [{"type": "text", "text": part.text} if part.image is None else {"type": "image"} for part in message.parts]


def _with_calls(message: ChatMessage, chat_format: ChatFormat, is_last: bool) -> dict[str, Any]:
    dialect, calls = chat_format.dialect, message.tool_calls
    if dialect is None or not dialect.opening:
        raise no_dialect("tool_calls")
    if len(calls) > 1 and not dialect.parallel:
        problem = f"The {dialect.name} dialect has one of tool_calls in a message. Follow each with its result."
        raise InvalidArgument("CHAT_REFUSED", problem)
    arguments = [json_object(call.arguments, f"The arguments of a call of {call.name[:128]}") for call in calls]
    if chat_format.calls_as == "content":
        written = "\n".join(_written(dialect, call.name, each) for call, each in zip(calls, arguments, strict=True))
        return {"content": f"{message.text}\n{written}" if message.text else written}
    as_text = chat_format.calls_as == "text"
    fields: dict[str, Any] = {
        "tool_calls": [
            _call(call, (call.arguments or "{}") if as_text else each, dialect)
            for call, each in zip(calls, arguments, strict=True)
        ]
    }
    # Harmony's template has room for one text before a call. Gemma's puts text after the results, and ends the turn.
    if message.text and (message.reasoning if dialect.answer_open else dialect.name == "gemma4" and not is_last):
        text = "\n\n".join(filter(None, (message.reasoning, message.text)))
        fields |= {"content": "", **dict.fromkeys(_REASONING_KEYS, text)}
    return fields


def _call(call: ToolCall, arguments: object, dialect: Dialect) -> dict[str, Any]:
    return {
        "id": _call_id(call.id, dialect),
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _call_id(given: str, dialect: Dialect | None) -> str:
    length = dialect.id_length if dialect else 0
    if not length or (len(given) == length and given.isalnum()):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:length]


def _written(dialect: Dialect, name: str, arguments: dict[str, Any]) -> str:
    """One call, as the model would write it."""
    if dialect.arguments == "bare":
        raise InvalidArgument("CHAT_REFUSED", f"The {dialect.name} dialect needs a chat template that renders tools.")
    text = _json(arguments)
    if dialect.arguments == "tags":
        text = "".join(_tag(dialect, key, value) for key, value in arguments.items())
    head = dialect.opening[0] + dialect.before_first[0] + dialect.before_name
    return head + name + dialect.after_name[0] + text + dialect.after_arguments[0] + dialect.closing


def _tag(dialect: Dialect, key: str, value: object) -> str:
    if isinstance(value, str):
        return dialect.key_open + key + dialect.key_close + value + dialect.value_close
    return dialect.key_open + key + (dialect.json_key_close or dialect.key_close) + _json(value) + dialect.value_close


def _with_tools_listed(messages: Messages, tools: list[dict[str, Any]], dialect: Dialect) -> Messages:
    """For a template that would leave them out, as DeepSeek's does."""
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    example = _written(dialect, "function_name", {"parameter": "value"})
    text = f"You can call these functions:\n{listing}\n\nWrite a call in this form:\n{example}"
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [with_text_added(messages[0], f"\n\n{text}"), *messages[1:]]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def no_dialect(field: str) -> InvalidArgument:
    return InvalidArgument(
        "NO_DIALECT",
        f"`{field}` cannot be honoured: no dialect for it was recognised in this model's chat template. If the model "
        "has one, name it in the load option `dialect`.",
    )
