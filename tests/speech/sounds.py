import io
import subprocess
from types import SimpleNamespace

import av
import numpy as np


def encoded(channels, rate, container="wav", codec="pcm_f32le", seekable=True, **options):
    """A file of float samples [channels, count]."""
    layout, target = ("mono", "stereo")[len(channels) - 1], io.BytesIO()
    with av.open(target if seekable else SimpleNamespace(write=target.write), "w", container, options) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels, np.float32), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return target.getvalue()


def tone(seconds, rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


def spoken(text, voice="en-us"):
    return subprocess.run(
        ["espeak-ng", "-s140", f"-v{voice}", "--stdout", text], check=True, capture_output=True
    ).stdout
