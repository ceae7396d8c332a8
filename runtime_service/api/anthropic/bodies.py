"""A body of `/v1/messages` becomes one chat."""
# A struct copies an empty default for each instance.
# ruff: noqa: RUF012

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from enginehouse.media import base64_bytes, content_fields
from model_executors.options import Count, Word
from runtime_service.api.http.calls import OPTIONS, Body, Call, Json, put, read_options
from runtime_service.api.http.fields import Closed, image_at, invalid, json_text, read_fields, typed
from runtime_service.api.http.signatures import reasoning_in
from runtime_service.chat.conversation import MAX_MESSAGES, MAX_TOOLS, ReasoningEffort
from runtime_service.chat.templating import effort_variables
from runtime_service.requests.options import Options
from service_core.errors import InvalidArgument
from service_core.options.validation import checked

_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
# Claude Code begins its system prompt with this. It differs in each request, so no prefix would ever be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: [\w-]+=[^;\s]*;){1,64}\s*")


class _Cacheable(Closed, kw_only=True):
    # Every prefix is cached, without being asked for.
    cache_control: Any = None


class _Text(_Cacheable, tag="text"):
    text: str
    citations: Annotated[list[Any], Meta(max_length=0)] = []
    parsed_output: Any = None


class _Base64(Closed, tag="base64"):
    data: str
    media_type: str = ""


class _Url(Closed, tag="url"):
    url: str


class _Image(_Cacheable, tag="image"):
    source: _Base64 | _Url


class _Thinking(_Cacheable, tag="thinking"):
    thinking: str
    signature: str = ""

    def reasoning(self) -> str:
        return self.thinking or reasoning_in("signature", self.signature)


class _ToolUse(_Cacheable, tag="tool_use"):
    id: str
    name: str
    input: Json
    caller: Any = None


class _ToolResult(_Cacheable, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image] = ""
    is_error: bool = False


class _Message(Closed):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Image | _Thinking | _ToolUse | _ToolResult]


class _Tool(_Cacheable, tag="custom"):
    name: str
    input_schema: Json
    description: str = ""
    strict: bool = False
    eager_input_streaming: bool = True


class _ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Closed):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(Closed, tag="json_schema"):
    schema: Json


class _OutputConfig(Closed):
    effort: ReasoningEffort | None = None
    format: _Format | None = None


class _ClearThinking(Closed):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextManagement(Closed):
    """Only edits that clear nothing."""

    edits: Annotated[list[_ClearThinking], Meta(max_length=64)] = []


class MessagesBody(Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)]
    system: str | list[_Text] = ""
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig = msgspec.field(default_factory=_ThinkingConfig)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    stop_sequences: Annotated[list[Word], Meta(max_length=64)] = []
    chat_template_kwargs: Json = {}
    context_management: _ContextManagement | None = None
    cache_control: Any = None


def read_messages(data: bytes) -> Call:
    fields = read_fields(data, {*OPTIONS - {"n"}, *MessagesBody.__struct_fields__})
    if "parallel_tool_calls" in fields:
        raise invalid("In place of parallel_tool_calls, give tool_choice.disable_parallel_tool_use.")
    body = typed(fields, MessagesBody)
    fields.pop("stop_sequences", None)
    put(fields, "stop", body.stop_sequences or None, "stop_sequences")
    if wanted := body.output_config.format:
        if body.messages and body.messages[-1].role == "assistant":
            problem = "output_config.format is not supported when the last message is the assistant's."
            raise InvalidArgument("UNSUPPORTED_FIELD", problem)
        put(fields, "json_schema", wanted.schema, "output_config.format")
    return Call(body, checked(read_options(fields), Options), [{"chat": _chat(body)}])


def _chat(body: MessagesBody) -> Json:
    system = _BILLING_LINE.sub("", "".join(map(str, _pieces(body.system))))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    messages += [turn for message in body.messages for turn in _turns(message)]
    variables, choice = dict(body.chat_template_kwargs), body.tool_choice
    if messages and messages[-1]["role"] == "assistant":
        variables.setdefault("continue_final_message", True)
    if (choice.type == "tool") != bool(choice.name):
        raise invalid("tool_choice has a name if its type is `tool`, and only then.")
    effort = _effort(body)
    if body.thinking.type == "adaptive" and effort and effort != "none":
        # Whether to reason is left to the model, so one that never does is not refused.
        variables, effort = effort_variables(effort) | variables, None
    return {
        "messages": messages,
        "template_variables": json_text("chat_template_kwargs", variables),
        "tools": list(map(_tool, body.tools)),
        "tool_choice": _TOOL_CHOICES[choice.type],
        "tool_name": choice.name,
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": effort,
        "max_reasoning_tokens": body.thinking.budget_tokens,
        "split_reasoning": True,
    }


def _effort(body: MessagesBody) -> str | None:
    if body.thinking.type == "disabled":
        return "none"
    return body.output_config.effort or ("medium" if body.thinking.type == "enabled" else None)


def _tool(tool: _Tool) -> Json:
    schema = json_text("input_schema", tool.input_schema)
    return {"name": tool.name, "description": tool.description, "parameters": schema, "strict": tool.strict}


def _turns(message: _Message) -> Iterator[Json]:
    """Each tool result is a turn of its own, before the user's words."""
    blocks = [_Text(message.content)] if isinstance(message.content, str) else message.content
    results = [block for block in blocks if isinstance(block, _ToolResult)]
    calls = [block for block in blocks if isinstance(block, _ToolUse)]
    thoughts = [block.reasoning() for block in blocks if isinstance(block, _Thinking)]
    if (results and message.role != "user") or ((calls or thoughts) and message.role != "assistant"):
        raise invalid("tool_result belongs in a user's message, and tool_use and thinking in an assistant's.")
    for result in results:
        content = content_fields(["Error: " * result.is_error, *_pieces(result.content)])
        yield {"role": "tool", "tool_call_id": result.tool_use_id, **content}
    if len(results) < len(blocks) or not blocks:
        yield {
            "role": message.role,
            **content_fields(_pieces([block for block in blocks if isinstance(block, _Text | _Image)])),
            "reasoning": "".join(thoughts),
            "tool_calls": [{"id": c.id, "name": c.name, "arguments": json_text("input", c.input)} for c in calls],
        }


def _pieces(content: str | Sequence[_Text | _Image]) -> list[str | bytes]:
    if isinstance(content, str):
        return [content]
    return [block.text if isinstance(block, _Text) else _file(block.source) for block in content]


def _file(source: _Base64 | _Url) -> bytes:
    if isinstance(source, _Url):
        return image_at("source.url", source.url, "auto")
    try:
        return base64_bytes(source.data)
    except ValueError as error:
        raise invalid(f"An image's `source` cannot be read: {error}.") from None
