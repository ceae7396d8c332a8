"""A source's own ways to tokenize, with which verification compares the artifact's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import sentencepiece
from tokenizers import Tokenizer

# Words with single spaces between them. Settings of transformers decide what becomes of other white space.
_PLAIN_TEXTS = (
    " the user asks a question, and the assistant's answer isn't long.",
    " The ferry leaves at 7:45 on 2024-03-18 and costs 1234567.50 (x_1 = getValue[0]).",
    " naïve Größe señor 東京 Привет 🙂",
)
_FIRST_WORD = "Hello"


T = TypeVar("T")


class Codec(NamedTuple):
    """Adds no special tokens, and leaves none out."""

    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    # Tokens that were added beside the file, which cuts their text as any other.
    added: tuple[str, ...] = ()


class TextReferences(NamedTuple):
    # As the installed transformers loads the source's files.
    pretrained: Any = None
    # By name, the vocabulary files as their own libraries run them.
    files: tuple[tuple[str, Codec], ...] = ()


def tokenizers_codec(tokenizer: Tokenizer) -> Codec:
    return Codec(
        lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        partial(tokenizer.decode, skip_special_tokens=False),
    )


def sentencepiece_codec(data: bytes, numbering: Tokenizer) -> Codec:
    """With the ids that `numbering` gives the pieces, since some models shift SentencePiece's own."""
    model = sentencepiece.SentencePieceProcessor(model_proto=data)
    return Codec(
        lambda text: [numbering.token_to_id(model.id_to_piece(token)) for token in model.encode(text)],
        # It spells its unknown piece in a way of its own.
        lambda ids: model.decode([numbering.id_to_token(token) for token in ids]).replace(
            model.decode([model.unk_id()]), model.id_to_piece(model.unk_id())
        ),
        tuple(token.content for token in numbering.get_added_tokens_decoder().values()),
    )


def differences(ours: Codec, theirs: Codec) -> Iterator[str]:
    """On plain words after a first one, to which a setting may add a space."""
    for plain in _PLAIN_TEXTS:
        text = "".join(f" {word}" for word in plain.split() if not any(token in word for token in theirs.added))
        found, expected = (unless_refused(partial(_inner_ids, codec, text)) for codec in (ours, theirs))
        if found != expected:
            yield f"{text!r} becomes the ids {found}, not {expected}"
        elif found and (written := ours.decode(found).split()) != (meant := theirs.decode(found).split()):
            yield f"the ids {found} decode to {' '.join(written)!r}, not {' '.join(meant)!r}"


def unless_refused(call: Callable[[], T]) -> T | None:
    """A tokenizer without an unknown token refuses what it cannot spell, and a template may refuse any chat."""
    try:
        return call()
    except MemoryError:
        raise
    except Exception:  # Neither raises anything narrower.
        return None


def _inner_ids(codec: Codec, text: str) -> list[int]:
    return codec.encode(_FIRST_WORD + text)[len(codec.encode(_FIRST_WORD)) :]
