"""A body of `/v1/responses` becomes one chat. Nothing is stored, so it holds the whole conversation."""
# A struct copies an empty default for each instance.
# ruff: noqa: RUF012

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from enginehouse.media import content_fields
from runtime_service.api.http.calls import OPTIONS, Body, Call, Json, put, read_options
from runtime_service.api.http.fields import Closed, image_at, invalid, json_text, read_fields, typed
from runtime_service.api.http.signatures import reasoning_in
from runtime_service.chat.conversation import MAX_MESSAGES, MAX_TOOLS, ReasoningEffort
from runtime_service.requests.options import Options
from service_core.errors import InvalidArgument
from service_core.options.validation import checked
from service_core.rpc.limits import too_many

_STORED = ("store", "previous_response_id", "conversation", "background", "prompt")
# That of a namespace is repeated for each of its functions.
_LONGEST_SHARED_DESCRIPTION = 1 << 15


class _Part(Closed):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "input_image"]
    text: str | None = None
    image_url: str | None = None
    detail: str = "auto"
    # Clients send an earlier answer back whole.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None
    prompt_cache_breakpoint: Any = None

    def piece(self) -> str | bytes:
        if self.type == "input_image" and self.text is None:
            return image_at("image_url", self.image_url, self.detail)
        if self.type == "input_image" or self.text is None or self.image_url is not None:
            raise invalid("A part of type input_image has image_url, and any other has text.")
        return self.text


class _Item(Closed, kw_only=True):
    id: str = ""
    status: str = ""
    # Codex's own labels.
    internal_chat_message_metadata_passthrough: Any = None


class _Message(_Item, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Part]
    phase: str = ""


class _Reasoning(_Item, tag="reasoning"):
    content: list[_Part] = []
    summary: list[_Part] = []
    encrypted_content: str = ""


class _FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str = ""
    parsed_arguments: Any = None


class _FunctionOutput(_Item, tag="function_call_output"):
    call_id: str
    output: str | list[_Part]


class _Function(Closed, tag="function"):
    name: str
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class _Namespace(Closed, tag="namespace"):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    tools: Annotated[list[_Function], Meta(max_length=MAX_TOOLS)]
    description: Annotated[str, Meta(max_length=_LONGEST_SHARED_DESCRIPTION)] = ""


class _NamedChoice(Closed, tag="function"):
    name: Annotated[str, Meta(min_length=1)]


class _Format(Closed, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str = ""
    description: str = ""
    strict: bool | None = None


class _TextConfig(Closed):
    format: _Format = msgspec.field(default_factory=lambda: _Format("text"))
    verbosity: Literal["medium"] = "medium"


class _ReasoningConfig(Closed):
    effort: ReasoningEffort | None = None
    # The reasoning itself comes back, in place of a summary.
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(Body, kw_only=True):
    input: str | Annotated[list[_Message | _Reasoning | _FunctionCall | _FunctionOutput], Meta(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Annotated[list[_Function | _Namespace], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = msgspec.field(default_factory=_TextConfig)
    reasoning: _ReasoningConfig = msgspec.field(default_factory=_ReasoningConfig)
    max_reasoning_tokens: int | None = None
    chat_template_kwargs: Json = {}
    metadata: Json = {}
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Meta(max_length=64)] = []
    truncation: Literal["disabled"] = "disabled"
    stream_options: dict[Literal["include_obfuscation", "include_usage"], bool] = {}

    @property
    def namespaced(self) -> dict[str, Json]:
        """The fields that name a call, by the name under which the model knows its function."""
        return {
            _full_name(group.name, tool.name): {"namespace": group.name, "name": tool.name}
            for group in self.tools
            if isinstance(group, _Namespace)
            for tool in group.tools
        }


def read_response(data: bytes) -> Call:
    fields = read_fields(data, {*OPTIONS - {"n"}, *_STORED, *ResponsesBody.__struct_fields__})
    for name in filter(fields.get, _STORED):
        raise InvalidArgument(
            "UNSUPPORTED_FIELD", f"`{name}` needs stored state, and none is kept. Send the conversation in `input`."
        )
    for name, usual in (("input", "message"), ("tools", "function")):
        for item in fields[name] if isinstance(fields.get(name), list) else ():
            if isinstance(item, dict):
                item.setdefault("type", usual)
    body = typed(fields, ResponsesBody)
    put(fields, "max_tokens", body.max_output_tokens, "max_output_tokens")
    put(fields, "json_schema", _schema(body.text.format), "text.format")
    choice = body.tool_choice
    chat = {
        "messages": _messages(body),
        "template_variables": json_text("chat_template_kwargs", body.chat_template_kwargs),
        "tools": _tools(body.tools),
        **({"tool_choice": choice} if isinstance(choice, str) else {"tool_name": choice.name}),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "max_reasoning_tokens": body.max_reasoning_tokens,
        "split_reasoning": True,
    }
    return Call(body, checked(read_options(fields), Options), [{"chat": chat}])


def _tools(tools: Sequence[_Function | _Namespace]) -> list[Json]:
    """Templates know no namespaces, so each function takes on the name and the description of its own."""
    groups = [each if isinstance(each, _Namespace) else _Namespace("", [each]) for each in tools]
    if (count := sum(len(group.tools) for group in groups)) > MAX_TOOLS:
        raise too_many("tools", count, "functions", MAX_TOOLS)
    return [
        {
            "name": _full_name(group.name, tool.name),
            "description": "\n\n".join(filter(None, (group.description, tool.description))),
            "parameters": json_text("parameters", tool.parameters),
            "strict": tool.strict,
        }
        for group in groups
        for tool in group.tools
    ]


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _schema(wanted: _Format) -> Json | None:
    if (wanted.type == "json_schema") != (wanted.schema is not None):
        raise invalid("text.format has a schema if its type is json_schema, and only then.")
    return {"type": "object"} if wanted.type == "json_object" else wanted.schema


@dataclass
class _Turn:
    role: str
    # The texts and pictures of each message in it.
    contents: list[list[str | bytes]] = field(default_factory=list)
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    tool_call_id: str = ""

    def message(self) -> Json:
        pieces = [piece for content in self.contents for piece in ("\n\n", *content)]
        return vars(self) | content_fields(pieces[1:])


def _messages(body: ResponsesBody) -> list[Json]:
    """The items of one reply make one turn. So do system messages in a row, since many templates take only one."""
    turns = [_Turn("system", [[body.instructions]])] if body.instructions else []
    for item in [_Message("user", body.input)] if isinstance(body.input, str) else body.input:
        last = turns[-1] if turns else _Turn("")
        if isinstance(item, _FunctionOutput):
            turns.append(_Turn("tool", [_pieces(item.output)], tool_call_id=item.call_id))
        elif isinstance(item, _Reasoning):
            turns.append(_Turn("assistant", reasoning=_reasoning(item)))
        elif isinstance(item, _FunctionCall):
            if last.role != "assistant":
                turns.append(_Turn("assistant"))
            name = _full_name(item.namespace, item.name)
            turns[-1].tool_calls.append({"id": item.call_id, "name": name, "arguments": item.arguments})
        else:
            role = "system" if item.role == "developer" else item.role
            goes_on = role == "system" or (role == "assistant" and (last.tool_calls or not last.contents))
            if last.role != role or not goes_on:
                turns.append(_Turn(role))
            turns[-1].contents.append(_pieces(item.content))
    return [turn.message() for turn in turns]


def _pieces(content: str | Sequence[_Part]) -> list[str | bytes]:
    return [content] if isinstance(content, str) else [part.piece() for part in content]


def _reasoning(item: _Reasoning) -> str:
    if item.encrypted_content and not item.content:
        if reasoning := reasoning_in("encrypted_content", item.encrypted_content):
            return reasoning
        raise InvalidArgument("UNSUPPORTED_FIELD", "Another server's `encrypted_content` cannot be read.")
    parts = item.content or item.summary
    if any(part.type == "input_image" for part in parts):
        raise invalid("Reasoning cannot hold a picture.")
    return "".join(map(str, _pieces(parts)))
