"""Looks for marks in text that arrives in pieces. Nothing is read again but the start of a mark, so cost is linear."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
# A generator that is sent the next piece whenever it needs one, and None at the end.
Reader = Generator[None, str | None, T]
Emit = Callable[[str], object]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")
_NOTHING = "(?!)"
_ANY = bool


class TextEnded(Exception):
    pass


class Marks:
    def __init__(self, marks: tuple[str, ...]) -> None:
        self.whole = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or _NOTHING)
        starts = {start for mark in marks for start in (re.escape(mark[:2]), re.escape(mark[0]) + r"\Z")}
        self.could_begin = re.compile("|".join(starts) or _NOTHING).search
        self._longest = max(map(len, marks), default=0)
        self._beginnings = {mark[:size] for mark in marks for size in range(1, len(mark))}

    def undecided(self, text: str, start: int) -> int:
        """Where the end of `text` could be the beginning of a mark, or else its length."""
        start = max(start, len(text) - self._longest)
        while found := self.could_begin(text, start):
            if text[found.start() :] in self._beginnings:
                return found.start()
            start = found.start() + 1
        return len(text)


@functools.lru_cache(1024)
def marks(*texts: str) -> Marks:
    return Marks(tuple(filter(None, texts)))


def drop(text: str) -> None:
    pass


class Scanner:
    """Its readers raise `TextEnded` if the text ends first."""

    __slots__ = ("_at", "_could_stop", "_emit", "_ended", "_reader", "_text", "cut_off")

    def __init__(self) -> None:
        # Set for a text that was cut off, whose last characters may be half of a mark.
        self.cut_off = False
        self._text = ""
        self._at = 0
        self._ended = False
        self._could_stop: Callable[[str], object] = _ANY
        self._emit: Emit = drop

    def start(self, reader: Reader[None]) -> None:
        self._reader = reader
        next(reader)

    def feed(self, piece: str | None) -> None:
        """None ends the text."""
        # Nearly every piece holds no mark, and is passed on without waking the reader.
        if piece and not self._could_stop(piece):
            self._emit(piece)
        else:
            self._could_stop = _ANY
            self._reader.send(piece)

    def until(self, wanted: Marks, emit: Emit = drop) -> Reader[str]:
        """Pass on what comes before the next mark, and return the mark."""
        while True:
            text, at = self._text, self._at
            found = wanted.whole.search(text, at)
            held = len(text) if self._ended and (found or not self.cut_off) else wanted.undecided(text, at)
            end = min(found.start(), held) if found else held
            if end > at:
                emit(text[at:end])
            if found and end < held:
                self._at = found.end()
                return found[0]
            if self._ended:
                raise TextEnded
            rest = text[held:]
            self._could_stop, self._emit = _ANY if rest else wanted.could_begin, emit
            piece = yield
            self._text, self._at, self._ended = rest + (piece or ""), 0, piece is None

    def opens(self, wanted: Marks) -> Reader[str]:
        """Take and return the mark that comes next, if one does."""
        while not self._ended and wanted.undecided(self._text, self._at) == self._at:
            yield from self._more()
        if found := wanted.whole.match(self._text, self._at):
            self._at = found.end()
            return found[0]
        if self.cut_off and wanted.undecided(self._text, self._at) == self._at:
            raise TextEnded
        return ""

    def spaces(self) -> Reader[str]:
        """Take and return the white space that comes next."""
        taken = []
        while found := _SPACES.match(self._text, self._at):
            taken.append(found[0])
            self._at = found.end()
            if self._at < len(self._text) or self._ended:
                break
            yield from self._more()
        return "".join(taken)

    def _more(self) -> Reader[None]:
        piece = yield
        self._text, self._at, self._ended = self._text[self._at :] + (piece or ""), 0, piece is None
