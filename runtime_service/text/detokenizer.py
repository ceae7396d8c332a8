"""One sequence's tokens as text, a token at a time. The pieces join to what decoding them all at once gives."""

from model_formats.text.moses import Moses
from model_formats.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
# Bytes that never form a character would make the window, and each decoding of it, grow without end.
_MAX_WINDOW = 32
_BYTES_IN_CHARACTER = 4


class Detokenizer:
    """Decodes new tokens behind the last ones that were sent, since a text's first token loses its space."""

    __slots__ = ("_context", "_pending", "_pieces", "_sent", "_skipped", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._pieces = tokenizer.pieces
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._context: list[int] = []
        # Tokens that end inside a character, and how much of the text of context and pending has been sent.
        self._pending: list[int] = []
        self._sent = 0

    def keep_first_space(self) -> None:
        self._context = self._tokenizer.encode("a", add_special_tokens=False)[-1:]

    def add(self, token_id: int) -> str:
        piece = self._pieces.get(token_id)
        if piece is not None and self._context and not self._pending:
            self._context = [token_id]
            return piece
        if token_id in self._skipped or not self._tokenizer.knows(token_id):
            return ""
        return self._decode_window(token_id)

    def flush(self) -> str:
        """What is left of an unfinished character when the sequence ends."""
        return self._tokenizer.decode(self._context + self._pending)[self._sent :] if self._pending else ""

    def _decode_window(self, token_id: int) -> str:
        tokenizer = self._tokenizer
        if not self._pending:
            self._sent = len(tokenizer.decode(self._context))
        self._pending.append(token_id)
        text: str = tokenizer.decode(self._context + self._pending)
        if text.endswith(_UNFINISHED):
            return self._hold_back(text)
        piece = text[self._sent :]
        if self._sent and len(self._pending) == 1 and tokenizer.context_free and token_id not in tokenizer.special_ids:
            self._pieces[token_id] = piece
        self._context, self._pending = self._pending, []
        return piece

    def _hold_back(self, text: str) -> str:
        start = self._sent
        if len(self._pending) < _MAX_WINDOW:
            self._sent = max(start, len(text.rstrip(_UNFINISHED)))
            return text[start : self._sent]
        self._context, self._pending = [], self._pending[-_BYTES_IN_CHARACTER:]
        self._sent = len(self._tokenizer.decode(self._pending)) - 1
        return text[start:-1]


class _MosesDetokenizer(Detokenizer):
    """Stays a word or two behind, since the next word can change how the last one is joined."""

    __slots__ = ("_moses", "_settled", "_shown", "_tokenized")

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, moses: Moses) -> None:
        super().__init__(tokenizer, skip_special_tokens)
        self._moses = moses
        self._tokenized = ""
        # How many words have been sent, and how many characters they made.
        self._settled = self._shown = 0

    def add(self, token_id: int) -> str:
        self._tokenized += super().add(token_id)
        words = self._tokenized.split()
        return self._show(words[: self._moses.settled(words)])

    def flush(self) -> str:
        return self._show((self._tokenized + super().flush()).split())

    def _show(self, words: list[str]) -> str:
        if len(words) <= self._settled:
            return ""
        piece = self._moses.detokenize(words)[self._shown :]
        self._settled, self._shown = len(words), self._shown + len(piece)
        return piece


def open_detokenizer(tokenizer: Tokenizer, skip_special_tokens: bool) -> Detokenizer:
    if tokenizer.moses:
        return _MosesDetokenizer(tokenizer, skip_special_tokens, tokenizer.moses)
    return Detokenizer(tokenizer, skip_special_tokens)
