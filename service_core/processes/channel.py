"""Structs over a stream socket, each as MessagePack behind its length."""

import select
import socket
import struct
import threading
from typing import Any

import msgspec

LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 18


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


class Channel:
    """The blocking end. Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._buffer = bytearray()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending:
            self._connection.sendall(data)

    def receive(self, kind: Any, timeout: float | None = None) -> Any:
        """The next message; None if the other end stays silent for `timeout` seconds; EOFError once it closes."""
        while (body := self._take()) is None:
            if not self._readable.poll(None if timeout is None else timeout * 1000):
                return None
            if not (data := self._connection.recv(_READ_BYTES)):
                raise EOFError("The other process has gone.")
            self._buffer += data
        return msgspec.msgpack.decode(body, type=kind)

    def send_descriptor(self, descriptor: int) -> None:
        """Share an open file. This must come before any message."""
        socket.send_fds(self._connection, [b"f"], [descriptor])

    def receive_descriptor(self) -> int:
        if not (descriptors := socket.recv_fds(self._connection, 1, 1)[1]):
            raise EOFError("The other process has gone.")
        return descriptors[0]

    def _take(self) -> bytearray | None:
        if len(self._buffer) < LENGTH.size:
            return None
        end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
        if len(self._buffer) < end:
            return None
        body = self._buffer[LENGTH.size : end]
        del self._buffer[:end]
        return body
