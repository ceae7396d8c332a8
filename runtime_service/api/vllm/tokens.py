"""`/tokenize` and `/detokenize`."""

from typing import Annotated

import msgspec
from msgspec import Meta

from model_executors.options import MAX_IDS
from model_formats.text.tokenizer import Tokenizer
from runtime_service.api.http.calls import Json
from runtime_service.api.http.fields import invalid, read_fields
from runtime_service.api.openai.chats import ChatFields
from runtime_service.api.vllm.fields import CHAT_FIELDS, rename
from runtime_service.chat.conversation import Chat
from runtime_service.models.instance import ModelInstance
from runtime_service.requests import prompts
from runtime_service.requests.conflicts import outside_vocabulary
from runtime_service.requests.inputs import Name
from service_core import lanes
from service_core.errors import InvalidArgument
from service_core.options.validation import checked


class TokenizeBody(ChatFields, kw_only=True):
    model: Name = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(msgspec.Struct, kw_only=True):
    model: Name = ""
    tokens: Annotated[list[int], Meta(max_length=MAX_IDS // 4)]


def read_tokenize(data: bytes) -> tuple[TokenizeBody, str | Chat]:
    fields = read_fields(data, {*CHAT_FIELDS, *TokenizeBody.__struct_fields__})
    rename(fields)
    body = checked(fields, TokenizeBody)
    if (body.prompt is None) != bool(body.messages):
        raise invalid("Give prompt or messages.")
    if body.prompt is not None:
        return body, body.prompt
    if body.add_special_tokens:
        raise InvalidArgument(
            "UNSUPPORTED_FIELD", "A chat's template writes its special tokens: drop add_special_tokens."
        )
    return body, checked(body.chat(), Chat)


def read_detokenize(data: bytes) -> DetokenizeBody:
    return checked(read_fields(data, DetokenizeBody.__struct_fields__), DetokenizeBody)


async def write_tokens(instance: ModelInstance, body: TokenizeBody, ids: list[int]) -> bytes:
    def write() -> bytes:
        names = list(map(instance.prompt_tokenizer.name_of, ids)) if body.return_token_strs else None
        answer: Json = {"count": len(ids), "max_model_len": instance.limits.max_seq_len, "tokens": ids}
        return msgspec.json.encode(answer | {"token_strs": names})

    return await lanes.run(prompts.owner(instance), len(ids), write)


async def detokenize(instance: ModelInstance, ids: list[int]) -> bytes:
    size = (instance.spec.encoder or instance.spec.decoder).vocab_size
    return await lanes.run(prompts.owner(instance), len(ids), _text, instance.prompt_tokenizer, ids, size)


def _text(tokenizer: Tokenizer, ids: list[int], vocab_size: int) -> bytes:
    if problem := outside_vocabulary(ids, vocab_size):
        raise InvalidArgument("TOKEN_OUT_OF_RANGE", f"tokens {problem}.")
    return msgspec.json.encode({"prompt": tokenizer.decode(ids)})
