"""What a caller asks for. Field names follow `Request` in the protos.

Build these with `service_core.options.validation.checked`, which enforces the ranges; a constructor does not.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from model_executors.options import Text, TokenIds
from runtime_service.requests.options import Options
from service_core.options.build import Dtype

MAX_MESSAGES = 1 << 14
Name = Annotated[str, Meta(max_length=4096)]


class ChatMessage(msgspec.Struct, frozen=True):
    role: Annotated[str, Meta(min_length=1, max_length=4096)]
    content: str = ""


class Chat(msgspec.Struct, frozen=True):
    messages: Annotated[tuple[ChatMessage, ...], Meta(max_length=1 << 14)] = ()
    template_variables: Text | None = None


class Tensor(msgspec.Struct, frozen=True):
    dtype: Dtype
    shape: Annotated[tuple[int, ...], Meta(max_length=8)] = ()
    data: bytes = b""


class Request(msgspec.Struct, frozen=True, kw_only=True):
    model: Name = ""
    # Exactly one of these four.
    text: str | None = None
    token_ids: TokenIds | None = None
    chat: Chat | None = None
    encoder_output: Tensor | None = None
    encoder_mask: Annotated[tuple[bool, ...], Meta(max_length=1 << 20)] = ()
    lora: Name = ""
    # At most one of these two.
    prompt_table: Name = ""
    prompt_embeddings: Tensor | None = None
    options: Options = Options()
    # Not in the protos: the text is to be joined to the prompt, so its first word keeps its space.
    joins_prompt: bool = False
