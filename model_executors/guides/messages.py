"""What an executor and its grammar processes say to each other. Each start and each advance gets one answer."""

from collections.abc import Hashable
from typing import NamedTuple

import msgspec

from model_executors.protocol import Decoding
from service_core.failure import Failure

# How many compiled grammars, and how many masks, both ends of a channel keep.
KEPT_GRAMMARS = 64
KEPT_MASKS = 256
# The words of the page in which a process shows what it is doing: a count of its calls to llguidance, and their guide.
CALLS, GUIDE = range(2)
NO_GUIDE = 0


class Vocabulary(msgspec.Struct):
    tokenizer_json: bytes
    # The model's, which may be padded beyond the tokenizer's.
    size: int
    # For replies, whose marks may be special tokens: every token counts as its text.
    all_text: bool = False


class Grammar(NamedTuple):
    """`field` is the request's, and says how to read `text`."""

    field: str
    text: str

    @property
    def is_reply(self) -> bool:
        """Then `text` is JSON: the form, and the text of the answer's grammar."""
        return self.field in ("tools", "reasoning")

    @classmethod
    def of(cls, decoding: Decoding) -> "Grammar":
        answer = cls._of_answer(decoding)
        if (form := decoding.reply) is None:
            return answer
        return cls("tools" if form.functions else "reasoning", msgspec.json.encode([form, answer.text]).decode())

    @classmethod
    def _of_answer(cls, decoding: Decoding) -> "Grammar":
        if decoding.regex is not None:
            return cls("regex", decoding.regex)
        if decoding.json_schema is not None:
            return cls("json_schema", decoding.json_schema)
        return cls("choices", msgspec.json.encode(decoding.choices).decode())


class Start(msgspec.Struct, array_like=True):
    """Asks for the mask after `tokens`. Without tokens, the process keeps nothing of the guide."""

    guide: int
    grammar_number: int
    # Only if the number is new.
    grammar: Grammar | None
    end_ids: tuple[int, ...]
    tokens: list[int]


class Orders(msgspec.Struct, array_like=True):
    starts: list[Start] = []
    # A guide, its next tokens, and drafts of those after them.
    advances: list[tuple[int, tuple[int, ...], tuple[int, ...]]] = []
    drops: list[int] = []


class Answer(msgspec.Struct, array_like=True, gc=False):
    guide: int
    # None if nothing more may follow.
    mask_number: int | None = None
    # Only if the number is new.
    mask: bytes | None = None
    # The guide's masks keep taking long.
    lagging: bool = False
    failure: Failure | None = None
    # The same two fields for the masks after drafts.
    ahead: tuple[tuple[int, bytes | None], ...] = ()


class Numbering:
    """The sender's end of a table, so that a value that recurs crosses the channel once."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._numbers: dict[Hashable, int] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._numbers

    def number(self, key: Hashable) -> tuple[int, bool]:
        """Also says whether the receiver must be given the value."""
        if (number := self._numbers.get(key)) is not None:
            return number, False
        if len(self._numbers) == self._room:
            self._numbers.clear()
        self._numbers[key] = number = len(self._numbers)
        return number, True
