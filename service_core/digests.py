"""Content digests, written `sha256:<hex>`."""

import hashlib
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
    if path.stat().st_size <= _BLOCK_BYTES:
        data = path.read_bytes()
        advance(len(data))
        return digest_bytes(data)
    state = hashlib.sha256()
    block, ahead = (memoryview(bytearray(_BLOCK_BYTES)) for _ in range(2))
    # Reading can take as long as hashing, so the next block is read meanwhile.
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(1) as reader:
        size = file.readinto(block)
        while size:
            reading = reader.submit(file.readinto, ahead)
            state.update(block[:size])
            advance(size)
            size, block, ahead = reading.result(), ahead, block
    return f"sha256:{state.hexdigest()}"


def hex_of(digest: str) -> str:
    if not DIGEST.fullmatch(digest):
        raise ValueError(f"{digest!r} is not a digest")
    return digest.removeprefix("sha256:")
