"""The regular expressions with which a byte-level tokenizer cuts text into words, before it merges their bytes."""

import json
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models

from builder_service.sources.vocabulary.byte_level import TiktokenOptions, word_cutter


def _gpt4_words(marks: str, digits: str) -> str:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+|\p{{N}}{digits}"
        rf"| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


class _Miscut(NamedTuple):
    vocabulary: str
    # Tokens and ids by which it is known.
    landmarks: dict[str, int]
    wrong: str
    right: str


_MISCUT = (
    # Mistral Small 3.1 was published with the default rule of transformers' converter, not that of its tekken.json.
    _Miscut("Mistral's Tekken", {"[INST]": 3, "[/INST]": 4}, _gpt4_words("", "{1,3}"), TiktokenOptions().pattern),
    # Saving it through Qwen2's class writes that class's rule, which parts a letter from its combining marks.
    _Miscut("Qwen3.5's", {"<|endoftext|>": 248044}, _gpt4_words("", ""), _gpt4_words(r"\p{M}", "")),
)


def word_rules(tokenizer: Tokenizer) -> list[str]:
    # Only the saved form shows a pattern. Without the vocabulary it is short.
    bare = Tokenizer(models.BPE())
    if tokenizer.pre_tokenizer is not None:
        bare.pre_tokenizer = tokenizer.pre_tokenizer
    saved: dict[str, Any] = json.loads(bare.to_str())["pre_tokenizer"] or {}
    patterns = (step.get("pattern", {}).get("Regex") for step in saved.get("pretokenizers", [saved]))
    return list(filter(None, patterns))


def restore_word_rule(tokenizer: Tokenizer) -> list[str]:
    """Where a known vocabulary was saved with another's rule. Returns notes for the user."""
    for name, landmarks, wrong, right in _MISCUT:
        is_known = all(tokenizer.token_to_id(token) == number for token, number in landmarks.items())
        if is_known and word_rules(tokenizer) == [wrong]:
            tokenizer.pre_tokenizer = word_cutter(right)
            return [f"tokenizer.json has {name} vocabulary, but another's rule to cut words. Its own rule is used."]
    return []
