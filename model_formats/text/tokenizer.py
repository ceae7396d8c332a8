"""An artifact's `tokenizer/` folder."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from model_formats.text.chat_template import ChatTemplate
from model_formats.text.moses import Moses
from service_core.textfiles import read_json

# Longer texts are encoded in a thread, so that they hold up no stream.
_INLINE_CHARACTERS = 2048
# Not the event loop's own threads, which a store that is out of reach can fill.
_THREADS = ThreadPoolExecutor(4, "tokenizer")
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
        self.chat = ChatTemplate.find(folder, config)
        # The model asks that only its template writes these, and never a chat's own text.
        self.control_tokens: list[str] = config["chat_control_tokens"] if config.get("sanitize_control_tokens") else []
        self.special_ids = frozenset(
            token_id for token_id, token in self._library.get_added_tokens_decoder().items() if token.special
        )
        self.context_free = _is_context_free(msgspec.json.decode(definition, type=_Layout).decoder)
        # What each ordinary token adds in the middle of a text, learnt as detokenizers meet it.
        self.pieces: dict[int, str] = {}
        self.decode = functools.partial(self._library.decode, skip_special_tokens=False)

    def knows(self, token_id: int) -> bool:
        """A model's vocabulary is often padded beyond its tokenizer's."""
        return self._library.id_to_token(token_id) is not None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        text = self.moses.tokenize(text) if self.moses else text
        return self._ids(self._library.encode(text, add_special_tokens=add_special_tokens, **self._options))

    async def encode_async(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS:
            return self.encode(text, add_special_tokens)
        if self.moses:
            text = await asyncio.wrap_future(_THREADS.submit(self.moses.tokenize, text))
        # Only the batch methods release the GIL.
        encode = getattr(self._library, "encode_batch_fast", self._library.encode_batch)
        work = _THREADS.submit(encode, [text], add_special_tokens=add_special_tokens, **self._options)
        return self._ids((await asyncio.wrap_future(work))[0])

    async def token_starts(self, text: str) -> list[int]:
        """Where in `text` each of its tokens begins. A token that the tokenizer adds takes up no room."""
        work = _THREADS.submit(self._library.encode_batch, [text], add_special_tokens=True, **self._options)
        starts, reached = [], 0
        for start, end in (await asyncio.wrap_future(work))[0].offsets:
            # A span may leave out its token's leading space, and the bytes of one character share a span.
            starts.append(min(start, reached) if end > start else reached)
            reached = max(reached, end)
        return starts

    def _ids(self, encoding: Any) -> list[int]:
        ids: list[int] = encoding.ids
        if self._dictionary_size is None:
            return ids
        return [token_id if token_id < self._dictionary_size else self._unknown_id for token_id in ids]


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
