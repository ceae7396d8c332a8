"""Child processes that start in milliseconds, with torch already imported, and never outlive their parent."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import msgspec

from enginehouse.interpreter import module_command
from service_core.errors import Unavailable
from service_core.processes.channel import LENGTH, frame
from service_core.processes.fork_server import Launch

_BUFFER_BYTES = 1 << 22


class AsyncChannel:
    """The event loop's end of a `Channel`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, connection: socket.socket) -> "AsyncChannel":
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=_BUFFER_BYTES))

    def send(self, message: object) -> None:
        """Never blocks. A message to a process that has gone is dropped."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self, kind: Any) -> Any:
        """The next message, or None once the other end has closed."""
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return msgspec.msgpack.decode(await self._reader.readexactly(length), type=kind)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def close(self) -> None:
        self._writer.close()


class Child:
    """A forked process. Always end with `stop`, or use it as an async context manager."""

    def __init__(self, pid: int, channel: AsyncChannel, status: AsyncChannel) -> None:
        self.pid = pid
        self.channel = channel
        self._ended = asyncio.ensure_future(self._exit_code(status))

    async def wait(self) -> int:
        """The exit code, or minus the signal's number."""
        return await asyncio.shield(self._ended)

    def kill(self) -> None:
        """Kill the child and all that it started."""
        if not self._ended.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    async def stop(self) -> int:
        self.kill()
        self.channel.close()
        return await self.wait()

    async def __aenter__(self) -> "Child":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @staticmethod
    async def _exit_code(status: AsyncChannel) -> int:
        with contextlib.closing(status):
            code: int | None = await status.receive(int)
        return -signal.SIGKILL if code is None else code


class ForkServer:
    """Imports `preload` in the background from the moment it is created. Any thread's event loop may use it.

    An entry of the form `module:function` is also called, and finds `data` on standard input.
    """

    def __init__(self, preload: Sequence[str], data: bytes = b"") -> None:
        self._preload = preload
        self._data = data
        self._lock = threading.Lock()
        self._process, self._control = self._spawn()

    async def start(
        self, target: str, environment: Mapping[str, str] | None = None, log_file: Path | None = None
    ) -> Child:
        """Run `module:function`, which takes a `Channel`. Its output goes to `log_file`, or our standard error."""
        status, connection = self._request(Launch(target, dict(environment or {}), str(log_file) if log_file else None))
        with contextlib.ExitStack() as on_failure:
            channels = [
                on_failure.enter_context(contextlib.closing(await AsyncChannel.over(end)))
                for end in (connection, status)
            ]
            if (pid := await channels[1].receive(int)) is None:
                raise Unavailable("PROCESS_START_FAILED", "A child process did not start; see the server's log.")
            on_failure.pop_all()
        return Child(pid, *channels)

    def connect(self, target: str) -> tuple[socket.socket, socket.socket]:
        """As `start`, at once and without an event loop: the child's status socket, and that of its channel.

        Its pid and later its exit code come on the first, and closing that kills it.
        """
        return self._request(Launch(target, {}, None))

    def close(self) -> None:
        """Kill every child."""
        self._control.close()
        try:
            self._process.wait(timeout=0.5)
        except subprocess.TimeoutExpired:  # Still importing.
            self._process.kill()
            self._process.wait()

    def _request(self, launch: Launch) -> tuple[socket.socket, socket.socket]:
        status, their_status = socket.socketpair()
        connection, their_connection = socket.socketpair()
        with self._lock, their_status, their_connection:
            if self._process.poll() is not None:
                self._control.close()
                self._process, self._control = self._spawn()
            status.sendall(frame(launch))
            with contextlib.suppress(ConnectionError):  # The status socket then reads as closed.
                socket.send_fds(self._control, [b"f"], [their_status.fileno(), their_connection.fileno()])
        return status, connection

    def _spawn(self) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        control, theirs = socket.socketpair()
        with theirs, anonymous_file(self._data) as data:
            process = subprocess.Popen(
                [*module_command("service_core.processes.fork_server"), str(theirs.fileno()), *self._preload],
                stdin=data,
                stdout=2,
                pass_fds=[theirs.fileno()],
                # Ctrl-C then reaches only the parent, which drains before it ends its children.
                start_new_session=True,
            )
        return process, control


def anonymous_file(content: bytes) -> IO[bytes]:
    """In memory where the system offers that, so that a full disk does not matter."""
    file = os.fdopen(os.memfd_create("enginehouse"), "r+b") if hasattr(os, "memfd_create") else TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
