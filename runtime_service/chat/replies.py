"""Reads one sequence's tokens as reasoning, text and calls."""

import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from model_formats.text.dialects.form import ReplyForm
from model_formats.text.dialects.parser import ReplyParser
from runtime_service.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from runtime_service.requests.outputs import Delta

# A lone surrogate, which no token spells. It keeps the text on both sides of a skipped token from joining to a mark
# that the grammar did not see.
_SKIPPED = "\udfff"
# A piece of arguments costs as much to send as a whole delta, so about this many tokens share one.
_GATHERED = 4


class ToolCallDelta(msgspec.Struct, gc=False):
    """What is new in one call. Its first piece has the id and the name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""
    complete: bool = False


def join_calls(pieces: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """One piece for each call."""
    if isinstance(pieces, list) and len(pieces) == 1:
        return pieces
    calls: dict[int, list[ToolCallDelta]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [
        ToolCallDelta(index, own[0].id, own[0].name, "".join(each.arguments for each in own), own[-1].complete)
        for index, own in calls.items()
    ]


class ReplyReader:
    """Stands in for a detokenizer, and gives only the answer's text. The rest gathers until it is handed over."""

    def __init__(
        self, form: ReplyForm, detokenizer: Detokenizer, skipped: frozenset[int], silent: tuple[str, ...]
    ) -> None:
        """The detokenizer keeps special tokens. Those in `skipped` are no marks, and free text leaves them out."""
        self.reasoning_tokens = 0
        self.cut_off = True
        self._parser = ReplyParser(form, (*silent, _SKIPPED))
        self._detokenizer = detokenizer
        self._skipped = skipped
        # How many calls have been announced, and how many of those given in full.
        self._begun = self._done = 0

    @property
    def ends_in_calls(self) -> bool:
        return bool(self._parser.calls) and self._parser.calls[-1].complete

    def add(self, token_id: int) -> str:
        parser = self._parser
        self.reasoning_tokens += parser.in_reasoning
        if token_id in self._skipped and not parser.verbatim:
            parser.feed(_SKIPPED)
        elif piece := self._detokenizer.add(token_id):
            parser.feed(piece)
        return (text.pop() if len(text) == 1 else _taken(text)) if (text := parser.text) else ""

    def flush(self) -> str:
        self._parser.feed(self._detokenizer.flush())
        self._parser.finish(self.cut_off)
        return _taken(self._parser.text)

    def hand_over(self, delta: "Delta") -> None:
        """Move the reasoning and the calls that have gathered."""
        parser = self._parser
        if parser.reasoning:
            delta.reasoning += _taken(parser.reasoning)
        if self._done == len(calls := parser.calls):
            return
        call = calls[self._done]
        if self._begun == len(calls) and len(call.arguments) < _GATHERED and not (call.complete or delta.finish_reason):
            return
        pieces = self._take_calls()
        if delta.tool_calls:
            delta.tool_calls += pieces
        elif pieces:
            delta.tool_calls = pieces

    def _take_calls(self) -> list[ToolCallDelta]:
        calls, pieces = self._parser.calls, []
        for index in range(self._done, len(calls)):
            call = calls[index]
            piece = ToolCallDelta(index, "", "", _taken(call.arguments), call.complete)
            if index == self._begun:
                piece.id, piece.name = f"call_{secrets.token_hex(12)}", call.name
                self._begun += 1
            if piece.id or piece.arguments or piece.complete:
                pieces.append(piece)
            self._done += call.complete
        return pieces


def _taken(pieces: list[str]) -> str:
    text = "".join(pieces)
    pieces.clear()
    return text
