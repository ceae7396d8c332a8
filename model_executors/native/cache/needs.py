"""What a block of the model keeps in the cache."""

from dataclasses import dataclass

import torch

from model_executors.native.cache.groups.base import Retention
from model_executors.native.cache.groups.full import FullGroup
from model_executors.native.cache.groups.source import SourceGroup
from model_executors.native.cache.groups.window import WindowGroup

WHOLE_SOURCE = Retention(SourceGroup)


@dataclass(frozen=True, slots=True, eq=False)
class CacheNeed:
    """Each need gets memory of its own, so blocks that share their keys and values share one need."""

    retention: Retention
    # For each token: a key and a value of each KV head, say.
    vectors: int
    size: int
    dtype: torch.dtype

    @property
    def vector_bytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, slots=True, eq=False)
class StateNeed:
    """For each sequence, whatever its length. In float32, since rounding would add up from token to token."""

    vectors: int
    size: int

    @property
    def vector_bytes(self) -> int:
        return self.size * torch.float32.itemsize


def earlier_tokens(window: int | None = None, sinks: int = 0) -> Retention:
    """The last `window` tokens and the first `sinks`, or all of them."""
    return Retention(FullGroup) if window is None else Retention(WindowGroup, window, sinks)
