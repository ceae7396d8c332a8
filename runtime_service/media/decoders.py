"""Each file is decoded in a process of its own, so that a bad one costs only its own request.

What it becomes waits on disk for the executor.
"""

import abc
import asyncio
import collections
import contextlib
import functools
import importlib.util
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from service_core.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from service_core.failure import Failure
from service_core.processes.children import ForkServer, describe_exit
from service_core.rpc.caller import present_tenant

Decoded = TypeVar("Decoded")


class Decoders(abc.ABC, Generic[Decoded]):
    """Whose turn it is, and how much unfinished requests hold, for one kind of file."""

    # The function that a child runs, and what it answers with.
    target: str
    answer: type[Decoded]
    # The module that it decodes with, and the extra that installs it.
    library: str
    extra: str
    # Every file is first tried as a small one, so that no small one waits for the whole of a large one.
    small: int
    largest: int
    too_large: str
    # Of all unfinished requests, in the unit of `weight`, and in words.
    most_held: int
    most_held_text: str

    def __init__(self) -> None:
        self._lanes = self._new_lanes()
        # A tenant first waits in lanes of its own, so that few of its files are ahead of another's.
        self._own_lanes: dict[str, dict[int, asyncio.Semaphore]] = collections.defaultdict(self._new_lanes)
        self._held: collections.Counter[str] = collections.Counter()

    @abc.abstractmethod
    def weight(self, decoded: Decoded, path: Path) -> int: ...

    @abc.abstractmethod
    def unreadable(self, cause: str) -> InvalidArgument: ...

    @abc.abstractmethod
    def forks(self) -> ForkServer: ...

    async def _decode(self, order: Callable[[str, int], object], folder: Path, held: contextlib.ExitStack) -> Decoded:
        """`order` takes the path to write and the size to allow. That file goes when `held` closes."""
        if not _is_installed(self.library):
            message = f"This runtime cannot decode {self.extra}. Install `enginehouse[{self.extra}]`, and restart it."
            raise FailedPrecondition("EXTRA_MISSING", message)
        path = folder / f"{uuid.uuid4().hex}.safetensors"
        held.callback(path.unlink, missing_ok=True)
        tenant = present_tenant()
        for size, places in self._lanes.items():
            async with self._own_lanes[tenant][size], places:
                if self._is_full(tenant):
                    message = f"Unfinished requests hold {self.most_held_text}. Try again later."
                    raise ResourceExhausted("QUEUE_FULL", message).retry_in(1)
                answer = await self._ask(order(str(path), size))
            if not isinstance(answer, Failure):
                self._hold(tenant, weight := self.weight(answer, path))
                held.callback(self._hold, tenant, -weight)
                return answer
            if (failure := answer).reason != self.too_large:
                break
        raise failure.error()

    async def _ask(self, order: object) -> Decoded | Failure:
        async with await self.forks().start(self.target) as child:
            child.channel.send(order)
            if (answer := await child.channel.receive(tuple[self.answer | None, Failure | None])) is None:  # type: ignore[name-defined]
                raise self.unreadable(f"its decoder {describe_exit(await child.wait())}")
        result: Decoded | Failure = answer[0] or answer[1]
        return result

    def _new_lanes(self) -> dict[int, asyncio.Semaphore]:
        return {self.small: asyncio.Semaphore(min(os.cpu_count() or 1, 16)), self.largest: asyncio.Semaphore(2)}

    def _is_full(self, tenant: str) -> bool:
        """What others have filled still takes a tenant up to an equal share."""
        held = self._held
        return held.total() >= self.most_held and held[tenant] * len({tenant, *+held}) >= self.most_held

    def _hold(self, tenant: str, weight: int) -> None:
        self._held[tenant] += weight


@functools.cache
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
