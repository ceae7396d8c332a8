"""Guided output: llguidance says which tokens a schema, pattern or choice list allows next."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from model_executors.protocol import Decoding
from service_core.errors import InvalidArgument, Unimplemented

# Endless white space is valid JSON, and weak models fall into it.
_JSON_DEFAULTS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
_END_OF_GRAMMAR = "<|end of grammar|>"


class Guide:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: Any, field: str, grammar_end_id: int, end_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._field = field
        self._grammar_end_id = grammar_end_id
        self._end_ids = end_ids

    @property
    def complete(self) -> bool:
        """Nothing more may follow."""
        return bool(self._matcher.is_stopped())

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._field, self._grammar_end_id, self._end_ids)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.check()

    def allowed(self) -> NDArray[np.uint8]:
        """One bit for each token, lowest first. The request's end tokens stand in for the grammar's own."""
        may_end = self._matcher.is_accepting()
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8).copy()
        self.check()
        for token, allowed in [(self._grammar_end_id, False), *((end_id, may_end) for end_id in self._end_ids)]:
            bit = 1 << token % 8
            bits[token // 8] = bits[token // 8] | bit if allowed else bits[token // 8] & (0xFF ^ bit)
        return bits

    def check(self) -> None:
        if self._matcher.is_error():
            raise InvalidArgument("INVALID_GUIDE", f"{self._field}: {self._matcher.get_error().strip()}")


class Guides:
    """Starts guides for one artifact. The first takes about a second, since it indexes the vocabulary."""

    def __init__(self, artifact_folder: Path, vocab_size: int) -> None:
        self._tokenizer_file = artifact_folder / "tokenizer" / "tokenizer.json"
        self._vocab_size = vocab_size
        self._tokenizer: Any = None

    def start(self, decoding: Decoding) -> Guide:
        field, grammar = _grammar(decoding)
        tokenizer = self._load_tokenizer(field)
        guide = Guide(LLMatcher(tokenizer, grammar, log_level=0), field, tokenizer.eos_token, decoding.end_ids)
        guide.check()
        return guide

    def _load_tokenizer(self, field: str) -> Any:
        if self._tokenizer is None:
            description, end_id = _describe(self._tokenizer_file)
            try:
                self._tokenizer = LLTokenizer(description, n_vocab=max(self._vocab_size, end_id + 1), eos_token=end_id)
            except ValueError as error:
                raise Unimplemented(
                    "GUIDE_UNSUPPORTED", f"{field}: llguidance cannot use this model's tokenizer: {error}"
                ) from error
        return self._tokenizer


def mask_logits(logits: Tensor, allowed: Tensor) -> Tensor:
    """`logits` with minus infinity wherever the bits of `Guide.allowed`, row by row, are 0."""
    shifts = torch.arange(8, dtype=torch.uint8, device=allowed.device)
    keep = (allowed[..., None] >> shifts & 1).flatten(-2)[..., : logits.shape[-1]]
    return logits.masked_fill(keep == 0, -torch.inf)


def _describe(tokenizer_file: Path) -> tuple[str, int]:
    """The tokenizer as llguidance can read it, and a new token that ends grammars, so that no real one has to."""
    description = json.loads(tokenizer_file.read_text(encoding="utf-8"))
    description.update(padding=None, truncation=None)
    decoder = description["decoder"] or {}
    if decoder.get("type") == "Metaspace":
        # The same spaces, in the one spelling that llguidance knows.
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        description["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_special_tokens([_END_OF_GRAMMAR])
    return tokenizer.to_str(), tokenizer.token_to_id(_END_OF_GRAMMAR)


def _grammar(decoding: Decoding) -> tuple[str, str]:
    if decoding.regex is not None:
        return "regex", LLMatcher.grammar_from_regex(decoding.regex)
    if decoding.json_schema is None:
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in decoding.choices)
        return "choices", LLMatcher.grammar_from_lark(f"start: {options}")
    try:
        return "json_schema", LLMatcher.grammar_from_json_schema(decoding.json_schema, defaults=_JSON_DEFAULTS)
    except ValueError as error:
        raise InvalidArgument("INVALID_GUIDE", f"json_schema is not a JSON schema: {error}") from error
