"""How one request's tokens are read as text."""

from collections.abc import Sequence

import msgspec

from model_formats.text.dialects.form import ReplyForm
from model_formats.text.tokenizer import Tokenizer
from runtime_service.chat.replies import ReplyReader
from runtime_service.text.detokenizer import Detokenizer, open_detokenizer
from service_core.errors import InvalidArgument

# Lone surrogates, which neither a request nor a tokenizer can produce.
_MARKS = range(0xD800, 0xE000)
_WITHOUT_MARKS = dict.fromkeys(_MARKS)


class Reading(msgspec.Struct, frozen=True):
    """A stop string may name a special token that the text leaves out.

    Such a token is read as a mark, which stands for it in a second spelling of that stop string, and is never sent.
    """

    tokenizer: Tokenizer
    skip_special_tokens: bool
    keep_first_space: bool
    stops: tuple[str, ...] = ()
    marks: dict[int, str] = {}
    # Set if the text is to be split into reasoning, answer and calls. Stop strings then apply to the answer.
    form: ReplyForm | None = None

    def detokenizer(self) -> Detokenizer:
        detokenizer = open_detokenizer(self.tokenizer, self.skip_special_tokens and not self.form)
        if self.keep_first_space:
            detokenizer.keep_first_space()
        return detokenizer

    def reply_reader(self) -> ReplyReader | None:
        if self.form is None:
            return None
        silent, skipped = self.tokenizer.special_within(self.form.dialect.marks)
        if not self.skip_special_tokens:
            silent, skipped = (), frozenset()
        return ReplyReader(self.form, self.detokenizer(), skipped, silent)

    def stopping_at(self, stops: tuple[str, ...]) -> "Reading":
        if not stops:
            return self
        named = _named_tokens(self.tokenizer, stops) if self.skip_special_tokens else []
        if self.form:
            named = [text for text in named if text not in self.form.dialect.marks]
        if len(named) > len(_MARKS):
            raise InvalidArgument("INVALID_OPTIONS", f"stop names more than {len(_MARKS)} special tokens.")
        marks, marked = {}, list(stops)
        for text, mark in zip(named, map(chr, _MARKS), strict=False):
            marks[self.tokenizer.special_tokens[text]] = mark
            marked = [stop.replace(text, mark) for stop in marked]
        return msgspec.structs.replace(self, stops=tuple(dict.fromkeys([*stops, *marked])), marks=marks)

    def as_given(self, stop: str) -> str:
        for token_id, mark in self.marks.items():
            stop = stop.replace(mark, self.tokenizer.decode([token_id]))
        return stop

    def unmarked(self, text: str) -> str:
        return text.translate(_WITHOUT_MARKS) if self.marks else text


def _named_tokens(tokenizer: Tokenizer, stops: Sequence[str]) -> list[str]:
    """Longest first, as the tokenizer matches them."""
    joined = chr(_MARKS[0]).join(stops)
    if tokenizer.special_initials.isdisjoint(joined):
        return []
    return sorted((text for text in tokenizer.special_tokens if text in joined), key=len, reverse=True)
