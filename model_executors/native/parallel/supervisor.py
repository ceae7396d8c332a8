"""Starts a process for each rank, and watches them all while it waits for the leader.

It takes no part in collectives, so it sees a rank end even while the others are stuck in one.
"""

import contextlib
import functools
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from enginehouse.interpreter import module_command
from model_executors.native.parallel import process
from model_executors.native.placement import Placement
from model_executors.remote import RemoteExecutor, Reply, Start, rank_lost, read_reply
from service_core.errors import ServiceError, Unimplemented
from service_core.processes.channel import Channel

_DEATH_MILLISECONDS = 1000


class ParallelExecutor(RemoteExecutor):
    def __init__(self, start: Start, placement: Placement) -> None:
        if sys.platform != "linux":
            raise Unimplemented("OPTION_UNSUPPORTED", "ranks: more than one needs Linux.")
        self._channels: list[Channel] = []
        self._watch = select.poll()
        # By the descriptor of each one's channel.
        self._ranks: dict[int, int] = {}
        with contextlib.ExitStack() as self._ending:
            self._launch(start, placement)
            self._leader = self._channels[0]
            capabilities = self._reply().capabilities
            assert capabilities is not None
            self.capabilities = capabilities
            self._ending = self._ending.pop_all()

    def close(self) -> None:
        """Ranks hold nothing that lasts, so they are killed."""
        self._ending.close()

    def _launch(self, start: Start, placement: Placement) -> None:
        with contextlib.ExitStack() as handed_over:
            # A file without a name: no other user can open it, and no crash leaves it behind.
            rendezvous = handed_over.enter_context(tempfile.TemporaryFile()).fileno()
            pairs = [[handed_over.enter_context(end) for end in socket.socketpair()] for _ in placement.devices[1:]]
            links = [[ours.fileno() for ours, _ in pairs], *([theirs.fileno()] for _, theirs in pairs)]
            for rank, own_links in enumerate(links):
                ours, theirs = socket.socketpair()
                self._channels.append(Channel(self._ending.enter_context(ours)))
                self._ranks[ours.fileno()] = rank
                self._watch.register(ours, select.POLLIN)
                with theirs:
                    self._ending.callback(_start_process(theirs.fileno(), [rendezvous, *own_links]))
                self._channels[rank].send(process.Role(start, placement, rank, os.getpid(), rendezvous, own_links))

    def _reply(self) -> Reply:
        """A follower speaks only to say that it has failed. A rank's death is the cause of any other failure."""
        ready = [(bool(events & select.POLLHUP), self._ranks[descriptor]) for descriptor, events in self._watch.poll()]
        _, rank = max(ready)
        try:
            return read_reply(self._channels[rank], f"Rank {rank}")
        except ServiceError:
            if (dead := self._await_death()) not in (None, rank):
                raise rank_lost(f"Rank {dead}") from None
            raise

    def _await_death(self) -> int | None:
        """A dying process closes its sockets one by one, so another rank may notice before we do."""
        hang_ups = select.poll()
        for descriptor in self._ranks:
            hang_ups.register(descriptor, select.POLLHUP)
        return next((self._ranks[descriptor] for descriptor, _ in hang_ups.poll(_DEATH_MILLISECONDS)), None)


def _start_process(control: int, inherited: Sequence[int]) -> Callable[[], None]:
    """Returns what ends it. A fork saves importing torch, but is safe only before any thread, CUDA's included."""
    if len(list(Path("/proc/self/task").iterdir())) == 1:
        if (pid := os.fork()) == 0:
            process.main(control)
        return functools.partial(_kill, pid, functools.partial(os.waitpid, pid, 0))
    command = [*module_command(process.__name__), str(control)]
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[control, *inherited])
    return functools.partial(_kill, child.pid, child.wait)


def _kill(pid: int, wait: Callable[[], object]) -> None:
    os.kill(pid, signal.SIGKILL)
    wait()
