"""What a caller asks for. Field names follow `Request` in the protos.

Build these with `service_core.options.validation.checked`, which enforces the ranges; a constructor does not.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from model_executors.options import TokenIds
from runtime_service.chat.conversation import Chat, File
from runtime_service.requests.options import Options
from service_core.options.build import Dtype
from service_core.rpc.limits import MAX_DIMENSIONS, MAX_IMAGES, MAX_TEXTS

Name = Annotated[str, Meta(max_length=4096)]
Dimensions = Annotated[int, Meta(ge=1, le=MAX_DIMENSIONS)]


class Tensor(msgspec.Struct, frozen=True):
    dtype: Dtype
    shape: Annotated[tuple[int, ...], Meta(max_length=8)] = ()
    data: bytes = b""


class Texts(msgspec.Struct, frozen=True, kw_only=True):
    """What a call to embed, rerank or classify asks for. Field names follow those requests in the protos."""

    task: Literal["embed", "rerank", "classify"]
    # Exactly one of these three. For reranking, each of `texts` is the query.
    texts: Annotated[tuple[str, ...], Meta(max_length=MAX_TEXTS)] = ()
    token_ids: Annotated[tuple[TokenIds, ...], Meta(max_length=MAX_TEXTS)] = ()
    chats: Annotated[tuple[Chat, ...], Meta(max_length=MAX_TEXTS)] = ()
    second_texts: Annotated[tuple[str, ...], Meta(max_length=MAX_TEXTS)] = ()
    prompt_name: str | None = None
    prompt: str | None = None
    truncate: bool = True
    dimensions: Dimensions | None = None
    normalize: bool = False

    @property
    def count(self) -> int:
        return len(self.texts or self.token_ids or self.chats)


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
    session_id: Name = ""
    # A recording's file. `text` is then what was said before it.
    audio: File | None = None
    language: Name = ""
    translate: bool | None = None
    timestamps: bool | None = None
    images: Annotated[tuple[File, ...], Meta(max_length=MAX_IMAGES)] = ()
    joins_prompt: bool = False
    # Not in the protos: in place of a prompt, what is to be pooled.
    texts: Texts | None = None
