"""Writes a grammar in llguidance's variant of Lark."""

import json
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark


class Lark:
    """`TEXT` is any text, `SPACE` any white space, and `GAP` a little, where a model could otherwise go on for ever."""

    def __init__(self) -> None:
        self._lines = [r"TEXT: /(?s:.*)/", r"SPACE: /[ \t\r\n]*/", r"GAP: /[ \n]{0,4}/"]
        self._names: dict[str, str] = {}
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"rule{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        if (name := self._names.get(options + body)) is None:
            name = self._names[options + body] = self.name()
            self.define(name + options, body)
        return name

    def terminal(self, body: str) -> str:
        self.define(name := self.name().upper(), body)
        return name

    def lazy(self, terminal: str) -> str:
        """It ends at its first match, and then wins over any terminal that could go on."""
        return self.rule(terminal, "[lazy]")

    def json(self, schema: Any, options: dict[str, Any]) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self.rule("%json " + json.dumps({"x-guidance": options} | schema))

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(regex: str, ascii_classes: str = "") -> str:
    return f"/{regex_to_lark(regex, ascii_classes)}/"


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def one_of(texts: Iterable[str]) -> str:
    return either(map(literal, texts))


def without(terminal: str) -> str:
    return f"(TEXT & ~(TEXT {terminal} TEXT))"
