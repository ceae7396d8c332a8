"""Work on an adapter's tensors, which runs in a child process so that the front needs no torch and never stalls."""

import asyncio
import os

import msgspec

from model_executors.protocol import TensorFile
from model_formats.spec.stack import ModelSpec
from model_formats.text.framing import Framing
from service_core.errors import ResourceExhausted
from service_core.failure import Failure
from service_core.options.adapters import Kind
from service_core.processes.children import ForkServer, describe_exit

CHILD_MODULE = "runtime_service.adapters.child"
_TIMEOUT_SECONDS = 1800


class Import(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Write the stored form of a user's files."""

    kind: Kind
    source: str
    task: str
    spec: ModelSpec
    output: str
    tower: bool = False
    framing: Framing | None = None
    # The base weights, with which to compare whole tensors.
    checkpoint: str | None = None


class Bind(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Write the bound form of a stored adapter."""

    stored: TensorFile
    checkpoint: str
    output: str


class Outcome(msgspec.Struct, frozen=True):
    failure: Failure | None = None


class Children:
    def __init__(self, forks: ForkServer) -> None:
        self._forks = forks
        self._turns = asyncio.Semaphore(max(2, (os.cpu_count() or 1) // 2))

    async def run(self, task: Import | Bind) -> None:
        async with self._turns, await self._forks.start(f"{CHILD_MODULE}:run") as child:
            child.channel.send(task)
            try:
                outcome = await asyncio.wait_for(child.channel.receive(Outcome), _TIMEOUT_SECONDS)
            except asyncio.TimeoutError:
                raise _failed(f"took more than {_TIMEOUT_SECONDS} s") from None
            if outcome is None:
                raise _failed(describe_exit(await child.wait()))
        if outcome.failure:
            raise outcome.failure.error()


def _failed(how: str) -> ResourceExhausted:
    return ResourceExhausted("ADAPTER_READ_FAILED", f"The process that was reading the adapter {how}.")
