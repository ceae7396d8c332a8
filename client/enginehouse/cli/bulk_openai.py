"""Lines of a bulk job in OpenAI's batch format, and their answers."""

import time
from typing import Any

from enginehouse.errors import Error, invalid
from enginehouse.results import Result, Sequence

Json = dict[str, Any]

CHAT_URL, TEXT_URL = "/v1/chat/completions", "/v1/completions"
COMPLETION_DEFAULTS: Json = {"max_tokens": 16, "joins_prompt": True}
_WITHOUT_EFFECT = ("user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key")
_RENAMED = {"max_completion_tokens": "max_tokens", "chat_template_kwargs": "template_variables"}
_SWITCHES = (
    "stream",
    "store",
    "echo",
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "context_logits",
    "generation_logits",
)
# Longer than any prompt: OpenAI's penalties count generated tokens alone.
_WHOLE_PROMPT = 2**30
_FINISH_REASONS = {"end": "stop", "stop": "stop", "tool_calls": "tool_calls"}


def read_batch_line(line: Json) -> Json:
    """The arguments of its request."""
    if unknown := line.keys() - {"custom_id", "method", "url", "body"}:
        raise invalid("INVALID_LINE", f"A batch line has no field `{min(unknown)}`. --keep-columns carries it through.")
    if line.get("method", "POST") != "POST" or line.get("url") not in (CHAT_URL, TEXT_URL):
        raise invalid("INVALID_LINE", f"A batch line must POST to the `url` {CHAT_URL} or {TEXT_URL}.")
    wanted = "messages" if line["url"] == CHAT_URL else "prompt"
    if not isinstance(line["body"], dict) or wanted not in line["body"]:
        raise invalid("INVALID_LINE", f"For {line['url']}, `body` must be an object with `{wanted}`.")
    own = {name: value for name, value in line["body"].items() if value is not None and name not in _WITHOUT_EFFECT}
    for name in _SWITCHES:
        if own.pop(name, False) is not False:
            raise invalid("UNSUPPORTED_FIELD", f"`{name}` is not supported in a batch line.")
    for theirs, ours in _RENAMED.items():
        if theirs in own and own.setdefault(ours, value := own.pop(theirs)) != value:
            raise invalid("INVALID_LINE", f"{ours} and {theirs} differ. Give only one of them.")
    if schema := _schema(own.pop("response_format", {"type": "text"})):
        if "json_schema" in own:
            raise invalid("INVALID_LINE", "Give response_format or json_schema, not both.")
        own |= schema
    if own.get("presence_penalty") or own.get("frequency_penalty"):
        own.setdefault("prompt_ignore_length", _WHOLE_PROMPT)
    for message in own["messages"] if isinstance(own.get("messages"), list) else ():
        if isinstance(message, dict) and message.get("role") == "developer":
            message["role"] = "system"
    return own


def _schema(wanted: Any) -> Json:
    match wanted:
        case {"type": "text", **rest} if not rest:
            return {}
        case {"type": "json_object", **rest} if not rest:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise invalid("INVALID_LINE", "response_format must be of type text, json_object, or json_schema with a schema.")


def batch_failure(error: Error) -> Json:
    return {"response": None, "error": {"code": error.reason, "message": str(error)}}


def batch_answer(url: str, request_id: str, model: str, result: Result) -> Json:
    """`summary` is ours: a later run reads from it which weights answered."""
    summary, chat = result.summary, url == CHAT_URL
    body = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{request_id}",
        "object": "chat.completion" if chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": index, **_choice(each, chat)} for index, each in enumerate(result.sequences)],
        "usage": {
            "prompt_tokens": summary.prompt_tokens,
            "completion_tokens": summary.output_tokens,
            "total_tokens": summary.prompt_tokens + summary.output_tokens,
            "prompt_tokens_details": {"cached_tokens": summary.cached_tokens},
        },
    }
    return {"response": {"status_code": 200, "request_id": request_id, "body": body}, "error": None, "summary": summary}


def _choice(sequence: Sequence, chat: bool) -> Json:
    ending = {"finish_reason": _FINISH_REASONS.get(sequence.finish_reason or "", "length"), "logprobs": None}
    return ending | ({"message": sequence.message} if chat else {"text": sequence.text})
