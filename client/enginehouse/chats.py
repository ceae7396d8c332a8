"""Messages and tools in OpenAI's shapes become the fields of `Chat`. Its own flat shapes are taken too."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from enginehouse.errors import invalid
from enginehouse.media import DETAILS, content_fields, data_url_bytes, file_bytes
from enginehouse.v1.generation_pb2 import Chat

Messages = Iterable[Mapping[str, Any]]

CHAT_OPTIONS = tuple(Chat.DESCRIPTOR.fields_by_name)
# OpenAI's clients send an earlier answer back with these, empty.
_EMPTY_IN_ANSWERS = ("refusal", "annotations", "audio", "function_call")


def chat_fields(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """`options` are among `CHAT_OPTIONS`."""
    fields = {name: value for name, value in options.items() if value is not None}
    if "messages" not in fields:
        if fields:
            raise invalid(
                "INVALID_OPTION", f"Options such as `{next(iter(fields))}` are for a chat, so they need `messages`."
            )
        return None
    fields["messages"] = _each(fields["messages"], _message)
    if "tools" in fields:
        fields["tools"] = _each(fields["tools"], _function)
    choice = fields.get("tool_choice", "auto")
    if choice not in ("auto", "none", "required"):
        name = _function(choice).get("name") if isinstance(choice, Mapping) else choice
        fields |= {"tool_choice": "required", "tool_name": name or choice}
    return fields


def _each(entries: Any, convert: Any) -> Any:
    """What has another shape is left for the encoder to refuse."""
    entries = entries.tolist() if hasattr(entries, "tolist") else entries
    if isinstance(entries, Mapping):
        return [convert(entries)]
    if not isinstance(entries, Iterable) or isinstance(entries, str | bytes | set) or hasattr(entries, "columns"):
        return entries
    return [convert(entry) if isinstance(entry, Mapping) else entry for entry in entries]


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in message.items() if value or name not in _EMPTY_IN_ANSWERS}
    if reasoning := fields.pop("reasoning_content", None):
        fields["reasoning"] = reasoning
    if fields.get("tool_calls") is not None:
        fields["tool_calls"] = _each(fields["tool_calls"], _function)
    if isinstance(fields.get("content"), list | tuple):
        fields |= content_fields(map(_piece, fields.pop("content")))
    return fields


def _piece(part: Any) -> str | bytes:
    """A part of a message, in OpenAI's shape or in transformers'."""
    match part:
        case {"type": "text"} if isinstance(text := part.get("text", ""), str):
            return text
        case {"type": "image", "image": file} | {"type": "image", "path": file} | {"type": "image", "url": file}:
            return file_bytes("image", file)
        case {"type": "image_url", "image_url": {"url": url} as picture}:
            if picture.get("detail") not in (None, *DETAILS):
                raise invalid("INVALID_OPTION", f"A picture's `detail` must be one of {', '.join(DETAILS)}.")
            try:
                return data_url_bytes(url)
            except ValueError as error:
                raise invalid("INVALID_OPTION", f"`image_url` cannot be read: {error}.") from None
    raise invalid(
        "INVALID_OPTION",
        f'A part of `content` in `messages` cannot be {part!r:.80}. Give {{"type": "text", "text": ...}}, '
        '{"type": "image", "image": a path or bytes} or {"type": "image_url", "image_url": {"url": "data:..."}}.',
    )


def _function(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A tool, a call or a choice."""
    if entry.get("type") not in (None, "function"):
        raise invalid("INVALID_OPTION", f"A tool's `type` cannot be {entry['type']!r:.80}: only functions are called.")
    inner = entry.get("function")
    fields = {**entry, **inner, "function": None} if isinstance(inner, Mapping) else dict(entry)
    for name in ("parameters", "arguments"):
        if isinstance(fields.get(name), Mapping):
            fields[name] = json.dumps(dict(fields[name]), ensure_ascii=False)
    return {name: value for name, value in fields.items() if value is not None and name not in ("type", "index")}
