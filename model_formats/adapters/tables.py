"""Prompt tables in memory, and their way to and from the stored form."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from model_formats.adapters.stored import FORMAT_VERSION, Label
from service_core.errors import InvalidArgument


@dataclass(frozen=True)
class PromptTable:
    rows: NDArray[np.float32]  # [virtual tokens, hidden size]
    # False if a model with learned positions added none to these rows in training, as in NeMo.
    positioned: bool = True


def write_table(path: Path, table: PromptTable) -> None:
    rows = np.ascontiguousarray(table.rows, dtype=np.float32)
    if rows.ndim != 2 or not rows.size:
        raise InvalidArgument(
            "INVALID_ADAPTER",
            f"A prompt table is [virtual tokens, hidden size], with at least one row; got {list(rows.shape)}.",
        )
    peak = float(np.abs(rows).max())
    if not np.isfinite(peak):
        raise InvalidArgument("INVALID_ADAPTER", "The prompt table holds NaN or infinite values.")
    label = Label(format_version=FORMAT_VERSION, kind="prompt_table", peak=peak, positioned=table.positioned)
    save_file({"rows": rows}, path, label.metadata())


def read_rows(path: Path) -> NDArray[np.float32]:
    rows: NDArray[np.float32] = load_file(path)["rows"]
    return rows
