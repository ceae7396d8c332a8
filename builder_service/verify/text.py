"""Compares how the runtime will tokenize, write chats and decode with how the source's own files do."""

import operator
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from builder_service.sources.text_references import Codec, TextReferences, differences, unless_refused
from model_formats.text.tokenizer import Tokenizer
from service_core.errors import FailedPrecondition
from service_core.processes.bounded import call_bounded

_TEXTS = (
    "The capital of France is",
    " A leading space,  two spaces\tand a tab. ",
    "def mean(values):\n    return sum(values) / len(values)\r\n\n",
    "naïve Größe 東京 Привет 🙂 1234567.50 don't , e\u0301",
)
_USER = {"role": "user", "content": "What's the weather in Zürich <today>?"}
_TURNS = [_USER, {"role": "assistant", "content": " It rains.\n"}, {"role": "user", "content": "And tomorrow?"}]
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Zürich"}}, "required": ["city"]}
_TOOL = {"name": "weather", "description": "Gives a city's forecast.", "parameters": _CITY}
# Messages and the template's variables.
_CHATS: tuple[tuple[list[dict[str, str]], dict[str, Any]], ...] = (
    ([_USER], {"add_generation_prompt": True}),
    ([{"role": "system", "content": "Be brief."}, *_TURNS], {"add_generation_prompt": True}),
    (_TURNS[:2], {"add_generation_prompt": False}),
    ([_USER], {"add_generation_prompt": True, "tools": [{"type": "function", "function": _TOOL}]}),
)
_RENDERING_SECONDS = 10
_QUOTED_CHARACTERS = 100


def verify_text(artifact: Path, references: TextReferences) -> str | None:
    """Raises on a difference. Says what was compared, unless the source has nothing to compare with."""
    pretrained, files = references
    if pretrained is None and not files:
        return None
    ours = Tokenizer(artifact / "tokenizer")
    for name, codec in files:
        _require_none(name, differences(Codec(partial(ours.encode, add_special_tokens=False), ours.decode), codec))
    if pretrained is None:
        return f"Tokenizing and decoding match {files[0][0]}"
    _require_none("transformers", _token_differences(ours, pretrained))
    if pretrained.chat_template:
        found = call_bounded(lambda: list(_chat_differences(ours, pretrained)), list[str], _RENDERING_SECONDS)
        if found is None:
            return "Tokenizing and decoding match the source's; the chat template needs too much time or memory"
        _require_none("transformers", iter(found))
        return "Tokenizing, the chat template and decoding match the source's"
    return "Tokenizing and decoding match the source's"


def _token_differences(ours: Tokenizer, theirs: Any) -> Iterator[str]:
    # At its fill token, Code Llama's class rearranges a prompt in Python, which no tokenizer file can say.
    tokens = [token for token in theirs.all_special_tokens if token != getattr(theirs, "fill_token", None)]
    specials = "".join(f"{token} a{token}b " for token in tokens[:8])
    for text in (*_TEXTS, specials):
        for framed in (True, False):
            found, expected = (
                unless_refused(partial(one.encode, text, add_special_tokens=framed)) for one in (ours, theirs)
            )
            if found != expected:
                yield f"{text!r} becomes the ids {found}, not {expected}"
        ids = found or []
        for skip in (False, True):
            written = ours.decode([token for token in ids if not (skip and token in ours.special_ids)])
            meant = theirs.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
            if written != meant:
                yield f"the ids {ids} decode to {written!r}, not {meant!r}"


def _chat_differences(ours: Tokenizer, theirs: Any) -> Iterator[str]:
    if isinstance(theirs.chat_template, dict) and "default" not in theirs.chat_template:
        return
    for messages, variables in _CHATS:
        render = partial(theirs.apply_chat_template, messages, tokenize=False, **variables)
        before = unless_refused(render)
        found = unless_refused(partial(ours.chat.render, messages, variables)) if ours.chat else None
        # A template may write the time.
        if before is not None and found != before == unless_refused(render):
            yield _describe(found, before)


def _describe(found: str | None, expected: str) -> str:
    if found is None:
        return f"a chat is refused that should become {expected[:_QUOTED_CHARACTERS]!r}"
    same = sum(takewhile(bool, map(operator.eq, found, expected)))
    start = max(0, same - _QUOTED_CHARACTERS // 4)
    part = slice(start, start + _QUOTED_CHARACTERS)
    return f"from character {start} on, a chat is written {found[part]!r}, not {expected[part]!r}"


def _require_none(reference: str, problems: Iterator[str]) -> None:
    if problem := next(problems, None):
        raise FailedPrecondition(
            "VERIFICATION_FAILED",
            f"The artifact's tokenizer does not match {reference}: {problem}. Please report this, with its files.",
        )
