"""Content digests, written `sha256:<hex>`."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import msgspec

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_BLOCK_BYTES = 4 << 20


def digest_bytes(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def digest_value(value: object) -> str:
    """The digest of a value's JSON, whatever the order of its keys."""
    return digest_bytes(msgspec.json.encode(value, order="sorted"))


def digest_file(path: Path, advance: Callable[[int], None] = lambda size: None) -> str:
    state = hashlib.sha256()
    block = memoryview(bytearray(_BLOCK_BYTES))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            state.update(block[:size])
            advance(size)
    return f"sha256:{state.hexdigest()}"


def hex_of(digest: str) -> str:
    if not DIGEST.fullmatch(digest):
        raise ValueError(f"{digest!r} is not a digest")
    return digest.removeprefix("sha256:")
