"""How a model with a pooler makes one input of a text, or of two: its prompts, its special tokens, and the cut."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from service_core.errors import InvalidArgument

_FILE = "framing.json"
Ids = tuple[int, ...]


class Framed(NamedTuple):
    ids: list[int]
    # Where tokens of the second type begin; the length if there are none.
    second_start: int
    cut: bool


class Framing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    # The special tokens before and after one text, and before, between and after two.
    single: tuple[Ids, Ids] = ((), ())
    pair: tuple[Ids, Ids, Ids] = ((), (), ())
    # If the second text has a token type of its own: how many of the tokens between still have the first one's.
    first_type_tokens: int | None = None
    cuts_left: bool = False
    lower_case: bool = False
    # Texts that go before an input, by name.
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    # Whether the prompt's tokens are pooled with the text's.
    pools_prompt: bool = True
    # Whether an input goes through the chat template, with the prompt as its system message.
    as_chat: bool = False
    # Whether that template would leave out a text that has no second.
    only_pairs: bool = False
    # A decoder's classifier reads the last token that is not this one.
    pad_id: int | None = None
    # transformers gives this token no position, and we do.
    unplaced_id: int | None = None

    def cased(self, text: str) -> str:
        return text.lower() if self.lower_case else text

    def frame(self, first: list[int], second: list[int] | None, limit: int) -> Framed:
        """The texts have no special tokens. Those that are added are never cut, even if they pass `limit` alone."""
        if second is None:
            before, after = self.single
            kept = self._cut(first, limit - len(before) - len(after))
            ids = [*before, *kept, *after]
            return Framed(ids, len(ids), len(kept) < len(first))
        before, between, after = self.pair
        lengths = _longest_first(len(first), len(second), limit - len(before) - len(between) - len(after))
        start = [*before, *self._cut(first, lengths[0])]
        ids = [*start, *between, *self._cut(second, lengths[1]), *after]
        second_start = len(ids) if self.first_type_tokens is None else len(start) + self.first_type_tokens
        return Framed(ids, second_start, sum(lengths) < len(first) + len(second))

    def unpadded(self, ids: list[int]) -> list[int]:
        end = len(ids)
        while end > 1 and ids[end - 1] == self.pad_id:
            end -= 1
        return ids[:end]

    def unpooled_tokens(self, prompt: list[int]) -> int:
        """How many of an input's first tokens are left out of its mean."""
        if self.pools_prompt or self.as_chat or not prompt:
            return 0
        return len(self.single[0]) + len(prompt) + max(len(self.single[1]) - 1, 0)

    def messages(self, prompt: str, first: str, second: str | None) -> list[dict[str, str]]:
        """With sentence-transformers' roles."""
        if self.only_pairs and second is None:
            raise InvalidArgument("INVALID_PROMPT", "The model's template takes only pairs, of a query and a document.")
        turns = [("user", first)] if second is None else [("query", first), ("document", second)]
        return [{"role": role, "content": text} for role, text in [("system", prompt)] * bool(prompt) + turns]

    def _cut(self, ids: list[int], length: int) -> list[int]:
        length = min(max(length, 0), len(ids))
        return ids[len(ids) - length :] if self.cuts_left else ids[:length]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that the tokenizers library keeps: the longer text gives way, down to half of the room."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def read_framing(tokenizer_folder: Path) -> Framing:
    return msgspec.json.decode((tokenizer_folder / _FILE).read_bytes(), type=Framing)


def write_framing(tokenizer_folder: Path, framing: Framing) -> None:
    (tokenizer_folder / _FILE).write_bytes(msgspec.json.encode(framing, order="sorted"))
