"""How a request option is declared, and the ranges that several options share.

An option is a field of `Decoding` that is annotated with an `Option`. From these the runtime makes the struct that
checks a caller's values, fills in the model's defaults and passes them on.
"""

from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

import msgspec
from msgspec import Meta

# as_given   always passed on
# sampling   passed on unless decoding is greedy; setting it turns sampling on, and excludes beams
# beams      passed on for a beam search
# guide      passed on; excludes beams and every other guide
# rule       `runtime_service/requests/decoding.py` works out the value
Way = Literal["as_given", "sampling", "beams", "guide", "rule"]
MAX_IDS = 1 << 22
# Of an option whose words are tokenized one by one.
MAX_WORD_CHARACTERS = 1 << 16


class Option(NamedTuple):
    # What a caller may send. These limits are kept apart from the field's own type, which msgspec checks again in
    # the worker, after the model's own values have been added.
    accepts: Any
    way: Way = "as_given"
    # Left unset, it takes the field of the same name in the model's `GenerationDefaults`.
    from_model: bool = False
    # Its numbers are token ids, and must lie in the vocabulary.
    token_ids: bool = False
    # For a list of texts or of sequences: the most characters or ids in all of them together.
    in_all: int | None = None


class TokenIds(msgspec.Struct, frozen=True):
    ids: Annotated[list[int], Meta(max_length=MAX_IDS)] = []


class BadSequence(TokenIds, frozen=True):
    ids: Annotated[list[int], Meta(max_length=256)] = []


def up_to(count: int, entry: Any) -> Any:
    return Annotated[tuple[entry, ...], Meta(max_length=count)]


def number(least: float, most: float) -> Any:
    """The bounds also shut out infinity and NaN."""
    return Annotated[float, Meta(ge=least, le=most)]


def declared(kind: type) -> dict[str, Option]:
    """The options among a struct's fields."""
    hints = get_type_hints(kind, include_extras=True)
    notes = ((name, note) for name, hint in hints.items() for note in getattr(hint, "__metadata__", ()))
    return {name: note for name, note in notes if isinstance(note, Option)}


LARGE = 1e6
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Word = Annotated[str, Meta(min_length=1, max_length=1024)]
Text = Annotated[str, Meta(min_length=1, max_length=1 << 20)]
# Minus infinity bans the token. The largest vocabularies have about 262,000.
Biases = Annotated[dict[int, Annotated[float, Meta(le=1e30)]], Meta(max_length=300_000)]
