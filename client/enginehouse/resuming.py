"""Long calls that go on after a broken connection."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from enginehouse.encoding import fill
from enginehouse.endpoint import METHODS, Attempts, Endpoint
from enginehouse.errors import Error
from enginehouse.files import CHUNK_BYTES, Progress, Upload
from enginehouse.transports import Transport
from enginehouse.v1.common_pb2 import FileChunk, ResumableUpload

RESUME_SECONDS = 60
# Only the replica that has part of an upload can resume it. It gets this long before the next one gets it all.
_REPLICA_SECONDS = 10
_PAUSE_SECONDS = 0.5

# Gives the messages of one call. Without a `ResumableUpload`, the server keeps nothing.
Messages = Callable[[ResumableUpload | None, Iterator[FileChunk]], Any]


class Patience:
    """Lasts for some seconds from the first failure after the last progress."""

    def __init__(self, transport: Transport, seconds: float | None = None) -> None:
        self._transport = transport
        self._seconds = seconds or RESUME_SECONDS
        self._reached = 0
        self._give_up = 0.0

    def note(self, reached: int) -> None:
        if reached > self._reached:
            self._reached, self._give_up = reached, 0.0

    async def pause(self) -> bool:
        """False once it has run out."""
        self._give_up = self._give_up or time.monotonic() + self._seconds
        if time.monotonic() > self._give_up:
            return False
        await self._transport.sleep(_PAUSE_SECONDS)
        return True


async def send_upload(
    endpoint: Endpoint, method: str, query: str, upload: Upload, messages: Messages, progress: Progress | None
) -> Any:
    """`query` is the method that says how much of it the server has."""
    if upload.size <= CHUNK_BYTES:
        return await endpoint.send(method, lambda: messages(None, upload.chunks(progress)))
    transport, attempts = endpoint.transport, Attempts(endpoint)
    resumable = await transport.offload(upload.resumable)
    patience: Patience | None = None
    afresh = False

    def note(done: int, total: int) -> None:
        if patience:
            patience.note(done)
        if progress:
            progress(done, total)

    while True:
        try:
            received = 0 if afresh else await _received(endpoint, attempts.address, query, resumable.id)
            patience = patience or Patience(transport, _REPLICA_SECONDS if endpoint.addresses[1:] else None)
            chunks = upload.chunks(note, await transport.offload(upload.openings, received or 0))
            sent = messages(None if received is None else resumable, chunks)
            return await transport.wait(endpoint.start(attempts.address, method, sent))
        except grpc.RpcError as failure:
            error = Error.from_call(failure, endpoint.describe(attempts.address))
            afresh = error.reason == "UPLOAD_OUT_OF_STEP"
            broken = afresh or error.is_connection_failure or error.reason == "UPLOAD_STALLED"
            if not (broken and patience and await patience.pause()):
                patience = None
                await attempts.advance(failure)


async def _received(endpoint: Endpoint, address: str, query: str, upload_id: str) -> int | None:
    """None from a server that resumes nothing."""
    request = fill(GetMessageClass(METHODS[query].input_type)(), {"id": upload_id})
    try:
        return int((await endpoint.transport.wait(endpoint.start(address, query, request))).received)
    except grpc.RpcError as failure:
        if failure.code() is not grpc.StatusCode.UNIMPLEMENTED:
            raise
        return None
