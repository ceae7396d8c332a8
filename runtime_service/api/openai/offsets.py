"""Where tokens lie in a completion's text. Spellings do not tell: a token can be hidden, or part of a character."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from model_formats.text.tokenizer import Tokenizer
from runtime_service.models.instance import ModelInstance
from runtime_service.requests import prompts
from runtime_service.requests.inputs import Request
from runtime_service.text.detokenizer import Detokenizer, open_detokenizer
from service_core import lanes

# JSON has no minus infinity.
LEAST_LOGPROB = -9999.0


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


class Spelling:
    """Tokens as they read in the middle of a text. Decoded alone, a SentencePiece token loses its space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._skip = len(tokenizer.decode(self._anchor))
        self.token = functools.cache(self._token)

    def _token(self, token_id: int) -> str:
        if not self._tokenizer.knows(token_id):
            return ""
        return str(self._tokenizer.decode([*self._anchor, token_id])[self._skip :])


async def read_echo(instance: ModelInstance, request: Request) -> Echo:
    token_ids = (await prompts.read_input(instance, request)).ids or []
    # Only ids that fit have been checked against the vocabulary.
    prompts.lay_out(instance, token_ids, (), 0)
    cost = len(request.text or "") + len(token_ids)
    return await lanes.run(prompts.owner(instance), cost, _echo, instance.prompt_tokenizer, request, token_ids)


def _echo(tokenizer: Tokenizer, request: Request, token_ids: list[int]) -> Echo:
    given = None if request.options.truncate_prompt_tokens else request.text
    text = given or tokenizer.decode(token_ids)
    if request.options.logprobs is None:
        return Echo(text, token_ids, [])
    if given:
        return Echo(text, token_ids, tokenizer.token_starts(text))
    return Echo(text, token_ids, Cursor(open_detokenizer(tokenizer, skip_special_tokens=False)).advance(token_ids))
