"""Content digests, written `sha256:<hex>`."""

import hashlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
BLOCK_BYTES = 4 << 20


def digest_bytes(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def digest_value(value: object) -> str:
    """The digest of a value's JSON, whatever the order of its keys."""
    return digest_bytes(msgspec.json.encode(value, order="sorted"))


def digest_file(path: Path, advance: Callable[[int], None] = lambda size: None) -> str:
    state = hashlib.sha256()
    for block in read_blocks(path):
        state.update(block)
        advance(len(block))
    return f"sha256:{state.hexdigest()}"


def read_blocks(path: Path) -> Iterator[memoryview]:
    """Each but the last has `BLOCK_BYTES`, and is valid until the next is asked for."""
    if path.stat().st_size <= BLOCK_BYTES:
        yield memoryview(path.read_bytes())
        return
    block, ahead = (memoryview(bytearray(BLOCK_BYTES)) for _ in range(2))
    # Reading can take as long as hashing, so the next block is read meanwhile.
    with path.open("rb") as file, ThreadPoolExecutor(1) as reader:
        size = file.readinto(block)
        while size:
            reading = reader.submit(file.readinto, ahead)
            yield block[:size]
            size, block, ahead = reading.result(), ahead, block


def hex_of(digest: str) -> str:
    if not DIGEST.fullmatch(digest):
        raise ValueError(f"{digest!r} is not a digest")
    return digest.removeprefix("sha256:")
