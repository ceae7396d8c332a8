"""What a caller asks for. Field names follow `Request` and `GenerationOptions` in the protos.

Build these with `service_core.options.validation.checked`, which enforces the ranges; a constructor does not.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from service_core.options.build import Dtype

# The upper bounds shut out infinity, and any bound shuts out NaN.
_LARGE = 1e6
_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Positive = Annotated[int, Meta(ge=1, lt=2**31)]
_Share = Annotated[float, Meta(gt=0, le=1)]
_Amount = Annotated[float, Meta(ge=-_LARGE, le=_LARGE)]
_Word = Annotated[str, Meta(min_length=1, max_length=1024)]
_Text = Annotated[str, Meta(min_length=1, max_length=1 << 20)]


class TokenIds(msgspec.Struct, frozen=True):
    ids: list[int] = []


class ChatMessage(msgspec.Struct, frozen=True):
    role: Annotated[str, Meta(min_length=1)]
    content: str = ""


class Chat(msgspec.Struct, frozen=True):
    messages: Annotated[tuple[ChatMessage, ...], Meta(max_length=1 << 14)] = ()
    template_variables: _Text | None = None


class Tensor(msgspec.Struct, frozen=True):
    dtype: Dtype
    shape: tuple[int, ...] = ()
    data: bytes = b""


class Options(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`None` takes the model's own default."""

    max_tokens: _Positive | None = None
    min_tokens: _Count | None = None
    ignore_eos: bool = False
    end_ids: Annotated[tuple[int, ...], Meta(max_length=64)] = ()
    pad_id: int | None = None
    stop: Annotated[tuple[_Word, ...], Meta(max_length=64)] = ()
    stop_sequences: Annotated[tuple[TokenIds, ...], Meta(max_length=64)] = ()

    temperature: Annotated[float, Meta(ge=0, le=_LARGE)] | None = None
    top_k: _Count | None = None
    top_p: _Share | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_p_decay: _Share | None = None
    top_p_min: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_p_reset_id: int | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    n: _Positive = 1

    repetition_penalty: Annotated[float, Meta(ge=1 / _LARGE, le=_LARGE)] | None = None
    presence_penalty: _Amount = 0.0
    frequency_penalty: _Amount = 0.0
    prompt_ignore_length: _Count = 0
    no_repeat_ngram_size: _Count | None = None
    bad_words: Annotated[tuple[_Word, ...], Meta(max_length=4096)] = ()
    bad_sequences: Annotated[tuple[TokenIds, ...], Meta(max_length=1 << 16)] = ()
    # Minus infinity bans the token.
    logit_bias: dict[int, Annotated[float, Meta(le=1e30)]] = {}
    logits_processors: Annotated[tuple[str, ...], Meta(max_length=64)] = ()

    beam_width: _Positive | None = None
    length_penalty: Annotated[float, Meta(ge=-50, le=50)] | None = None
    early_stopping: Literal["heuristic", "first", "never"] | None = None
    beam_diversity_rate: Annotated[float, Meta(ge=0, le=_LARGE)] = 0.0
    beam_widths: tuple[_Positive, ...] = ()
    decoder_prefix: tuple[int, ...] = ()
    forced_first_id: int | None = None

    json_schema: _Text | None = None
    regex: _Text | None = None
    choices: Annotated[tuple[_Text, ...], Meta(max_length=1 << 16)] = ()
    draft_tokens: tuple[int, ...] = ()

    logprobs: _Count | None = None
    prompt_logprobs: _Count | None = None
    context_logits: bool = False
    generation_logits: bool = False
    skip_special_tokens: bool = True

    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    deadline_seconds: Annotated[float, Meta(gt=0, le=1e9)] | None = None

    def __post_init__(self) -> None:
        # `Meta` takes no bound beyond a signed 64-bit number.
        if self.seed and self.seed >= 2**64:
            raise ValueError("seed must be below 2^64")


class Request(msgspec.Struct, frozen=True, kw_only=True):
    model: str = ""
    # Exactly one of these four.
    text: str | None = None
    token_ids: TokenIds | None = None
    chat: Chat | None = None
    encoder_output: Tensor | None = None
    encoder_mask: tuple[bool, ...] = ()
    lora: str = ""
    # At most one of these two.
    prompt_table: str = ""
    prompt_embeddings: Tensor | None = None
    options: Options = Options()
