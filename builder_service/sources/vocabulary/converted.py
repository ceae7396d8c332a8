"""A tokenizer on its way into an artifact."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors

from builder_service.sources.text_references import TextReferences
from service_core.errors import InvalidArgument, ServiceError

# SentencePiece's own limit. The work to find a piece's merges grows with the square of its length.
_MAX_PIECE = 512


@dataclass
class Converted:
    tokenizer: Tokenizer
    # For tokenizer_config.json, in the terms of transformers: `bos_token`, `eos_token`, `chat_template`...
    config: dict[str, Any] = field(default_factory=dict)
    references: TextReferences = field(default_factory=TextReferences)
    # What the user should know about it.
    notes: Sequence[str] = ()

    def id_of(self, role: str) -> int | None:
        token = self.config.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        return None if token is None else self.tokenizer.token_to_id(token)

    def frame_prompts(self, first: int | None = None, last: int | None = None, tag: int | None = None) -> None:
        """Put these tokens around every prompt. `tag` follows `last`."""
        given = {"first": first, "last": last, "tag": tag}
        ends = {role: token for role, token in given.items() if token is not None}
        self.tokenizer.post_processor = processors.TemplateProcessing(
            single=[part for part in ("first", "$A", "last", "tag") if part in (*ends, "$A")],
            special_tokens=[
                {"id": role, "ids": [token], "tokens": [self.tokenizer.id_to_token(token)]}
                for role, token in ends.items()
            ],
        )

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        # The generic class, because the others replace parts of tokenizer.json with their own.
        config = {"clean_up_tokenization_spaces": False, **self.config, "tokenizer_class": "PreTrainedTokenizerFast"}
        (folder / "tokenizer.json").write_text(self.tokenizer.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def invalid_tokenizer(label: str, detail: object) -> InvalidArgument:
    return InvalidArgument("INVALID_TOKENIZER", f"{label} cannot be used as a tokenizer: {detail}.")


@contextmanager
def library_errors(label: str) -> Iterator[None]:
    """`tokenizers` raises plain exceptions, and its panics are not even those."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, ServiceError) or not (
            isinstance(error, Exception) or type(error).__name__ == "PanicException"
        ):
            raise
        raise invalid_tokenizer(label, error) from None


def implied_merges(pieces: Mapping[str, Any], priority: Callable[[str, str], Any]) -> list[tuple[str, str]]:
    """For a BPE that joins any two pieces that spell a third: every such pair, lowest `priority` first."""
    if max(map(len, pieces), default=0) > _MAX_PIECE:
        raise ValueError(f"it has a piece of over {_MAX_PIECE} characters")
    pairs = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return sorted((pair for pair in pairs if pair[0] in pieces and pair[1] in pieces), key=lambda pair: priority(*pair))
