"""An engine of several ranks runs under `mpirun`, a process for each GPU. Only the leader takes requests."""

import contextlib
import os
import select
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from enginehouse.interpreter import module_command
from model_executors.protocol import Capabilities, Executor
from model_executors.remote import RemoteExecutor, Reply, Start, rank_lost, read_reply
from model_formats.trtllm.engine_config import read_engines
from service_core.options.build import Limits
from service_core.options.load import LoadOptions
from service_core.processes.channel import Channel

_EXIT_SECONDS = 60
_RANK_NAME = "A TensorRT-LLM rank"


def open_ranks(folder: Path, limits: Limits, options: LoadOptions) -> Executor:
    if (ranks := read_engines(folder / "engine").ranks) > 1:
        return RankGroup(ranks, Start(str(folder.absolute()), limits, options))
    from model_executors.trtllm.executor import TrtllmExecutor

    return TrtllmExecutor(folder, limits, options)


class RankGroup(RemoteExecutor):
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
            connection = self._readable([listener])[0].accept()[0]
            self._connections.append(connection)
            channels[connection] = Channel(connection)
        # Only now, since a rank that refuses it has mpirun end those that are still starting.
        for channel in channels.values():
            with contextlib.suppress(ConnectionError):
                channel.send(start)
        return channels

    def _await_leader(self, channels: dict[socket.socket, Channel]) -> tuple[Channel, Capabilities]:
        """The first word is the leader's capabilities, or any rank's failure."""
        ready = self._readable(list(channels))
        # One that was ended says nothing, and the one that failed says why.
        for channel in (channels[connection] for connection in ready):
            with contextlib.suppress(EOFError, ConnectionError):
                reply: Reply = channel.receive(Reply)
                if reply.failure:
                    raise reply.failure.error()
                if reply.capabilities and len(ready) == 1:
                    return channel, reply.capabilities
        raise rank_lost(_RANK_NAME)

    def _readable(self, sockets: list[socket.socket]) -> list[socket.socket]:
        while True:
            ended = self._mpirun.poll() is not None
            if ready := select.select(sockets, [], [], 0.2)[0]:
                return ready
            if ended:
                raise rank_lost(_RANK_NAME)

    def _reply(self) -> Reply:
        return read_reply(self._leader, _RANK_NAME)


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
        [*command, *module_command("model_executors.trtllm.rank"), address],
        stdin=subprocess.DEVNULL,
        stdout=2,
        env={name: value for name, value in os.environ.items() if not name.startswith(inherited)},
    )
