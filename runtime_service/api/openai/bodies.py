"""The body of a completion or a chat completion becomes the runtime's own requests."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from model_executors.options import Count
from runtime_service.api.http.calls import OPTIONS, Body, Call, Json, put, read_options
from runtime_service.api.http.fields import invalid, read_fields, refuse_unknown
from runtime_service.api.openai.chats import ChatFields
from runtime_service.api.transcripts import check_prompt_count
from runtime_service.api.vllm import fields as vllm
from runtime_service.chat.conversation import MAX_MESSAGES
from runtime_service.requests import prompts
from runtime_service.requests.options import Options
from service_core.errors import InvalidArgument
from service_core.options.validation import checked

_COMPLETION_TOKENS = 16
# The fields of nested objects, with those that only label, pad or cache.
_STREAM_FIELDS = ("include_usage", "continuous_usage_stats", "include_obfuscation")
_SCHEMA_FIELDS = ("schema", "name", "description", "strict")


class _Schema(msgspec.Struct):
    schema: dict[str, Any]


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(Body, kw_only=True):
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    response_format: _Format | None = None
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False

    @property
    def wants_usage(self) -> bool:
        return self.stream_options.include_usage


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: str | list[Any]
    logprobs: Annotated[int, Meta(ge=0)] | None = None
    echo: bool = False


class ChatBody(ChoicesBody, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    max_completion_tokens: int | None = None


def read_completion(data: bytes) -> Call:
    fields = _fields(data, CompletionBody.__struct_fields__, adds_special_tokens=True)
    if isinstance(fields.get("logprobs"), bool):
        fields["logprobs"] = 0 if fields["logprobs"] else None
    body = checked(fields, CompletionBody)
    options = {"max_tokens": _COMPLETION_TOKENS, **_options(fields, body), "logprobs": body.logprobs}
    only_scores = body.echo and options["max_tokens"] == 0
    if body.echo:
        counts = [count for count in (body.logprobs, body.prompt_logprobs) if count is not None]
        options["prompt_logprobs"] = max(counts, default=None)
        options["max_tokens"] = 1 if only_scores else options["max_tokens"]
    one = isinstance(body.prompt, str) or (body.prompt and isinstance(body.prompt[0], int))
    given: Any = [body.prompt] if one else body.prompt
    check_prompt_count("prompt", len(given))
    prompts.check_id_count(max(len(prompt) if isinstance(prompt, list) else 0 for prompt in given))
    inputs = [{"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}} for prompt in given]
    return Call(body, checked(options, Options), inputs, only_scores)


def read_chat(data: bytes) -> Call:
    known = {*ChatBody.__struct_fields__, *ChatFields.__struct_fields__, *vllm.CHAT_FIELDS}
    fields = _fields(data, known, adds_special_tokens=False)
    if fields.get("logprobs") == 0:
        del fields["logprobs"]
    body = checked(fields, ChatBody)
    options = _options(fields, body)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs needs logprobs to be true.")
    if body.logprobs:
        options["logprobs"] = body.top_logprobs
    put(options, "max_tokens", body.max_completion_tokens, "max_completion_tokens")
    return Call(body, checked(options, Options), [{"chat": checked(fields, ChatFields).chat()}])


def _fields(data: bytes, known: Collection[str], adds_special_tokens: bool) -> Json:
    fields = read_fields(data, {*OPTIONS, *vllm.FIELDS, "add_special_tokens", *known})
    if fields.get("add_special_tokens", adds_special_tokens) != adds_special_tokens:
        raise InvalidArgument(
            "UNSUPPORTED_FIELD", "`add_special_tokens` cannot be changed here. Send token ids to /v1/completions."
        )
    vllm.rename(fields)
    refuse_unknown("stream_options", fields.get("stream_options"), _STREAM_FIELDS)
    if isinstance(wanted := fields.get("response_format"), dict):
        refuse_unknown("response_format", wanted, _Format.__struct_fields__)
        refuse_unknown("response_format.json_schema", wanted.get("json_schema"), _SCHEMA_FIELDS)
        if "json_schema" in wanted and wanted.get("type") != "json_schema":
            raise invalid("response_format.json_schema is used only if response_format.type is json_schema.")
    return fields


def _options(fields: Json, body: ChoicesBody) -> Json:
    if body.response_format and body.response_format.type != "text":
        if "json_schema" in fields:
            raise invalid("Give response_format or json_schema, not both.")
        fields["json_schema"] = _schema(body.response_format)
    if body.stream and body.prompt_logprobs is not None:
        raise invalid("prompt_logprobs cannot be streamed.")
    return read_options(fields) | {"prompt_logprobs": body.prompt_logprobs}


def _schema(wanted: _Format) -> dict[str, Any]:
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise invalid("response_format of type json_schema needs json_schema.schema.")
    return wanted.json_schema.schema
