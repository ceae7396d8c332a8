"""Pictures' files, for the tests of the front."""

import base64
import io

import numpy as np
from PIL import Image


def saved(image, format="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(target := io.BytesIO(), format, **options)
    return target.getvalue()


def noise(seed, height=24, width=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()
