"""Guides for a library that cannot leave a sequence out of a step, so that its masks must be waited for."""

import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from model_executors.guides.guide import Guide
from model_executors.guides.pool import Guides
from service_core.errors import InvalidArgument

_MOST_WAIT_SECONDS = 2.0
_LOOK_SECONDS = 0.001


class SharedGuides(Guides):
    """The library's thread and ours each hold `lock` while they use it."""

    def __init__(self, artifact_folder: Path, vocab_size: int) -> None:
        super().__init__(artifact_folder, vocab_size)
        self.lock = threading.Lock()


class Follower:
    """One sequence's guide. Both threads learn of each token, and the first to do so passes it on."""

    def __init__(self, guides: SharedGuides, opening: Guide) -> None:
        self._guides = guides
        self._opening = opening
        self._guide: Guide | None = None
        self._closed = False

    def is_complete(self, count: int, last: int) -> bool:
        """Whether nothing may follow the first `count` generated tokens, which end with `last`."""
        guide = self._follow(count, last)
        with self._guides.lock:
            return guide.complete and len(guide.tokens) <= count

    def restrict(self, logits: Tensor, count: int, last: int) -> None:
        """The library runs on past a complete guide until it is cancelled, and then needs some token to draw."""
        if mask := self._follow(count, last).mask:
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
            logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)

    def close(self) -> None:
        with self._guides.lock:
            self._closed = True
            if self._guide:
                self._guides.release(self._guide)

    def _follow(self, count: int, last: int) -> Guide:
        with self._guides.lock:
            guide = self._guide = self._guide or self._opening.copy()
            if len(guide.tokens) < count and guide.mask and not (guide.error or self._closed):
                self._guides.accept(guide, last)
        until, answered = time.monotonic() + _MOST_WAIT_SECONDS, False
        while not answered and time.monotonic() < until:
            with self._guides.lock:
                if not guide.ready:
                    self._guides.exchange(_LOOK_SECONDS)
                answered = guide.ready or self._closed
        if guide.error:
            raise guide.error
        if guide.lagging or not answered:
            raise InvalidArgument(
                "INVALID_GUIDE",
                f"{guide.grammar.field} is too complex: on the trtllm backend, its masks would hold up every request.",
            )
        return guide
