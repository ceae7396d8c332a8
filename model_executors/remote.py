"""An executor of several ranks runs in processes of their own. Only the leading rank takes requests."""

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence

import msgspec

from model_executors.commands import Command, Outcome
from model_executors.protocol import Capabilities, Executor, Output, Request, Stats
from service_core.errors import Unavailable
from service_core.failure import Failure
from service_core.options.build import Limits
from service_core.options.load import LoadOptions
from service_core.processes.channel import Channel
from service_core.processes.gc_tuning import relax_garbage_collection


class Start(msgspec.Struct):
    folder: str
    limits: Limits
    options: LoadOptions


class Call(msgspec.Struct, omit_defaults=True):
    """The leader submits, then cancels, and replies only to a poll, a command or a call for statistics."""

    submit: Sequence[Request] = ()
    # Where the caller keeps temporary files, and so expects those of logits.
    scratch: str | None = None
    cancel: tuple[int, int | None] | None = None
    poll: float | None = None
    command: Command | None = None
    stats: bool = False


class Reply(msgspec.Struct, omit_defaults=True):
    capabilities: Capabilities | None = None
    outputs: list[Output] = []
    outcome: Outcome = Outcome()
    stats: Stats = Stats()
    failure: Failure | None = None


class RemoteExecutor(ABC):
    """The caller's end. A subclass starts and ends the ranks."""

    capabilities: Capabilities
    _leader: Channel

    def submit(self, requests: Sequence[Request]) -> None:
        self._send(Call(submit=requests, scratch=tempfile.gettempdir()))

    def cancel(self, request_id: int, index: int | None = None) -> None:
        self._send(Call(cancel=(request_id, index)))

    def poll(self, timeout: float) -> list[Output]:
        self._send(Call(poll=timeout))
        return self._reply().outputs

    def perform(self, command: Command) -> Outcome:
        self._send(Call(command=command))
        return self._reply().outcome

    def stats(self) -> Stats:
        self._send(Call(stats=True))
        return self._reply().stats

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _reply(self) -> Reply: ...

    def _send(self, call: Call) -> None:
        # If the leader has gone, its last words are still to be read.
        with contextlib.suppress(ConnectionError):
            self._leader.send(call)


def read_reply(channel: Channel, rank_name: str) -> Reply:
    """Raises the rank's failure, if that is what it sent."""
    try:
        reply: Reply = channel.receive(Reply)
    except (EOFError, ConnectionError):
        raise rank_lost(rank_name) from None
    if reply.failure:
        raise reply.failure.error()
    return reply


def rank_lost(rank_name: str) -> Unavailable:
    return Unavailable("RANK_FAILED", f"{rank_name} has ended; the server's log has its output.")


def serve_calls(executor: Executor, channel: Channel) -> None:
    """The leader's end. Returns once the caller has hung up."""
    relax_garbage_collection()
    channel.send(Reply(capabilities=executor.capabilities))
    while True:
        try:
            call: Call = channel.receive(Call)
        except (EOFError, ConnectionError):
            return
        if call.submit:
            tempfile.tempdir = call.scratch
            executor.submit(call.submit)
        if call.cancel:
            executor.cancel(*call.cancel)
        if call.poll is not None:
            channel.send(Reply(outputs=executor.poll(call.poll)))
        if call.command is not None:
            channel.send(Reply(outcome=executor.perform(call.command)))
        if call.stats:
            channel.send(Reply(stats=executor.stats()))
