"""Logits leave an executor as files, since they are far larger than a step's message should be."""

import tempfile

import numpy as np
from numpy.typing import NDArray


def write_logits(rows: NDArray[np.float32]) -> str:
    """The receiver deletes the file."""
    with tempfile.NamedTemporaryFile(prefix="enginehouse-logits-", suffix=".npy", delete=False) as file:
        np.save(file, rows, allow_pickle=False)
    return file.name
