"""A JSON body becomes the runtime's own requests."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from runtime_service.api.openai.chats import read_message, read_tool, read_tool_choice
from runtime_service.api.openai.fields import invalid, json_text, read_fields, refuse_unknown
from runtime_service.api.transcripts import check_prompt_count
from runtime_service.chat.conversation import MAX_MESSAGES, MAX_TOOLS
from runtime_service.requests import prompts
from runtime_service.requests.costs import within_call_limit
from runtime_service.requests.inputs import Name, Request
from runtime_service.requests.options import Options
from service_core.options.validation import checked

_COMPLETION_TOKENS = 16
# Longer than any prompt: OpenAI's penalties count generated tokens alone.
_WHOLE_PROMPT = 2**30
# The runtime's own options may be sent too, but for those whose output has no place in the answer.
_OPTIONS = set(Options.__struct_fields__) - {"logprobs", "prompt_logprobs", "context_logits", "generation_logits"}
# As transformers spells them.
_EARLY_STOPPING = {True: "first", False: "heuristic"}
# The fields of nested objects, with those that only label, pad or cache.
_STREAM_FIELDS = ("include_usage", "include_obfuscation")
_SCHEMA_FIELDS = ("schema", "name", "description", "strict")
# These pass to the chat as they are.
_CHAT_FIELDS = ("parallel_tool_calls", "reasoning_effort", "max_reasoning_tokens", "split_reasoning")


class _Schema(msgspec.Struct):
    schema: dict[str, Any]


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False


class Body(msgspec.Struct, kw_only=True):
    model: Name
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None
    prompt_table: Name = ""

    @property
    def wants_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage


class CompletionBody(Body, kw_only=True):
    prompt: str | list[Any]
    logprobs: Annotated[int, Meta(ge=0)] | None = None
    echo: bool = False


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    max_completion_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] = {}
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    max_reasoning_tokens: int | None = None
    split_reasoning: bool | None = None


class Call(msgspec.Struct):
    body: CompletionBody | ChatBody
    # Checked once, and shared by all its prompts.
    options: Options
    prompts: list[dict[str, Any]]
    # With `echo`, `max_tokens=0` scores the prompt; one token is generated and dropped.
    only_scores: bool = False

    def requests(self, model: str, adapter: Mapping[str, str], continues_prompt: bool) -> list[Request]:
        """`continues_prompt` is false for a model with an encoder."""
        shared: dict[str, Any] = {
            "model": model,
            "prompt_table": self.body.prompt_table,
            **adapter,
            "options": self.options,
        }
        shared["joins_prompt"] = continues_prompt and isinstance(self.body, CompletionBody)
        if self.body.prompt_table and "prompt_table" in adapter:
            raise invalid("model already names a prompt table, so prompt_table cannot be given too.")
        return within_call_limit(checked(shared | prompt, Request) for prompt in self.prompts)


def read_completion(data: bytes) -> Call:
    fields = _fields(data, CompletionBody)
    if isinstance(fields.get("logprobs"), bool):
        fields["logprobs"] = 0 if fields["logprobs"] else None
    body = checked(fields, CompletionBody)
    options = {"max_tokens": _COMPLETION_TOKENS, **_options(fields, body), "logprobs": body.logprobs}
    only_scores = body.echo and options["max_tokens"] == 0
    if body.echo:
        options |= {"prompt_logprobs": body.logprobs, "max_tokens": 1 if only_scores else options["max_tokens"]}
    one = isinstance(body.prompt, str) or (body.prompt and isinstance(body.prompt[0], int))
    given: Any = [body.prompt] if one else body.prompt
    check_prompt_count("prompt", len(given))
    prompts.check_id_count(max(len(prompt) if isinstance(prompt, list) else 0 for prompt in given))
    inputs = [{"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}} for prompt in given]
    return Call(body, checked(options, Options), inputs, only_scores)


def read_chat(data: bytes) -> Call:
    fields = _fields(data, ChatBody)
    if fields.get("logprobs") == 0:
        del fields["logprobs"]
    body = checked(fields, ChatBody)
    options = _options(fields, body)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs needs logprobs to be true.")
    if body.logprobs:
        options["logprobs"] = body.top_logprobs
    if (most := body.max_completion_tokens) is not None and options.setdefault("max_tokens", most) != most:
        raise invalid("max_tokens and max_completion_tokens differ. Give only one of them.")
    variables = json_text("chat_template_kwargs", body.chat_template_kwargs)
    chat = {"messages": list(map(read_message, body.messages)), "template_variables": variables}
    chat |= {"tools": list(map(read_tool, body.tools)), **read_tool_choice(body.tool_choice)}
    chat |= {name: getattr(body, name) for name in _CHAT_FIELDS}
    return Call(body, checked(options, Options), [{"chat": chat}])


def _fields(data: bytes, kind: type[Body]) -> dict[str, Any]:
    fields = read_fields(data, {*_OPTIONS, *kind.__struct_fields__})
    refuse_unknown("stream_options", fields.get("stream_options"), _STREAM_FIELDS)
    if isinstance(wanted := fields.get("response_format"), dict):
        refuse_unknown("response_format", wanted, _Format.__struct_fields__)
        refuse_unknown("response_format.json_schema", wanted.get("json_schema"), _SCHEMA_FIELDS)
        if "json_schema" in wanted and wanted.get("type") != "json_schema":
            raise invalid("response_format.json_schema is used only if response_format.type is json_schema.")
    return fields


def _options(fields: Mapping[str, Any], body: Body) -> dict[str, Any]:
    options = {name: value for name, value in fields.items() if name in _OPTIONS}
    if isinstance(stop := options.get("stop"), str | list):
        options["stop"] = [stop] if isinstance(stop, str) else [each for each in stop if each != ""]
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if isinstance(options.get("early_stopping"), bool):
        options["early_stopping"] = _EARLY_STOPPING[options["early_stopping"]]
    if isinstance(options.get("seed"), int):
        options["seed"] %= 2**64
    if options.get("top_p") == 0:
        options |= {"top_p": None, "top_k": 1}
    if options.get("presence_penalty") or options.get("frequency_penalty"):
        options.setdefault("prompt_ignore_length", _WHOLE_PROMPT)
    try:
        options["logit_bias"] = {int(key): value for key, value in options.get("logit_bias", {}).items()}
    except (AttributeError, ValueError):
        raise invalid("logit_bias must map token ids to numbers.") from None
    if body.response_format and body.response_format.type != "text":
        if "json_schema" in options:
            raise invalid("Give response_format or json_schema, not both.")
        options["json_schema"] = _schema(body.response_format)
    if isinstance(options.get("json_schema"), dict):
        options["json_schema"] = json_text("json_schema", options["json_schema"])
    return options


def _schema(wanted: _Format) -> dict[str, Any]:
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise invalid("response_format of type json_schema needs json_schema.schema.")
    return wanted.json_schema.schema
