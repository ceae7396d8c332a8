"""An artifact's `tokenizer/` folder."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from model_formats.text.chat_template import ChatTemplate
from model_formats.text.moses import Moses
from service_core.errors import InvalidArgument
from service_core.textfiles import read_json

_SHORT_CHARACTERS = 2048
_REMEMBERED_LISTS = 8
# With these decoders, the text that a token adds to whole characters does not depend on what came before.
_CONTEXT_FREE_DECODERS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


class _Layout(msgspec.Struct):
    decoder: dict[str, Any] | None = None


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        config_path = folder / "tokenizer_config.json"
        config = read_json(config_path) if config_path.exists() else {}
        definition = (folder / "tokenizer.json").read_text(encoding="utf-8")
        self._library, self._options = _open(definition, bool(config.get("split_special_tokens")))
        self._dictionary_size: int | None = config.get("dictionary_size")
        self._unknown_id = self._library.token_to_id(config["unk_token"]) if self._dictionary_size else 0
        self.moses = Moses(**config["moses"]) if "moses" in config else None
        # Roughly the microseconds that encoding one takes. Moses' rules run in Python.
        self.character_cost = 32 if self.moses else 1
        self.chat = ChatTemplate.find(folder, config)
        self.response_template = config.get("response_template")
        # The model asks that only its template writes these, and never a chat's own text.
        self.control_tokens: list[str] = config["chat_control_tokens"] if config.get("sanitize_control_tokens") else []
        added = self._library.get_added_tokens_decoder()
        self.special_tokens = {token.content: token_id for token_id, token in added.items() if token.special}
        self.special_ids = frozenset(self.special_tokens.values())
        self.special_initials = frozenset(text[:1] for text in self.special_tokens)
        self._within: dict[str, tuple[tuple[str, ...], frozenset[int]]] = {}
        self.context_free = _is_context_free(msgspec.json.decode(definition, type=_Layout).decoder)
        # What each ordinary token adds in the middle of a text, learnt as detokenizers meet it.
        self.pieces: dict[int, str] = {}
        self.decode = functools.partial(self._library.decode, skip_special_tokens=False)
        # Requests repeat their lists of words. The proxy lets an unloaded model's tokenizer go at once.
        self.encode_words = functools.lru_cache(_REMEMBERED_LISTS)(
            functools.partial(_encode_words, weakref.proxy(self))
        )

    def special_within(self, text: str) -> tuple[tuple[str, ...], frozenset[int]]:
        """The special tokens that are part of `text`, and the ids of all others."""
        if text not in self._within:
            inside = tuple(token for token in self.special_tokens if token in text)
            self._within[text] = inside, self.special_ids - {self.special_tokens[token] for token in inside}
        return self._within[text]

    def knows(self, token_id: int) -> bool:
        """A model's vocabulary is often padded beyond its tokenizer's."""
        return self._library.id_to_token(token_id) is not None

    def name_of(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return str(self._library.id_to_token(token_id) or "")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        text = self.moses.tokenize(text) if self.moses else text
        if len(text) <= _SHORT_CHARACTERS:
            return self._ids(self._call(self._library.encode, text, add_special_tokens))
        # Only the batch methods release the GIL.
        encode = getattr(self._library, "encode_batch_fast", self._library.encode_batch)
        return self._ids(self._call(encode, [text], add_special_tokens)[0])

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens, on the library's own threads."""
        encode = getattr(self._library, "encode_batch_fast", self._library.encode_batch)
        return [self._ids(encoding) for encoding in self._call(encode, texts, False)]

    def token_starts(self, text: str) -> list[int]:
        """Where in `text` each of its tokens begins. A token that the tokenizer adds takes up no room."""
        (encoding,) = self._call(self._library.encode_batch, [text], True)
        starts, reached = [], 0
        for start, end in encoding.offsets:
            # A span may leave out its token's leading space, and the bytes of one character share a span.
            starts.append(min(start, reached) if end > start else reached)
            reached = max(reached, end)
        return starts

    def _call(self, encode: Callable[..., Any], given: str | list[str], add_special_tokens: bool) -> Any:
        try:
            return encode(given, add_special_tokens=add_special_tokens, **self._options)
        except BaseException as error:
            # The library panics when a regular expression backtracks too much. That is no `Exception`, so nothing
            # else would end the request.
            if type(error).__name__ != "PanicException":
                raise
            raise InvalidArgument(
                "TOKENIZER_FAILED", f"The model's tokenizer gives up on this text ({error}). Send token_ids."
            ) from None

    def _ids(self, encoding: Any) -> list[int]:
        ids: list[int] = encoding.ids
        if self._dictionary_size is None:
            return ids
        return [token_id if token_id < self._dictionary_size else self._unknown_id for token_id in ids]


def _encode_words(tokenizer: Tokenizer, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tokenizer.encode(word, add_special_tokens=False)) for word in words)


def _open(definition: str, split_special_tokens: bool) -> tuple[Any, dict[str, Any]]:
    """The library's tokenizer, and options for its `encode`. Saved truncation would cut prompts silently."""
    library = tokenizers.Tokenizer.from_str(definition)
    if hasattr(library, "compile"):  # tokenizers 1.x
        return library.compile(), {"encode_special_tokens": split_special_tokens, "padding": None, "truncation": None}
    library.no_truncation()
    library.no_padding()
    library.encode_special_tokens = split_special_tokens
    return library, {}


def _is_context_free(decoder: dict[str, Any] | None) -> bool:
    if decoder is None:
        return False
    if decoder["type"] == "Sequence":
        return all(map(_is_context_free, decoder["decoders"]))
    if decoder["type"] == "Replace":
        return len(decoder["pattern"].get("String", "")) == 1
    return decoder["type"] in _CONTEXT_FREE_DECODERS and not decoder.get("stop")
