"""A model's own generation settings, normalised from its source. Each artifact stores them."""

from pathlib import Path
from typing import Literal

import msgspec

_FILE = "generation.json"


class GenerationDefaults(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    # The first is the model's main end token.
    end_ids: tuple[int, ...] = ()
    pad_id: int | None = None
    decoder_start_id: int | None = None
    # Forced as the first generated token, and as the last one that `max_tokens` allows.
    forced_first_id: int | None = None
    forced_last_id: int | None = None
    suppressed_ids: tuple[int, ...] = ()
    bad_sequences: tuple[tuple[int, ...], ...] = ()

    max_tokens: int | None = None
    min_tokens: int | None = None
    # These two also count the prompt, or the decoder's start token; the two above take precedence.
    max_length: int | None = None
    min_length: int | None = None

    # False: greedy unless the request sets a sampling field.
    sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    beam_width: int = 1
    length_penalty: float = 1.0
    early_stopping: Literal["heuristic", "first", "never"] = "heuristic"


def read_defaults(artifact: Path) -> GenerationDefaults:
    return msgspec.json.decode((artifact / _FILE).read_bytes(), type=GenerationDefaults)


def write_defaults(artifact: Path, defaults: GenerationDefaults) -> None:
    (artifact / _FILE).write_bytes(msgspec.json.encode(defaults))
