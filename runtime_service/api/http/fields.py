"""A JSON body's fields, with all that clients send to mean "nothing special" taken out."""

import json
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec

from enginehouse.media import DETAILS, data_url_bytes
from service_core.errors import InvalidArgument
from service_core.options.validation import checked

T = TypeVar("T")

# Counted before parsing, since three bytes of JSON can become a hundred in memory, and parsing holds the GIL.
MAX_NESTED = 1 << 20
MAX_ENTRIES = 1 << 23
# These only label, route, pad or cache.
_WITHOUT_EFFECT = {
    *("user", "metadata", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "request_id", "session_id"),
    "client_metadata",
}
# Values that ask for nothing. Frameworks send them for OpenAI's and vLLM's fields, whether or not those are supported.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "documents", "stop_token_ids", "logit_bias"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("suffix", "stop", "regex", "json_schema"), ("",)),
    **dict.fromkeys(("store", "echo", "top_logprobs", "context_logits", "generation_logits"), (False,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "continue_final_message"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("response_format", "extra_body"), ({},)),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning", "spaces_between_special_tokens"), (True,)),
    "truncation_side": ("left",),
    "best_of": (1,),
    "modalities": ([], ["text"]),
    "verbosity": ("medium",),
}
# The caller's own data, in which a null or a 1.0 means what it says. A null among prompts would shift their indexes.
# In a path, "" stands for any entry of a list.
_VERBATIM = {
    ("prompt",),
    ("metadata",),
    ("json_schema",),
    ("guided_json",),
    ("structured_outputs", "json"),
    ("response_format", "json_schema", "schema"),
    ("text", "format", "schema"),
    ("output_config", "format", "schema"),
    ("tools", "", "function", "parameters"),
    ("tools", "", "parameters"),
    ("tools", "", "tools", "", "parameters"),
    ("tools", "", "input_schema"),
    ("messages", "", "tool_calls", "", "function", "arguments"),
    ("messages", "", "content", "", "input"),
}
_DEEPEST = 6
_LONGEST_SESSION_ID = 4096
_LONGEST_COMPLAINT = 400


class Closed(msgspec.Struct, forbid_unknown_fields=True):
    """An object inside a body, whose unknown fields are refused."""


def read_fields(data: bytes, known: Collection[str]) -> dict[str, Any]:
    for marks, most in (("[{:", MAX_NESTED), (",", MAX_ENTRIES)):
        if len(data) > most and sum(data.count(mark) for mark in marks.encode()) > most:
            raise invalid(f"The body has over {most} of the characters `{marks}`. Send less at once.")
    try:
        fields = _plain(msgspec.json.decode(data, type=dict[str, Any]), ())
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(f"The body must be a JSON object: {error}") from None
    if fields.get("best_of") == fields.get("n", 1):
        del fields["best_of"]
    neutral = _NEUTRAL | {"tool_choice": (), "function_call": ("auto",)} if fields.get("tools") else _NEUTRAL
    fields = {name: value for name, value in fields.items() if value not in neutral.get(name, ())}
    for name in fields:
        if name not in known and name not in _WITHOUT_EFFECT:
            raise InvalidArgument("UNSUPPORTED_FIELD", f"The field `{name[:100]}` is not supported.")
    if isinstance(key := fields.get("prompt_cache_key"), str):
        fields.setdefault("session_id", key[:_LONGEST_SESSION_ID])
    return fields


def typed(fields: dict[str, Any], kind: type[T]) -> T:
    """Like `checked`, for a body with `Closed` objects, whose complaints can quote any of its names."""
    try:
        return checked(fields, kind)
    except InvalidArgument as error:
        message = str(error)[:_LONGEST_COMPLAINT]
        if "unknown field" in message or ".type: invalid" in message:
            raise InvalidArgument("UNSUPPORTED_FIELD", f"Not supported: {message}") from None
        raise invalid(message) from None


def refuse_unknown(owner: str, value: Any, known: Collection[str]) -> None:
    """A switch that is off asks for nothing."""
    for name in value if isinstance(value, dict) else ():
        if name not in known and value[name] is not False:
            raise InvalidArgument(
                "UNSUPPORTED_FIELD",
                f"The field `{owner}.{name[:100]}` is not supported; {owner} takes {', '.join(known)}.",
            )


def image_at(name: str, url: object, detail: object) -> bytes:
    """The file in a data URL. `name` is that of the URL's field."""
    if detail not in DETAILS:
        raise InvalidArgument("UNSUPPORTED_FIELD", f"A picture's `detail` must be one of {', '.join(DETAILS)}.")
    try:
        return data_url_bytes(url)
    except ValueError as error:
        raise invalid(f"`{name}` cannot be read: {error}.") from None


def json_text(name: str, value: Any) -> str:
    try:
        return json.dumps(value)
    except RecursionError:
        raise invalid(f"{name} is nested too deeply.") from None


def invalid(message: str) -> InvalidArgument:
    return InvalidArgument("INVALID_FIELD", message)


def _plain(value: Any, path: tuple[str, ...]) -> Any:
    """A null at any depth is unset, and JSON has no difference between 40.0 and 40."""
    if path in _VERBATIM or len(path) > _DEEPEST or (len(path) == 2 and path[0] == "chat_template_kwargs"):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) <= 2**53 else value
    if isinstance(value, dict):
        return {name: _plain(inner, (*path, name)) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        inside = (*path, "")
        return [inner if type(inner) in (int, str) else _plain(inner, inside) for inner in value if inner is not None]
    return value
