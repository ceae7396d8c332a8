"""The digests of a large file's pieces, with which every core can check it at once."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import msgspec

from service_core.digests import BLOCK_BYTES, read_blocks

PIECES = "pieces/sha256"
PIECE_BYTES = 8 * BLOCK_BYTES
_THREADS = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "pieces")


class Pieces(msgspec.Struct, frozen=True):
    # Of the whole file.
    digest: str
    piece_bytes: Annotated[int, msgspec.Meta(ge=1)]
    hashes: tuple[str, ...]

    @classmethod
    def of(cls, path: Path) -> "Pieces":
        """Both kinds of digest come from one read, so the pieces can vouch for no other content."""
        whole, pieces = hashlib.sha256(), []
        for number, block in enumerate(read_blocks(path)):
            if number * BLOCK_BYTES % PIECE_BYTES == 0:
                pieces.append(hashlib.sha256())
            hashing = _THREADS.submit(pieces[-1].update, block)
            whole.update(block)
            hashing.result()
        return cls(f"sha256:{whole.hexdigest()}", PIECE_BYTES, tuple(piece.hexdigest() for piece in pieces))

    def match(self, path: Path) -> bool:
        with path.open("rb") as file:

            def hash_piece(start: int) -> str:
                state, end = hashlib.sha256(), start + self.piece_bytes
                while data := os.pread(file.fileno(), min(BLOCK_BYTES, end - start), start):
                    state.update(data)
                    start += len(data)
                return state.hexdigest()

            starts = range(0, os.fstat(file.fileno()).st_size, self.piece_bytes)
            return len(starts) == len(self.hashes) and tuple(_THREADS.map(hash_piece, starts)) == self.hashes
