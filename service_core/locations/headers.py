"""The names in a safetensors file's header. A fault gives none, and is reported once the file itself is fetched."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import huggingface_hub

_MOST_BYTES = 25_000_000


def names_in(read: Callable[[int, int], bytes], size: int) -> list[str]:
    """`read(start, end)` gives a part of a file of this size."""
    if size > 8 and 8 < (end := 8 + int.from_bytes(read(0, 8), "little")) <= min(size, _MOST_BYTES):
        with suppress(ValueError, RecursionError):
            if isinstance(header := json.loads(read(8, end)), dict):
                return [name for name in header if name != "__metadata__"]
    return []


def names_in_file(path: Path) -> list[str]:
    with path.open("rb") as file:
        return names_in(lambda start, end: os.pread(file.fileno(), end - start, start), path.stat().st_size)


def names_on_hub(repo: str, name: str, revision: str) -> list[str]:
    # The library's releases use different HTTP clients, which share no error type.
    with suppress(Exception):
        return list(huggingface_hub.parse_safetensors_file_metadata(repo, name, revision=revision or None).tensors)
    return []
