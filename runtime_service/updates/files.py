"""An update is one safetensors file, which the worker maps. It comes as shared memory, or in pieces."""

import asyncio
import fcntl
import os
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path

from enginehouse.shared_memory import NAME_PREFIX, seals
from service_core.errors import FailedPrecondition, InvalidArgument, Unavailable
from service_core.rpc.incoming import STALL_SECONDS
from service_core.store.files import disk_errors

_SECRET = re.compile(r"[0-9a-f]{32}")


def holds_shared(pid: int, descriptor: int, secret: str) -> bool:
    """Whether that process has the shared memory open. A caller closes it before its call returns, however it ends."""
    try:
        return Path(f"/proc/{pid}/fd/{descriptor}").readlink() == Path(f"/memfd:{NAME_PREFIX}{secret} (deleted)")
    except OSError:
        return False


def open_shared(pid: int, descriptor: int, secret: str, size: int, held: ExitStack) -> Path:
    """The secret in the file's name proves that it is the caller's own, so no caller can have another file read."""
    if not _SECRET.fullmatch(secret):
        raise InvalidArgument("INVALID_FIELD", "secret must be 32 hexadecimal digits, in lower case.")
    try:
        if holds_shared(pid, descriptor, secret):
            own = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            held.callback(os.close, own)
            # Sealed, it can neither change between staging and the commit nor shrink under the worker.
            if holds_shared(os.getpid(), own, secret) and fcntl.fcntl(own, fcntl.F_GET_SEALS) & seals() == seals():
                if os.fstat(own).st_size != size:
                    raise InvalidArgument("INVALID_UPLOAD", f"The shared memory does not have {size} bytes.")
                return Path(f"/proc/{os.getpid()}/fd/{own}")
    except OSError:
        pass
    # The same words for every cause, which tell nothing of this machine's processes.
    raise FailedPrecondition(
        "SHARING_UNAVAILABLE", "This server can read no sealed shared memory of that name there. Send it in pieces."
    )


async def receive_pieces(pieces: AsyncIterator[bytes], size: int, folder: Path, held: ExitStack) -> Path:
    with disk_errors(folder):
        file = held.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix="update-"))  # noqa: SIM115
        try:
            while (piece := await asyncio.wait_for(anext(pieces, None), STALL_SECONDS)) is not None:
                if file.tell() + len(piece) > size:
                    raise InvalidArgument("INVALID_UPLOAD", f"More than the {size} bytes of the header have come.")
                await asyncio.to_thread(file.write, piece)
        except asyncio.TimeoutError:
            raise Unavailable("UPLOAD_STALLED", f"No piece has come for {STALL_SECONDS} s.") from None
        file.flush()
    # A broken stream can look like one that has ended.
    if file.tell() != size:
        raise InvalidArgument("UPLOAD_INCOMPLETE", f"{file.tell()} bytes came, of an update of {size}.")
    return Path(file.name)
