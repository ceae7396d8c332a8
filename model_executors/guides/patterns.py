"""A schema's `pattern` as a terminal. A pattern need only occur somewhere in a value, but a terminal matches all."""

import itertools
import re
from collections.abc import Iterator

from llguidance import LLMatcher

from model_executors.guides.lark import either, pattern
from model_formats.text.dialects.schemas import SchemaError

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]])*\]|\(\?:|\(\?[a-zA-Z-]+\)|.", re.DOTALL)
_FLAGS = re.compile(r"(\^?)(\(\?[isu]+\))?")
# In JSON Schema, `\d` and `\w` match only ASCII.
_ASCII = "dw"
_STARTS, _ENDS, _OPENINGS = ("^", r"\A"), ("$", r"\z"), ("(", "(?:")


def is_supported(regex: str) -> bool:
    """llguidance has no look-around, back references or word boundaries."""
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema({"type": "string", "pattern": regex}))


def searching(regex: str) -> str:
    if not {*_STARTS, *_ENDS} & {*_TOKEN.findall(regex)}:
        return f"(TEXT {pattern(regex, _ASCII)} TEXT)"
    _, start, flags, rest = _FLAGS.split(regex, maxsplit=1)
    tokens = _TOKEN.findall(start + rest)
    if any(token.startswith("(?") and token.endswith(")") for token in tokens):
        raise SchemaError("a `pattern` with an anchor cannot be enforced with flags but a leading i, s or u")
    return either(_terminals(tokens, flags or ""))


def _terminals(tokens: list[str], flags: str) -> Iterator[str]:
    """Each alternative has anchors of its own."""
    for each in _alternatives(tokens):
        starts, ends = bool(each) and each[0] in _STARTS, bool(each) and each[-1] in _ENDS
        inner = each[starts : len(each) - ends]
        if not any((token in _STARTS and not starts) or (token in _ENDS and not ends) for token in inner):
            middle = pattern(f"{flags}(?:{''.join(inner)})", _ASCII)
            yield f"{'' if starts else 'TEXT'} {middle} {'' if ends else 'TEXT'}"
        elif len(each) > 2 and each[1] != "?" and all(_depths(each)[:-1]) and each[-1] == ")":
            yield from _terminals(each[1:-1], flags)
        else:
            raise SchemaError("a `pattern` with an anchor inside a group cannot be enforced")


def _alternatives(tokens: list[str]) -> list[list[str]]:
    found: list[list[str]] = [[]]
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        if token == "|" and not depth:
            found.append([])
        else:
            found[-1].append(token)
    return found


def _depths(tokens: list[str]) -> list[int]:
    """How many groups are open after each token."""
    return list(itertools.accumulate((token in _OPENINGS) - (token == ")") for token in tokens))
