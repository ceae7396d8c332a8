"""The worker process: drives one executor until the front closes the channel."""

import contextlib
import logging
import tempfile
import time
from collections import deque
from pathlib import Path

import msgspec

from model_executors.commands import CheckLoad, Command, Outcome
from model_executors.load_check import check_again, open_checked
from model_executors.probes import complete
from model_executors.protocol import Details, Executor, Output, Request
from runtime_service.worker.messages import Commands, Failed, Load, Loaded, StepOutputs
from service_core.errors import FailedPrecondition, InvalidArgument, ResourceExhausted, ServiceError
from service_core.failure import Failure
from service_core.logs import load_phase
from service_core.processes.channel import Channel
from service_core.processes.gc_tuning import relax_garbage_collection

log = logging.getLogger(__name__)

# An executor with nothing to run waits this long at most, which bounds the delay to a new request.
_POLL_SECONDS = 0.001
_STATS_SECONDS = 0.25


def serve(channel: Channel) -> None:
    try:
        load: Load = channel.receive(Load)
        executor, checked = open_checked(load.backend, Path(load.folder), load.limits, load.options, load.sample)
        # Only now, since loading may open sockets there, whose paths must be short.
        tempfile.tempdir = load.scratch
        if load.trial:
            with load_phase("trial"):
                complete(executor, [load.trial])
        relax_garbage_collection()
        channel.send(Loaded(executor.capabilities, executor.stats(), checked))
        _drive(executor, channel, load)
        executor.close()
    except Exception as error:
        if not isinstance(error, ServiceError):
            log.exception("The executor failed")
        with contextlib.suppress(ConnectionError):
            channel.send(Failed(_recognised(Failure.of(error))))


def _drive(executor: Executor, channel: Channel, load: Load) -> None:
    steps, stats_due, inbox = 0, 0.0, _Inbox(executor, channel, load)
    while inbox.take():
        outputs = executor.poll(_POLL_SECONDS if inbox.unfinished else 0)
        inbox.unfinished -= sum(output.final for output in outputs)
        stats, healthy = None, False
        if not inbox.unfinished or time.monotonic() > stats_due:
            stats, stats_due = executor.stats(), time.monotonic() + _STATS_SECONDS
        if stats:
            idle = not (inbox.unfinished or stats.running or stats.waiting)
            healthy = idle or stats.steps != steps or stats.awaited_masks > 0
            steps = stats.steps
        if outputs or healthy:
            with contextlib.suppress(ConnectionError):
                channel.send(StepOutputs(outputs, stats, healthy))


class _Inbox:
    """Passes what the front sends to the executor, in order."""

    def __init__(self, executor: Executor, channel: Channel, load: Load) -> None:
        # Requests that the executor has.
        self.unfinished = 0
        self._executor = executor
        self._channel = channel
        self._load = load
        # A command that waits for them to end, and the messages that came after it.
        self._command: Command | None = None
        self._held: deque[Commands] = deque()

    def take(self) -> bool:
        """Apply all that has come and need not wait. Returns False once the channel is closed."""
        timeout = 0 if self.unfinished or self._command is not None else _STATS_SECONDS
        while True:
            self._advance()
            try:
                commands: Commands | None = self._channel.receive(Commands, timeout)
            except (EOFError, ConnectionError):
                return False
            if commands is None:
                return True
            self._held.append(commands)
            if self._command is not None:
                # They may be what the command waits for.
                self._cancel(commands)
            timeout = 0

    def _advance(self) -> None:
        while self._perform() and self._held:
            commands = self._held.popleft()
            if requests := _read_requests(commands, self._channel):
                self._executor.submit(requests)
                self.unfinished += len(requests)
            self._cancel(commands)
            self._command = commands.command

    def _perform(self) -> bool:
        """Whether no command is left waiting."""
        if (command := self._command) is not None and not (command.needs_idle and self.unfinished):
            self._command, outcome = None, self._outcome(command)
            with contextlib.suppress(ConnectionError):
                self._channel.send(StepOutputs([], self._executor.stats(), True, outcome))
        return self._command is None

    def _outcome(self, command: Command) -> Outcome:
        if not isinstance(command, CheckLoad):
            return self._executor.perform(command)
        backend, options = self._load.backend, self._load.options
        try:
            return Outcome(
                load_check=check_again(self._executor, backend, Path(command.folder), options, command.sample)
            )
        except FailedPrecondition as error:
            return Outcome(failure=Failure.of(error))

    def _cancel(self, commands: Commands) -> None:
        for request_id, index in commands.cancels:
            self._executor.cancel(request_id, index)


def _read_requests(commands: Commands, channel: Channel) -> list[Request]:
    requests = []
    for request_id, encoded in commands.requests:
        try:
            requests.append(msgspec.msgpack.decode(encoded, type=Request))
        except msgspec.ValidationError as error:
            failure = Failure.of(InvalidArgument("INVALID_REQUEST", f"The executor cannot take the request: {error}"))
            with contextlib.suppress(ConnectionError):
                channel.send(StepOutputs([Output(request_id, 0, [], final=True, details=Details(failure=failure))]))
    return requests


def _recognised(failure: Failure) -> Failure:
    """torch, CUDA and TensorRT each have their own type for this, but share the words."""
    text = failure.message
    if failure.code != ServiceError.code or not any(sign in text.lower() for sign in ("out of memory", "memoryerror")):
        return failure
    advice = "The model does not fit in memory. Unload another, or lower memory_fraction."
    return Failure.of(ResourceExhausted("OUT_OF_MEMORY", f"{advice} {text}"))
