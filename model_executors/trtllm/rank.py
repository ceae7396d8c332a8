"""The program that `mpirun` starts for each rank."""

import contextlib
import os
import select
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from model_executors.remote import Reply, Start, serve_calls
from model_executors.trtllm.executor import TrtllmExecutor
from service_core.failure import Failure
from service_core.processes.channel import Channel
from service_core.processes.fork_server import die_with_parent

_SHUTDOWN_SECONDS = 30


def main(address: str) -> None:
    die_with_parent()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    channel = Channel(connection)
    start: Start = channel.receive(Start)
    threading.Thread(target=_exit_after_hangup, args=[connection], daemon=True).start()
    try:
        executor = TrtllmExecutor(Path(start.folder), start.limits, start.options)
        if executor.is_leader:
            with contextlib.suppress(ConnectionError):
                serve_calls(executor, channel)
        executor.close()
    except Exception as error:
        traceback.print_exc()
        with contextlib.suppress(OSError):
            channel.send(Reply(failure=Failure.of(error)))
        # An orderly exit would wait in MPI for the other ranks. This one has mpirun end them.
        os._exit(1)


def _exit_after_hangup(connection: socket.socket) -> None:
    """A rank that waits in a collective for a lost neighbour would hold its GPU for ever."""
    hangup = select.poll()
    hangup.register(connection, select.POLLHUP)
    hangup.poll()
    time.sleep(_SHUTDOWN_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
