"""Logits leave an executor as files, since they are far larger than a step's message should be."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from service_core.errors import Unavailable
from service_core.store.files import disk_full


def write_logits(rows: NDArray[np.float32]) -> str:
    """The receiver deletes the file. A write that fails leaves none."""
    rows = np.ascontiguousarray(rows)
    try:
        with contextlib.ExitStack() as unless_written:
            with tempfile.NamedTemporaryFile(prefix="enginehouse-logits-", suffix=".npy", delete=False) as file:
                unless_written.callback(Path(file.name).unlink, missing_ok=True)
                # `np.save` would report a short write without its cause.
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(rows))
                file.write(rows.data)
            unless_written.pop_all()
    except OSError as error:
        raise disk_full(error) or Unavailable("WRITE_FAILED", f"The logits cannot be written: {error}.") from error
    return file.name
