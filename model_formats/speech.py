"""What Whisper hears and how it is prompted: its log-mel spectrogram, and an artifact's `speech.json`."""

from pathlib import Path

import msgspec
import numpy as np
from numpy.fft import rfft, rfftfreq
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float32]

SAMPLE_RATE = 16000
HOP = 160
FRAMES_PER_SECOND = SAMPLE_RATE // HOP
# For each position of the encoder, and so for each step from one timestamp to the next.
FRAMES_PER_POSITION = 2
FFT = 400
# Their spectra stay in the processor's cache.
_FRAMES_AT_ONCE = 250
_FILE = "speech.json"


class Speech(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # By ISO code. Empty for a model that knows only English, whose prompt names no language and no task.
    language_ids: dict[str, int]
    language_names: dict[str, str]
    transcribe_id: int
    translate_id: int
    previous_id: int
    end_id: int
    # Timestamps follow it.
    no_timestamps_id: int
    # In positions.
    latest_first_timestamp: int | None
    # A transcript does not begin with these.
    blank_ids: tuple[int, ...]
    # What a fine-tuned model does unless it is told otherwise.
    language: str | None = None
    translates: bool = False
    timestamps: bool = False


def read_speech(tokenizer: Path) -> Speech:
    return msgspec.json.decode((tokenizer / _FILE).read_bytes(), type=Speech)


def write_speech(tokenizer: Path, speech: Speech) -> None:
    (tokenizer / _FILE).write_bytes(msgspec.json.encode(speech))


def log_mel(samples: Floats, bins: int, least_frames: int) -> Floats:
    """[frames, bins], of mono sound at `SAMPLE_RATE`. Silence is added to reach `least_frames`."""
    if (missing := least_frames * HOP - len(samples)) > 0:
        samples = np.pad(samples, (0, missing))
    frames = sliding_window_view(np.pad(samples, FFT // 2, "reflect"), FFT)[::HOP][:-1]
    window, filters = np.hanning(FFT + 1)[:-1], _mel_filters(bins)
    # Each filter covers few frequencies. A matrix product would also start BLAS's threads in a forked child.
    bands, covered = np.nonzero(filters)
    weights, (present, starts) = filters[bands, covered], np.unique(bands, return_index=True)
    mel = np.zeros((len(frames), bins), np.float32)
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        spectrum = rfft(frames[first : first + _FRAMES_AT_ONCE] * window)
        power = np.square(spectrum.real) + np.square(spectrum.imag)
        mel[first : first + _FRAMES_AT_ONCE, present] = np.add.reduceat(power[:, covered] * weights, starts, 1)
    np.log10(np.maximum(mel, 1e-10, out=mel), out=mel)
    np.maximum(mel, mel.max() - 8, out=mel)
    mel += 4
    mel /= 4
    return mel


def _mel_filters(bins: int) -> NDArray[np.float64]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))[:, None]
    low, middle, high, hertz = edges[:-2], edges[1:-1], edges[2:], rfftfreq(FFT, 1 / SAMPLE_RATE)
    slopes = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    filters: NDArray[np.float64] = np.maximum(slopes, 0) * 2 / (high - low)
    return filters
