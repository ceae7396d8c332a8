"""A recording becomes a spectrogram."""

import contextlib
import functools
from pathlib import Path

import msgspec

from model_executors.protocol import Rows
from model_formats.speech import FRAMES_PER_SECOND
from runtime_service.media.decoders import Decoders
from service_core.errors import InvalidArgument
from service_core.processes.children import ForkServer

_CHILD = "runtime_service.media.sound_child"


class Order(msgspec.Struct, frozen=True):
    data: bytes
    mel_bins: int
    least_frames: int
    path: str
    most_seconds: float


class Sound(msgspec.Struct, frozen=True):
    spectrogram: Rows
    samples: int


class Sounds(Decoders[Sound]):
    target, answer = f"{_CHILD}:serve", Sound
    library, extra = "av", "speech"
    # In seconds.
    small, largest, too_large = 120, 3600, "AUDIO_TOO_LONG"
    # A small file can hold an hour, whose spectrogram takes up to 184 MB of disk.
    most_held, most_held_text = 24 * 3600 * FRAMES_PER_SECOND, "24 hours of audio"

    async def read(
        self, data: bytes, mel_bins: int, least_frames: int, folder: Path, held: contextlib.ExitStack
    ) -> Sound:
        return await self._decode(functools.partial(Order, data, mel_bins, least_frames), folder, held)

    def weight(self, decoded: Sound, path: Path) -> int:
        return decoded.spectrogram.count

    @staticmethod
    def unreadable(cause: str) -> InvalidArgument:
        return InvalidArgument("INVALID_AUDIO", f"audio is no whole WAV, FLAC, MP3, Ogg, M4A or WebM file: {cause}.")

    @staticmethod
    @functools.cache
    def forks() -> ForkServer:
        return ForkServer([_CHILD])
