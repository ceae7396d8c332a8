"""Where tokens lie in a completion's text. Spellings do not tell: a token can be hidden, or part of a character."""

from collections.abc import Iterable
from typing import NamedTuple

from runtime_service.models.instance import ModelInstance
from runtime_service.requests import prompts
from runtime_service.requests.inputs import Request
from runtime_service.text.detokenizer import Detokenizer, open_detokenizer


class Echo(NamedTuple):
    """A prompt as it is repeated."""

    text: str
    token_ids: list[int]
    # Empty unless log probabilities are asked for.
    offsets: list[int]


class Cursor:
    """Follows one sequence's text."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._length = 0

    def advance(self, token_ids: Iterable[int]) -> list[int]:
        """Where each token begins."""
        offsets = []
        for token_id in token_ids:
            offsets.append(self._length)
            self._length += len(self._detokenizer.add(token_id))
        return offsets


async def read_echo(instance: ModelInstance, request: Request) -> Echo:
    tokenizer, token_ids = instance.prompt_tokenizer, await prompts.input_ids(instance, request) or []
    text = request.text or tokenizer.decode(token_ids)
    # A prompt that is too long is about to be refused.
    if request.options.logprobs is None or len(token_ids) > instance.limits.max_input_len:
        return Echo(text, token_ids, [])
    if request.text:
        return Echo(text, token_ids, await tokenizer.token_starts(text))
    return Echo(text, token_ids, Cursor(open_detokenizer(tokenizer, skip_special_tokens=False)).advance(token_ids))
