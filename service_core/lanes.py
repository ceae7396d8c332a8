"""Keeps long computations off the event loop, and short ones from waiting behind them.

A piece of work states its cost: roughly the microseconds that it takes. The event loop's default threads are not used,
since a store that is out of reach can fill them.
"""

import asyncio
import functools
import itertools
import queue
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from service_core.rpc.caller import present_tenant

P = ParamSpec("P")
T = TypeVar("T")

# Up to this cost, handing work to a thread would take longer than doing it.
INLINE_COST = 2048
_SHORT_COST = 1 << 17
_TURN_SECONDS = 0.005
_TURN_ITEMS = 32


class _Lane:
    """Two threads, shared out by self-clocked fair queueing: each flow gets an equal part of their time."""

    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(2, name)
        self._waiting: queue.PriorityQueue[tuple[int, int, Future[Any], Callable[[], Any]]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._clock = 0
        # Where on that clock each flow's latest work ends.
        self._ends: dict[tuple[str, int], int] = {}

    def submit(self, owner: str, cost: int, work: Callable[[], T]) -> Future[T]:
        flow, future = (owner, cost.bit_length()), Future[T]()
        end = self._ends[flow] = max(self._clock, self._ends.get(flow, 0)) + cost
        self._waiting.put((end, next(self._arrivals), future, work))
        self._threads.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        self._clock, _, future, work = self._waiting.get_nowait()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)


_SHORT, _LONG = _Lane("short-work"), _Lane("long-work")


async def run(owner: str, cost: int, work: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Work whose caller has gone is not begun. Owners and tenants take turns; pass no name that callers make up."""
    if cost <= INLINE_COST:
        return work(*arguments, **keywords)
    owner = f"{owner} {present_tenant()}"
    lane = _SHORT if cost <= _SHORT_COST else _LONG
    return await asyncio.wrap_future(lane.submit(owner, cost, functools.partial(work, *arguments, **keywords)))


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """For a long loop of short steps. Everything else, the tasks that it starts included, gets a turn in between."""
    began = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if count % _TURN_ITEMS == 0 or time.monotonic() - began > _TURN_SECONDS:
            await asyncio.sleep(0)
            began = time.monotonic()
