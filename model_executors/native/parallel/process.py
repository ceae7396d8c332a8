"""The program of one rank."""

import contextlib
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

import msgspec
import torch

from model_executors.native.executor import NativeExecutor
from model_executors.native.parallel.collectives import DistributedGroup
from model_executors.native.parallel.replay import FollowerChannels, follow
from model_executors.native.placement import Placement
from model_executors.native.rank import Rank
from model_executors.remote import Reply, Start, serve_calls
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.processes.channel import Channel
from service_core.processes.fork_server import die_with_parent
from service_core.processes.gc_tuning import relax_garbage_collection

log = logging.getLogger(__name__)


class Role(msgspec.Struct):
    """The last two fields are descriptors that the process has inherited."""

    start: Start
    placement: Placement
    rank: int
    parent_pid: int
    rendezvous: int
    # The leader's go to each follower, and a follower's one to the leader.
    links: list[int]


def main(descriptor: int) -> NoReturn:
    try:
        die_with_parent()
        # Ctrl-C in a terminal is the parent's to act on.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        parent = Channel(socket.socket(fileno=descriptor))
        role: Role = parent.receive(Role)
        if os.getppid() == role.parent_pid:
            _play(role, parent)
    finally:
        # An orderly exit would wait for the other ranks.
        os._exit(1)


def _play(role: Role, parent: Channel) -> None:
    links = [Channel(socket.socket(fileno=link)) for link in role.links]
    try:
        _run(role, parent, links)
    except Exception as error:
        if not isinstance(error, ServiceError):
            log.exception("Rank %d failed", role.rank)
        parent.send(Reply(failure=Failure.of(error)))
    # Leaving would make the other ranks fail too, and hide the cause. The parent ends them all.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            parent.receive(msgspec.Raw)


def _run(role: Role, parent: Channel, links: list[Channel]) -> None:
    folder, limits, options = Path(role.start.folder), role.start.limits, role.start.options
    group = DistributedGroup(role.rank, role.placement, f"/proc/self/fd/{role.rendezvous}")
    torch.set_num_threads(max(1, torch.get_num_threads() // group.size))
    rank = Rank(folder, limits, options, role.placement, group, FollowerChannels(links) if group.leads else None)
    if group.leads:
        serve_calls(NativeExecutor(folder, rank, options), parent)
    else:
        relax_garbage_collection()
        follow(rank, links[0])


if __name__ == "__main__":
    main(int(sys.argv[1]))
