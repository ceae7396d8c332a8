"""Counts each model's unfinished requests, and refuses those for which there is no room."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from runtime_service.requests.costs import MAX_CALL_WEIGHT
from service_core.errors import ResourceExhausted

# The mean weight that a model's requests may have when there are `max_requests` of them.
_WEIGHT_PER_REQUEST = 512


@dataclass
class _Held:
    requests: int = 0
    weight: int = 0
    # For a model: what each of its tenants holds.
    tenants: dict[str, "_Held"] = field(default_factory=dict)


class Places:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._max_weight = max(_WEIGHT_PER_REQUEST * max_requests, 4 * MAX_CALL_WEIGHT)
        self._models: dict[str, _Held] = {}
        self._idle = asyncio.Event()

    async def vacated(self) -> None:
        while self._models:
            self._idle.clear()
            await self._idle.wait()

    @contextlib.contextmanager
    def take(self, model: str, weight: int, tenant: str = "") -> Iterator[None]:
        """A queue that others have filled still takes a tenant up to an equal share."""
        whole = self._models.get(model) or _Held()
        own = whole.tenants.get(tenant) or _Held()
        sharers = len(whole.tenants) + (tenant not in whole.tenants)
        if (lack := self._lack(whole, weight, 1)) and self._lack(own, weight, sharers):
            raise ResourceExhausted("QUEUE_FULL", f"{lack} Try again later.").retry_in(1)
        self._models[model], whole.tenants[tenant] = whole, own
        for held in (whole, own):
            held.requests += 1
            held.weight += weight
        try:
            yield
        finally:
            for held in (whole, own):
                held.requests -= 1
                held.weight -= weight
            if not own.requests:
                del whole.tenants[tenant]
            if not whole.requests:
                del self._models[model]
                self._idle.set()

    def _lack(self, held: _Held, weight: int, sharers: int) -> str:
        if held.requests * sharers >= self._max_requests:
            return f"The model already has {self._max_requests} unfinished requests (--max-requests)."
        if held.requests and (held.weight + weight) * sharers > self._max_weight:
            return (
                "The model's unfinished requests hold as much in prompts, sequences and options as --max-requests "
                "allows."
            )
        return ""
