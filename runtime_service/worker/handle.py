"""The front's end of a worker: sends it requests, hands out its outputs, and notices when it dies or hangs."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec

from model_executors.commands import Command, Outcome
from model_executors.protocol import Output, Request
from runtime_service.worker.messages import Commands, Failed, Load, Loaded, StepOutputs
from service_core.errors import ServiceError, Unavailable
from service_core.failure import Failure
from service_core.processes.children import Child, ForkServer, describe_exit

log = logging.getLogger(__name__)

_EXIT_SECONDS = 10.0
_TICK_SECONDS = 0.5
# A load shows no progress, and gets this many times as long as a step.
_LOAD_PATIENCE = 10
# When a whole batch ends, the first callers can send their next requests while the others' summaries are made.
_ENDS_IN_A_TURN = 16


class Receiver(Protocol):
    def receive(self, output: Output) -> None: ...

    def fail(self, failure: Failure) -> None: ...


class _Gone:
    """Takes the outputs of a request that has failed in the front."""

    def receive(self, output: Output) -> None:
        if details := output.details:
            for path in filter(None, (details.generation_logits, details.context_logits)):
                with contextlib.suppress(OSError):
                    Path(path).unlink()

    def fail(self, failure: Failure) -> None:
        pass


class Worker:
    def __init__(
        self, child: Child, loaded: Loaded, hang_seconds: float, on_failure: Callable[[Failure], None]
    ) -> None:
        self.capabilities = loaded.capabilities
        self.load_check = loaded.load_check
        self.stats = loaded.stats
        self.pid = child.pid
        # Why it no longer runs.
        self.failure: Failure | None = None
        # Of the update whose weights it holds. Empty while it holds its artifact's.
        self.weights_version = ""
        # Whether it was given an adapter that was derived from its artifact's weights.
        self.has_bound_loras = False
        self.on_failure = on_failure
        self._child = child
        self._receivers: dict[int, Receiver] = {}
        self._loras: dict[int, str] = {}
        self._unsent: Commands | None = None
        self._outcomes: deque[asyncio.Future[Outcome]] = deque()
        self._silent_seconds = 0.0
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch(hang_seconds))]

    @classmethod
    async def start(
        cls, forks: ForkServer, load: Load, hang_seconds: float, on_failure: Callable[[Failure], None]
    ) -> "Worker":
        async with contextlib.AsyncExitStack() as unless_loaded:
            child = await unless_loaded.enter_async_context(await forks.start("runtime_service.worker.loop:serve"))
            child.channel.send(load)
            patience = _LOAD_PATIENCE * hang_seconds
            try:
                answer = await asyncio.wait_for(child.channel.receive(Loaded | Failed), patience)
            except asyncio.TimeoutError:
                raise ServiceError(
                    "LOAD_FAILED",
                    f"The model did not load in {patience:g} seconds. To wait longer, raise --hang-seconds.",
                ) from None
            if answer is None:
                raise ServiceError("LOAD_FAILED", f"While loading, the worker {describe_exit(await child.wait())}.")
            if isinstance(answer, Failed):
                raise answer.failure.error()
            unless_loaded.pop_all()
        return cls(child, answer, hang_seconds, on_failure)

    def submit(self, request: Request, receiver: Receiver) -> None:
        if self.failure:
            raise self.failure.error()
        encoded = msgspec.Raw(msgspec.msgpack.encode(request))
        self._receivers[request.id] = receiver
        if request.lora:
            self._loras[request.id] = request.lora.digest
            self.has_bound_loras |= request.lora.bound
        self._commands().requests.append((request.id, encoded))

    def cancel(self, request_id: int, index: int | None = None) -> None:
        self._commands().cancels.append((request_id, index))

    async def perform(self, command: Command) -> Outcome:
        """Raises its failure. Once this has begun, the command runs even if the caller is cancelled."""
        if self.failure:
            raise self.failure.error()
        self._outcomes.append(answer := asyncio.get_running_loop().create_future())
        self._commands().command = command
        self._send()
        outcome: Outcome = await answer
        if outcome.failure:
            raise outcome.failure.error()
        return outcome

    def requested_loras(self) -> set[str]:
        """The digests that unfinished requests use. Any thread may call this."""
        return set(self._loras.values())

    async def stop(self) -> None:
        """Returns when the process has ended, and so has freed its memory."""
        self._fail(Unavailable("SHUTTING_DOWN", "This server stopped before the request ended. Try again."))
        for task in self._tasks:
            task.cancel()
        self._child.channel.close()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._child.wait(), _EXIT_SECONDS)
        await self._child.stop()

    def _commands(self) -> Commands:
        """All that one turn of the event loop asks for goes as one message."""
        if self._unsent is None:
            self._unsent = Commands()
            asyncio.get_running_loop().call_soon(self._send)
        return self._unsent

    def _send(self) -> None:
        if self._unsent is not None:
            self._child.channel.send(self._unsent)
            self._unsent = None

    def _answer(self, outcome: Outcome) -> None:
        if not (answer := self._outcomes.popleft()).cancelled():
            answer.set_result(outcome)

    async def _listen(self) -> None:
        kind = StepOutputs | Failed
        try:
            while isinstance(message := await self._child.channel.receive(kind), StepOutputs) and not self.failure:
                await self._hand_out(message)
        except Exception as error:
            message = Failed(Failure.of(error))
        if isinstance(message, Failed):
            self._abandon(f"failed ({message.failure.message})")
        self._abandon(describe_exit(await self._child.wait()))

    async def _watch(self, hang_seconds: float) -> None:
        """Counts its own ticks, so that a pause of this process is not blamed on the worker."""
        while self._silent_seconds < hang_seconds:
            await asyncio.sleep(_TICK_SECONDS)
            self._silent_seconds += _TICK_SECONDS
        self._abandon(f"made no progress for {hang_seconds:g} seconds")

    async def _hand_out(self, step: StepOutputs) -> None:
        if step.healthy:
            self._silent_seconds = 0.0
        self.stats = step.stats or self.stats
        receivers, ended = self._receivers, 0
        for output in step.outputs:
            try:
                receivers[output.request_id].receive(output)
            except Exception as error:
                self._give_up(output, error)
            if output.final:
                del receivers[output.request_id]
                self._loras.pop(output.request_id, None)
                if (ended := ended + 1) % _ENDS_IN_A_TURN == 0:
                    await asyncio.sleep(0)
                    if self.failure:
                        return
        if step.outcome is not None:
            self._answer(step.outcome)

    def _give_up(self, output: Output, error: Exception) -> None:
        """The front's trouble with one request's output ends only that request."""
        if not isinstance(error, ServiceError):
            log.exception("An output could not be taken")
        receiver, self._receivers[output.request_id] = self._receivers[output.request_id], _Gone()
        _Gone().receive(output)
        self.cancel(output.request_id)
        receiver.fail(Failure.of(error))

    def _abandon(self, cause: str) -> None:
        """Kill it, fail its requests, and tell its owner."""
        if self.failure is None:
            failure = self._fail(Unavailable("WORKER_FAILED", f"The model's worker {cause}. Try again."))
            self._child.kill()
            self.on_failure(failure)

    def _fail(self, error: ServiceError) -> Failure:
        self.failure = self.failure or Failure.of(error)
        while self._receivers:
            self._receivers.popitem()[1].fail(self.failure)
        while self._outcomes:
            self._answer(Outcome(failure=self.failure))
        return self.failure
