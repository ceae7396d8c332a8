"""The one form of a conversation, onto which every API translates. Field names follow `Chat` in the protos."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from model_executors.options import Count, Text
from model_formats.text.dialects.form import ToolChoice
from service_core.rpc.limits import MAX_IMAGES
from service_core.rpc.wire import MAX_REQUEST_BYTES

MAX_MESSAGES = 1 << 14
MAX_TOOLS = 512
MAX_CALLS = 1024
MAX_PARTS = 4 * MAX_IMAGES
# Parsed, JSON can take 25 times its size.
MAX_JSON_CHARACTERS = 1 << 22
Label = Annotated[str, Meta(max_length=4096)]
Document = Annotated[str, Meta(max_length=1 << 20)]
File = Annotated[bytes, Meta(max_length=MAX_REQUEST_BYTES)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Tool(msgspec.Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    description: Document = ""
    # A JSON schema, as text. Without one, the function takes no arguments.
    parameters: Document = ""
    strict: bool = True


class ToolCall(msgspec.Struct, frozen=True, kw_only=True):
    id: Label = ""
    name: Annotated[str, Meta(min_length=1, max_length=4096)]
    # A JSON object, as text.
    arguments: Document = ""


class ContentPart(msgspec.Struct, frozen=True):
    # One of the two.
    text: str = ""
    image: File | None = None


class ChatMessage(msgspec.Struct, frozen=True):
    role: Annotated[str, Meta(min_length=1, max_length=4096)]
    content: str = ""
    name: Label = ""
    reasoning: Document = ""
    tool_calls: Annotated[tuple[ToolCall, ...], Meta(max_length=MAX_CALLS)] = ()
    tool_call_id: Label = ""
    # In place of `content`.
    parts: Annotated[tuple[ContentPart, ...], Meta(max_length=MAX_PARTS)] = ()

    @property
    def text(self) -> str:
        return "".join((self.content, *(part.text for part in self.parts))) if self.parts else self.content


class Chat(msgspec.Struct, frozen=True):
    messages: Annotated[tuple[ChatMessage, ...], Meta(max_length=MAX_MESSAGES)] = ()
    template_variables: Text | None = None
    tools: Annotated[tuple[Tool, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: ToolChoice | None = None
    tool_name: Label = ""
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    max_reasoning_tokens: Count | None = None
    # None leaves it to the other fields and the load option.
    split_reasoning: bool | None = None

    @property
    def calls(self) -> list[ToolCall]:
        return [call for message in self.messages if message.tool_calls for call in message.tool_calls]

    @property
    def parts(self) -> list[ContentPart]:
        return [part for message in self.messages if message.parts for part in message.parts]

    @property
    def images(self) -> list[bytes]:
        return [part.image for part in self.parts if part.image is not None]

    @property
    def json_characters(self) -> int:
        """Of all the texts that are parsed for its template."""
        size = sum(len(tool.parameters) for tool in self.tools) + sum(len(call.arguments) for call in self.calls)
        return size + len(self.template_variables or "")

    @property
    def cost(self) -> int:
        """Roughly the microseconds that preparing it for its template takes."""
        entries = len(self.messages) + len(self.parts)
        return entries + 4 * (len(self.tools) + len(self.calls)) + self.json_characters // 32
