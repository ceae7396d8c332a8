"""A tensor that a distributed checkpoint stores as a grid of chunks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from model_formats.tensor_files import LazyTensor

# No model has more layers or experts than this.
_MAX_STACKED = 4096


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    tensor: LazyTensor


@dataclass(frozen=True)
class ChunkedTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: Sequence[Chunk]

    def is_covered(self) -> bool:
        """Whether each element lies in exactly one chunk."""
        cells = []
        for axis, size in enumerate(self.shape):
            spans = sorted({(offsets[axis], offsets[axis] + part.shape[axis]) for offsets, part in self.chunks})
            if [0, *(end for _, end in spans)] != [*(start for start, _ in spans), size]:
                return False
            cells.append(len(spans))
        return len({chunk.offsets for chunk in self.chunks}) == len(self.chunks) == math.prod(cells)

    def can_unstack(self) -> bool:
        return len(self.shape) > 1 and self.shape[0] <= _MAX_STACKED

    def unstack(self) -> list["ChunkedTensor"]:
        """One tensor for each index of the first axis, so that reading a layer touches only its own chunks."""
        slices: list[list[Chunk]] = [[] for _ in range(self.shape[0])]
        for offsets, part in self.chunks:
            for index in range(part.shape[0]):
                slices[offsets[0] + index].append(Chunk(offsets[1:], part[index]))
        return [ChunkedTensor(self.shape[1:], self.dtype, chunks) for chunks in slices]

    def lazy(self) -> LazyTensor:
        return self.chunks[0].tensor if len(self.chunks) == 1 else LazyTensor(self.shape, self.dtype, self._assemble)

    def _assemble(self) -> torch.Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype)
        for offsets, part in self.chunks:
            region = tuple(slice(start, start + size) for start, size in zip(offsets, part.shape, strict=True))
            whole[region] = part.read()
        return whole


def is_weight(key: str) -> bool:
    """Training state is skipped unread, and Transformer Engine's FP8 statistics are read apart."""
    return not key.startswith(("optimizer.", "optimizer_states.", "rng_state")) and "_extra_state" not in key
