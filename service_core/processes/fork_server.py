"""The program behind `processes.ForkServer`: imports the heavy modules once, then forks on request.

It stays single-threaded and never touches CUDA, so forking is safe. Each child leads a process group, which is
killed when the child ends, when its owner lets go of it, or when the owner dies.
"""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import pkgutil
import selectors
import signal
import socket
import sys
from typing import NoReturn

import msgspec

from service_core.logs import start_logging
from service_core.processes.channel import Channel

log = logging.getLogger("service_core.processes.fork_server")

_PR_SET_PDEATHSIG = 1


class Launch(msgspec.Struct):
    target: str
    environment: dict[str, str]
    log_file: str | None


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies, even by `kill -9`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _Server:
    """Each child has a status socket: its `Launch` comes in, and its pid and later its exit code go out."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._statuses: dict[int, socket.socket] = {}
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._selector.register(self._signals, selectors.EVENT_READ)

    def run(self) -> None:
        try:
            while True:
                self._handle(self._selector.select()[0][0])
        except (EOFError, ConnectionError):
            for pid in self._statuses:
                _kill(pid)

    def _handle(self, key: selectors.SelectorKey) -> None:
        if key.fileobj is self._control:
            _, descriptors, _, _ = socket.recv_fds(self._control, 1, 2)
            if not descriptors:
                raise EOFError
            self._fork(*(socket.socket(fileno=descriptor) for descriptor in descriptors))
        elif key.fileobj is self._signals:
            self._signals.recv(4096)
            self._reap()
        else:
            self._selector.unregister(key.fileobj)
            _kill(key.data)

    def _fork(self, status: socket.socket, connection: socket.socket) -> None:
        launch = Channel(status).receive(Launch)
        try:
            pid = os.fork()
        except OSError as error:  # Ending here would take every running child along.
            log.error("Cannot start %s: %s", launch.target, error)
            status.close()
            connection.close()
            return
        if pid == 0:
            signal.set_wakeup_fd(-1)
            for inherited in (status, self._control, self._signals, self._signal_writer, *self._statuses.values()):
                inherited.close()
            _be_child(launch, connection)
        connection.close()
        self._statuses[pid] = status
        self._selector.register(status, selectors.EVENT_READ, pid)
        _report(status, pid)

    def _reap(self) -> None:
        while self._statuses and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, outcome = ended
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            with self._statuses.pop(pid) as status:
                with contextlib.suppress(KeyError):
                    self._selector.unregister(status)
                _report(status, os.waitstatus_to_exitcode(outcome))


def _report(status: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        Channel(status).send(number)


def _kill(pid: int) -> None:
    # A new child may not lead its group yet.
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def _be_child(launch: Launch, connection: socket.socket) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        die_with_parent()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        connection.set_inheritable(False)
        os.environ.update(launch.environment)
        if launch.log_file:
            output = os.open(launch.log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            os.dup2(output, 1)
            os.dup2(output, 2)
        pkgutil.resolve_name(launch.target)(Channel(connection))
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        log.exception("%s failed", launch.target)
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def _main(descriptor: str, *modules: str) -> None:
    start_logging()
    gc.disable()
    for module in modules:
        try:
            if ":" in module:
                pkgutil.resolve_name(module)()
            else:
                importlib.import_module(module)
        except Exception as error:  # The child that needs the module will report this to its caller.
            log.warning("Cannot preload %s: %s", module, error)
    # Collections then skip these objects, and leave their pages shared.
    gc.freeze()
    gc.enable()
    _Server(socket.socket(fileno=int(descriptor))).run()
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
