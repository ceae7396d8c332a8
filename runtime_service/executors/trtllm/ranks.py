"""An engine of several ranks runs under `mpirun`, a process for each GPU. Only the leader takes requests."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from runtime_service.executors.protocol import Capabilities, Executor, Output, Request, Stats
from service_core.build_options import Limits
from service_core.channel import Channel
from service_core.engine_config import read_engines
from service_core.errors import Unavailable
from service_core.failure import Failure
from service_core.load_options import LoadOptions

_EXIT_SECONDS = 60


class Start(msgspec.Struct):
    folder: str
    limits: Limits
    options: LoadOptions


class Call(msgspec.Struct, omit_defaults=True):
    """The leader submits, then cancels, and replies only to a poll or a call for statistics."""

    submit: Sequence[Request] = ()
    cancel: tuple[int, int | None] | None = None
    poll: float | None = None
    stats: bool = False


class Reply(msgspec.Struct, omit_defaults=True):
    capabilities: Capabilities | None = None
    outputs: list[Output] = []
    stats: Stats = Stats()
    failure: Failure | None = None


def open_ranks(folder: Path, limits: Limits, options: LoadOptions) -> Executor:
    if (ranks := read_engines(folder / "engine").ranks) > 1:
        return RankGroup(ranks, Start(str(folder.absolute()), limits, options))
    from runtime_service.executors.trtllm.executor import TrtllmExecutor

    return TrtllmExecutor(folder, limits, options)


class RankGroup:
    """Every rank holds a connection to this process, so all of them end when it does."""

    def __init__(self, ranks: int, start: Start) -> None:
        self._connections: list[socket.socket] = []
        with _private_address() as address, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(ranks)
            self._mpirun = _launch(ranks, address)
            try:
                self._leader, self.capabilities = self._await_leader(self._connect(listener, ranks, start))
            except BaseException:
                self._mpirun.terminate()
                self.close()
                raise

    def submit(self, requests: Sequence[Request]) -> None:
        self._send(Call(submit=requests))

    def cancel(self, request_id: int, index: int | None = None) -> None:
        self._send(Call(cancel=(request_id, index)))

    def poll(self, timeout: float) -> list[Output]:
        self._send(Call(poll=timeout))
        return self._receive(self._leader).outputs

    def stats(self) -> Stats:
        self._send(Call(stats=True))
        return self._receive(self._leader).stats

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        try:
            self._mpirun.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._mpirun.kill()
            self._mpirun.wait()

    def _connect(self, listener: socket.socket, ranks: int, start: Start) -> dict[socket.socket, Channel]:
        channels: dict[socket.socket, Channel] = {}
        while len(channels) < ranks:
            connection = self._readable([listener]).accept()[0]
            self._connections.append(connection)
            channels[connection] = Channel(connection)
            channels[connection].send(start)
        return channels

    def _await_leader(self, channels: dict[socket.socket, Channel]) -> tuple[Channel, Capabilities]:
        """The first word is the leader's capabilities, or any rank's failure."""
        channel = channels[self._readable(list(channels))]
        capabilities = self._receive(channel).capabilities
        if capabilities is None:
            raise self._lost()
        return channel, capabilities

    def _readable(self, sockets: list[socket.socket]) -> socket.socket:
        while not (ready := select.select(sockets, [], [], 0.2)[0]):
            if self._mpirun.poll() is not None:
                raise self._lost()
        return ready[0]

    def _send(self, call: Call) -> None:
        # If the leader has gone, its last words are still to be read.
        with contextlib.suppress(ConnectionError):
            self._leader.send(call)

    def _receive(self, channel: Channel) -> Reply:
        try:
            reply: Reply = channel.receive(Reply)
        except (EOFError, ConnectionError):
            raise self._lost() from None
        if reply.failure:
            raise reply.failure.error()
        return reply

    def _lost(self) -> Unavailable:
        return Unavailable("RANK_FAILED", "A TensorRT-LLM rank has ended; the server's log has its output.")


@contextlib.contextmanager
def _private_address() -> Iterator[str]:
    """In a folder that other users cannot enter, by a path that is short enough for a socket wherever TMPDIR is."""
    with tempfile.TemporaryDirectory() as folder:
        descriptor = os.open(folder, os.O_DIRECTORY)
        try:
            yield f"/proc/{os.getpid()}/fd/{descriptor}/ranks"
        finally:
            os.close(descriptor)


def _launch(ranks: int, address: str) -> "subprocess.Popen[Any]":
    # Open MPI binds a rank to one core by default, and the executor has several busy threads.
    command = ["mpirun", "-n", str(ranks), "--oversubscribe", "--bind-to", "none"]
    command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    # A process that has initialised MPI leaves these behind, and mpirun then takes itself for one of its ranks.
    inherited = ("OMPI_COMM_", "OMPI_MCA_ess", "OMPI_MCA_orte", "OMPI_MCA_pmix", "OMPI_UNIVERSE", "PMIX_")
    return subprocess.Popen(
        [*command, sys.executable, "-m", "runtime_service.executors.trtllm.rank", address],
        stdin=subprocess.DEVNULL,
        stdout=2,
        env={name: value for name, value in os.environ.items() if not name.startswith(inherited)},
    )
