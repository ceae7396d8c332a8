"""Pictures' files, for the tests of the front."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def saved(image, format="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(target := io.BytesIO(), format, **options)
    return target.getvalue()


def noise(seed, height=24, width=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def openai_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def anthropic_part(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def claiming(side):
    """A small PNG whose header says that it is large."""
    file, header = saved(noise(0)), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
