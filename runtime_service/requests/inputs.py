"""What a caller asks for. Field names follow `Request` in the protos.

Build these with `service_core.options.validation.checked`, which enforces the ranges; a constructor does not.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from model_executors.options import TokenIds
from runtime_service.chat.conversation import Chat
from runtime_service.requests.options import Options
from service_core.options.build import Dtype

Name = Annotated[str, Meta(max_length=4096)]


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
