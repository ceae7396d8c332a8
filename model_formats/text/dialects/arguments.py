"""Reads a call's arguments in each dialect's style, and passes them on as JSON text while they are written."""

import re
from collections.abc import Callable
from json.encoder import encode_basestring

from model_formats.text.dialects.scanner import Emit, Reader, Scanner, marks
from model_formats.text.dialects.schemas import TYPES
from model_formats.text.dialects.table import Dialect

# Some templates write these as Python does.
WORDS = {"boolean": {"true": "true", "True": "true", "false": "false", "False": "false"}}
WORDS["null"] = {"null": "null", "None": "null"}
NUMBERS = {"integer": r"-?(0|[1-9][0-9]*)", "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?"}
BRACKETS = {"object": "{", "array": "["}

_STRING = frozenset({"string"})
_OTHERS = frozenset(TYPES) - _STRING
_LONGEST_WORD = 5
_IN_NUMBER = re.compile(r"[-+.0-9eE]*")
_DEPTH = {"{": 1, "[": 1, "}": -1, "]": -1}
_STRUCTURE = marks('"', *_DEPTH)
_IN_STRING = marks('"', '\\"', "\\\\")


def read_json(scanner: Scanner, emit: Emit, depth: int = 0) -> Reader[None]:
    """An object or a list, of which `depth` brackets have been read. A mark inside one of its strings is text."""
    while True:
        emit(mark := (yield from scanner.until(_STRUCTURE, emit)))
        if mark == '"':
            while (mark := (yield from scanner.until(_IN_STRING, emit))) != '"':
                emit(mark)
            emit(mark)
        elif (depth := depth + _DEPTH[mark]) <= 0:
            return


def read_bare(scanner: Scanner, emit: Emit, quote: str) -> Reader[None]:
    """From just inside the outer braces."""
    structure, string_ends = marks(quote, ":", ",", *_DEPTH), marks(*(quote + mark for mark in ",}]"))
    emit("{")
    depth = 1
    while depth > 0:
        pieces: list[str] = []
        mark = yield from scanner.until(structure, pieces.append)
        word = "".join(pieces).strip()
        if mark == quote:
            emit('"')
            mark = (yield from scanner.until(string_ends, lambda text: emit(_escaped(text))))[-1]
            word = '"'
        emit((encode_basestring(word) if mark == ":" else WORDS["null"].get(word, word)) + mark)
        depth += _DEPTH.get(mark, 0)


def tag_ends(dialect: Dialect, before: str) -> tuple[str, str]:
    """A name or a value ends only where another argument or the end of the call follows, so it can hold a mark."""
    return before + dialect.key_open, before + dialect.after_arguments[0]


def read_tags(
    scanner: Scanner, emit: Emit, dialect: Dialect, more: bool, types_of: Callable[[str], frozenset[str]]
) -> Reader[None]:
    """From just inside the first key, if there is `more`, to the end of the call."""
    ends = marks(*tag_ends(dialect, dialect.value_close), *tag_ends(dialect, dialect.value_close.lstrip()))
    separator = ""
    emit("{")
    while more:
        pieces: list[str] = []
        end = yield from scanner.until(marks(dialect.key_close, dialect.json_key_close), pieces.append)
        key = "".join(pieces)
        types = (_STRING if end == dialect.key_close else _OTHERS) if dialect.json_key_close else types_of(key)
        emit(f"{separator}{encode_basestring(key)}: ")
        if bracket := (yield from scanner.opens(marks(*(BRACKETS[kind] for kind in BRACKETS if kind in types)))):
            emit(bracket)
            yield from read_json(scanner, emit, 1)
            end = yield from scanner.until(ends)
        else:
            value = _RawValue(emit, types)
            end = yield from scanner.until(ends, value.add)
            value.close()
        more, separator = end.endswith(dialect.key_open), ", "
    emit("}")


class _RawValue:
    """Only its schema tells the string `12` from the number. It is held back for as long as it could be either."""

    def __init__(self, emit: Emit, types: frozenset[str]) -> None:
        self._emit = emit
        self._types = types
        self._held: list[str] = []
        self._size = 0
        self._is_string = types == _STRING
        if self._is_string:
            emit('"')

    def add(self, text: str) -> None:
        if self._is_string:
            self._emit(_escaped(text))
            return
        self._held.append(text)
        self._size += len(text)
        if self._size > _LONGEST_WORD and "string" in self._types and not _IN_NUMBER.fullmatch(text):
            self._is_string = True
            self._emit('"' + _escaped("".join(self._held)))

    def close(self) -> None:
        self._emit('"' if self._is_string else self._typed("".join(self._held)))

    def _typed(self, text: str) -> str:
        word = text if "string" in self._types else text.strip()
        for kind in self._types:
            if word in WORDS.get(kind, ()):
                return WORDS[kind][word]
            if kind in NUMBERS and re.fullmatch(NUMBERS[kind], word):
                return word
        return encode_basestring(text)


def _escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]
