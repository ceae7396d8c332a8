"""The process that decodes one recording with FFmpeg, and writes its spectrogram."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from safetensors.numpy import save_file

from model_executors.protocol import Rows, TensorFile
from model_formats.speech import SAMPLE_RATE, Floats, log_mel
from runtime_service.media.child import answer
from runtime_service.media.headers import is_cut_short
from runtime_service.media.sound import Order, Sound, Sounds
from service_core.digests import digest_file
from service_core.errors import InvalidArgument
from service_core.processes.channel import Channel
from service_core.store.files import disk_errors

_MAX_CPU_SECONDS = 120
# FFmpeg also reads playlists and scripts, which name other files and URLs.
_CONTAINERS = {"format_whitelist": "wav,flac,mp3,ogg,mov,matroska", "protocol_whitelist": "none"}
# Tags need not be UTF-8. From PyAV 19 on, that is no error, and the option is gone.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
# FFmpeg passes over their damaged parts without a word.
_SKIP_DAMAGE = ("flac", "ogg")
_LONGEST_GAP_SECONDS = 0.05
# A file's own frames are so short that handling them one by one takes longer than decoding.
_PIECE_SAMPLES = 16384


def serve(channel: Channel) -> None:
    answer(channel, Order, _write, _MAX_CPU_SECONDS, "Send the audio in parts.")


def decode(data: bytes, most_seconds: float) -> Floats:
    """The mean of the channels of the first sound track, at `SAMPLE_RATE`."""
    pieces, count = [], 0
    try:
        for piece in _pieces(data):
            pieces.append(piece)
            if (count := count + len(piece)) > most_seconds * SAMPLE_RATE:
                raise InvalidArgument("AUDIO_TOO_LONG", f"audio lasts over {most_seconds:g} s. Send it in parts.")
    except (av.FFmpegError, ValueError, OSError) as error:
        raise Sounds.unreadable(getattr(error, "strerror", None) or str(error)) from None
    if not count:
        raise Sounds.unreadable("it holds no sound")
    samples: Floats = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise Sounds.unreadable("some samples are NaN or infinite")
    return samples


def _pieces(data: bytes) -> Iterator[Floats]:
    with av.open(io.BytesIO(data), "r", container_options=_CONTAINERS, **_ANY_TAGS) as container:
        if is_cut_short(data, container.format.name.partition(",")[0]):
            raise Sounds.unreadable("it is shorter than its headers say")
        for stream in container.streams.audio[:1]:
            if stream.codec_context is None:
                raise Sounds.unreadable("its codec is unknown")
            resampler, gathered = av.AudioResampler(format="flt", rate=SAMPLE_RATE), av.AudioFifo()
            reached, layout = math.inf, ""
            for frame in container.decode(stream):
                if container.format.name in _SKIP_DAMAGE and frame.time is not None:
                    if frame.time > reached + _LONGEST_GAP_SECONDS:
                        raise Sounds.unreadable(f"sound is missing after {reached:.1f} s")
                    reached = frame.time + frame.samples / frame.sample_rate
                # Older versions of the FIFO do not check this.
                if frame.layout.name != (layout := layout or frame.layout.name):
                    raise Sounds.unreadable("its channels change")
                frame.pts = None
                gathered.write(frame)
                if gathered.samples >= _PIECE_SAMPLES:
                    yield from map(_mono, resampler.resample(gathered.read()))
            if gathered.samples:
                yield from map(_mono, resampler.resample(gathered.read()))
            # FLAC states its length in samples.
            stated = stream.duration * stream.time_base if stream.duration and stream.time_base else 0
            if container.format.name == "flac" and stated > reached + _LONGEST_GAP_SECONDS:
                raise Sounds.unreadable("it is shorter than its headers say")
            yield from map(_mono, resampler.resample(None))


def _mono(frame: av.AudioFrame) -> Floats:
    mono: Floats = frame.to_ndarray().reshape(frame.samples, -1).mean(1, np.float32)
    return mono


def _write(order: Order) -> Sound:
    samples, path = decode(order.data, order.most_seconds), Path(order.path)
    rows = log_mel(samples, order.mel_bins, order.least_frames)
    with disk_errors(path.parent):
        save_file({"rows": rows}, path)
    return Sound(Rows(TensorFile(digest_file(path), order.path), len(rows)), len(samples))
