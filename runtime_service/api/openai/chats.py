"""OpenAI's messages, tools and calls, to and from the runtime's own conversation."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from enginehouse.media import content_fields
from runtime_service.api.http.calls import Json
from runtime_service.api.http.fields import image_at, invalid, json_text, refuse_unknown
from runtime_service.chat.conversation import MAX_MESSAGES, MAX_TOOLS
from runtime_service.chat.replies import ToolCallDelta, join_calls
from runtime_service.requests.outputs import Delta
from service_core.errors import InvalidArgument

# With those that only label, cache, or repeat what a client has parsed.
_MESSAGE_FIELDS = {
    *("role", "content", "name", "reasoning", "reasoning_content", "tool_calls", "tool_call_id"),
    *("parsed", "provider_specific_fields"),
}
_PART_FIELDS = ("type", "cache_control", "prompt_cache_breakpoint")
_TOOL_FIELDS = ("type", "function", "cache_control")
_CALL_FIELDS = ("id", "type", "function", "index")
# These pass to the chat as they are.
_PASSED = ("parallel_tool_calls", "reasoning_effort", "max_reasoning_tokens", "split_reasoning")


class ChatFields(msgspec.Struct, kw_only=True):
    messages: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] = []
    chat_template_kwargs: Json = {}
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    max_reasoning_tokens: int | None = None
    split_reasoning: bool | None = None

    def chat(self) -> Json:
        return {
            "messages": list(map(read_message, self.messages)),
            "template_variables": json_text("chat_template_kwargs", self.chat_template_kwargs),
            "tools": list(map(read_tool, self.tools)),
            **read_tool_choice(self.tool_choice),
            **{name: getattr(self, name) for name in _PASSED},
        }


def read_message(message: Mapping[str, Any]) -> Json:
    """Clients send an earlier answer back whole, with its empty fields."""
    for name in message.keys() - _MESSAGE_FIELDS:
        # lm-evaluation-harness marks each of its messages as text.
        if message[name] and (name, message[name]) != ("type", "text"):
            raise InvalidArgument("UNSUPPORTED_FIELD", f"The field `{name[:100]}` of a message is not supported.")
    role, content = message.get("role"), message.get("content", "")
    calls = message.get("tool_calls") or []
    return {
        "role": "system" if role == "developer" else role,
        **(content_fields(map(_piece, content)) if isinstance(content, list) else {"content": content}),
        "name": message.get("name") or "",
        "reasoning": message.get("reasoning") or message.get("reasoning_content") or "",
        "tool_calls": list(map(_read_call, calls)) if isinstance(calls, list) else calls,
        "tool_call_id": message.get("tool_call_id") or "",
    }


def read_tool(tool: Json) -> Json:
    function = _function("tools", tool, _TOOL_FIELDS, ("name", "description", "parameters", "strict"))
    return function | {"parameters": json_text("parameters", function.get("parameters", {}))}


def read_tool_choice(choice: str | Json | None) -> Json:
    if not isinstance(choice, dict):
        return {"tool_choice": choice}
    if not (name := _function("tool_choice", choice, _TOOL_FIELDS, ("name",)).get("name")):
        raise invalid("tool_choice.function needs a name.")
    return {"tool_choice": "required", "tool_name": name}


def _read_call(call: Any) -> Json:
    function = _function("tool_calls", call, _CALL_FIELDS, ("name", "arguments", "parsed_arguments"))
    arguments = function.get("arguments", "")
    arguments = json_text("arguments", arguments) if isinstance(arguments, dict) else arguments
    return function | {"id": call.get("id", ""), "arguments": arguments}


def _function(owner: str, entry: Any, outer: tuple[str, ...], inner: tuple[str, ...]) -> Json:
    if isinstance(entry, dict) and (kind := entry.get("type", "function")) != "function":
        raise InvalidArgument("UNSUPPORTED_FIELD", f"`{owner}` takes the type `function`, not {json.dumps(kind):.80}.")
    if not isinstance(entry, dict) or not isinstance(function := entry.get("function"), dict):
        raise invalid(f'`{owner}` takes objects such as {{"type": "function", "function": {{"name": ...}}}}.')
    refuse_unknown(owner, entry, outer)
    refuse_unknown(f"{owner}.function", function, inner)
    return function


def _piece(part: Any) -> str | bytes:
    kind = part.get("type", "text") if isinstance(part, dict) else None
    if kind == "text" and isinstance(text := part.get("text", ""), str):
        refuse_unknown("content", part, ("text", *_PART_FIELDS))
        return text
    if kind == "image_url" and (given := part.get("image_url")):
        # LangChain and vLLM also take the URL alone.
        picture = given if isinstance(given, dict) else {"url": given}
        refuse_unknown("content", part, ("image_url", *_PART_FIELDS))
        refuse_unknown("image_url", picture, ("url", "detail"))
        return image_at("image_url", picture.get("url"), picture.get("detail", "auto"))
    raise InvalidArgument(
        "UNSUPPORTED_FIELD",
        "A message's content can have only parts of type `text` or `image_url`, each with the field of that name.",
    )


def write_message(delta: Delta, streamed: bool) -> Json:
    """A whole message leaves out a call that was cut off. In a stream, the finish reason shows it."""
    message: Json = {"content": delta.text}
    if delta.reasoning:
        # Clients look for one name or the other.
        message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
    pieces = join_calls(delta.tool_calls) if delta.tool_calls else []
    if calls := [_write_call(piece, streamed) for piece in pieces if streamed or piece.complete]:
        message |= {"content": delta.text or None, "tool_calls": calls}
    return message


def _write_call(piece: ToolCallDelta, streamed: bool) -> Json:
    call: Json = {"index": piece.index} if streamed else {}
    if not piece.id:
        return call | {"function": {"arguments": piece.arguments}}
    return call | {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.arguments}}
