"""Counts each model's unfinished requests, and refuses those for which there is no room."""

import asyncio
import collections
import contextlib
from collections.abc import Iterator

from runtime_service.requests.costs import MAX_CALL_WEIGHT
from service_core.errors import ResourceExhausted

# The mean weight that a model's requests may have when there are `max_requests` of them.
_WEIGHT_PER_REQUEST = 512


class Places:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._max_weight = max(_WEIGHT_PER_REQUEST * max_requests, 4 * MAX_CALL_WEIGHT)
        self._unfinished: collections.Counter[str] = collections.Counter()
        self._weights: collections.Counter[str] = collections.Counter()
        self._idle = asyncio.Event()

    async def vacated(self) -> None:
        while self._unfinished:
            self._idle.clear()
            await self._idle.wait()

    @contextlib.contextmanager
    def take(self, model: str, weight: int) -> Iterator[None]:
        if self._unfinished[model] >= self._max_requests:
            raise ResourceExhausted(
                "QUEUE_FULL",
                f"The model already has {self._max_requests} unfinished requests (--max-requests). Try again later.",
            )
        if self._unfinished[model] and self._weights[model] + weight > self._max_weight:
            raise ResourceExhausted(
                "QUEUE_FULL",
                "The model's unfinished requests hold as much in prompts, sequences and options as --max-requests "
                "allows. Try again later.",
            )
        self._unfinished[model] += 1
        self._weights[model] += weight
        try:
            yield
        finally:
            self._unfinished[model] -= 1
            self._weights[model] -= weight
            if not self._unfinished[model]:
                del self._unfinished[model], self._weights[model]
                self._idle.set()
