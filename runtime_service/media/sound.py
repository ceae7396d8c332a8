"""A recording becomes a spectrogram in a process of its own, so that a bad file costs only its own request."""

import asyncio
import collections
import contextlib
import functools
import os
import uuid
from pathlib import Path

import msgspec

from model_executors.protocol import Rows
from model_formats.speech import FRAMES_PER_SECOND
from service_core.errors import InvalidArgument, ResourceExhausted
from service_core.failure import Failure
from service_core.processes.children import ForkServer, describe_exit
from service_core.rpc.caller import present_tenant

MAX_SECONDS = 3600
MAX_CPU_SECONDS = 120
MAX_MEMORY_BYTES = 2 << 30
# Of all unfinished requests. A small file can hold an hour, whose spectrogram takes up to 184 MB of disk.
MAX_HELD_SECONDS = 24 * 3600
_CHILD = "runtime_service.media.sound_child"
# Every recording is first tried as a short one, so that no short one waits for the whole of a long one.
_SHORT_SECONDS = 120


class Order(msgspec.Struct, frozen=True):
    data: bytes
    path: str
    mel_bins: int
    least_frames: int
    most_seconds: float


class Sound(msgspec.Struct, frozen=True):
    spectrogram: Rows
    samples: int


class Sounds:
    def __init__(self) -> None:
        self._lanes = _lanes()
        # A tenant first waits in lanes of its own, so that few of its recordings are ahead of another's.
        self._own_lanes: dict[str, dict[int, asyncio.Semaphore]] = collections.defaultdict(_lanes)
        self._held_frames: collections.Counter[str] = collections.Counter()

    async def read(
        self, data: bytes, mel_bins: int, least_frames: int, folder: Path, held: contextlib.ExitStack
    ) -> Sound:
        """The file goes when `held` closes."""
        path = folder / f"{uuid.uuid4().hex}.safetensors"
        held.callback(path.unlink, missing_ok=True)
        tenant = present_tenant()
        for seconds, places in self._lanes.items():
            async with self._own_lanes[tenant][seconds], places:
                if self._is_full(tenant):
                    message = f"Unfinished requests hold {MAX_HELD_SECONDS // 3600} hours of audio. Try again later."
                    raise ResourceExhausted("QUEUE_FULL", message).retry_in(1)
                answer = await _ask(Order(data, str(path), mel_bins, least_frames, seconds))
            if isinstance(answer, Sound):
                self._hold(tenant, answer.spectrogram.count)
                held.callback(self._hold, tenant, -answer.spectrogram.count)
                return answer
            if (failure := answer).reason != "AUDIO_TOO_LONG":
                break
        raise failure.error()

    def _is_full(self, tenant: str) -> bool:
        """What others have filled still takes a tenant up to an equal share."""
        held, most = self._held_frames, MAX_HELD_SECONDS * FRAMES_PER_SECOND
        return held.total() >= most and held[tenant] * len({tenant, *+held}) >= most

    def _hold(self, tenant: str, frames: int) -> None:
        self._held_frames[tenant] += frames


def _lanes() -> dict[int, asyncio.Semaphore]:
    return {_SHORT_SECONDS: asyncio.Semaphore(min(os.cpu_count() or 1, 16)), MAX_SECONDS: asyncio.Semaphore(2)}


def unreadable(cause: str) -> InvalidArgument:
    return InvalidArgument("INVALID_AUDIO", f"audio is no whole WAV, FLAC, MP3, Ogg, M4A or WebM file: {cause}.")


def too_costly() -> InvalidArgument:
    limits = f"{MAX_CPU_SECONDS} s of CPU or {MAX_MEMORY_BYTES >> 30} GiB"
    return InvalidArgument("LIMIT_EXCEEDED", f"Decoding audio takes over {limits}. Send it in parts.")


@functools.cache
def _forks() -> ForkServer:
    return ForkServer([_CHILD])


async def _ask(order: Order) -> Sound | Failure:
    async with await _forks().start(f"{_CHILD}:serve") as child:
        child.channel.send(order)
        if (answer := await child.channel.receive(tuple[Sound | None, Failure | None])) is None:
            raise unreadable(f"its decoder {describe_exit(await child.wait())}")
    result: Sound | Failure = answer[0] or answer[1]
    return result
