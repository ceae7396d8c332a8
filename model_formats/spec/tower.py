"""A vision tower, which transformers' own modules compute, and how the text model takes its rows."""

from pathlib import Path
from typing import Literal

import msgspec

from model_formats.spec.base import Strict
from service_core.errors import FailedPrecondition

# A picture's rows replace placeholder tokens, go before the prompt, or are what cross-attention reads.
Entry = Literal["tokens", "prompt_table", "encoder_output"]
# Within the checkpoint. The tensors have the source's names, which any later transformers can load.
TOWER_FOLDER = "tower"
TOWER_WEIGHTS = "tower.safetensors"
_FILE = "tower.json"


class TowerSpec(Strict, frozen=True, kw_only=True, omit_defaults=True):
    # The whole model's `config.json`.
    config: str
    entry: Entry
    placeholder_id: int | None = None
    # M-RoPE: whether each rotary pair turns by time (0), height (1) or width (2). Text has one position on all three.
    rope_axes: tuple[int, ...] = ()
    # With those: a row stands for a square of patches with this side.
    merge_size: int = 1
    # So many further rows come with each, and are added to its hidden state after the first layers.
    deepstack: int = 0
    # The layers in which a picture's tokens see each other. It then has at most `most_rows`, all in one step.
    bidirectional_layers: tuple[int, ...] = ()
    most_rows: int = 0
    # In the largest picture that the processor makes. Memory is set aside for it.
    most_patches: int = 0


def read_tower_spec(checkpoint: Path) -> TowerSpec | None:
    path = checkpoint / TOWER_FOLDER / _FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=TowerSpec) if path.exists() else None
    except msgspec.ValidationError as error:
        message = f"The artifact's {_FILE} cannot be used: {error}. Upgrade Enginehouse."
        raise FailedPrecondition("FORMAT_TOO_NEW", message) from None


def write_tower_spec(checkpoint: Path, spec: TowerSpec) -> None:
    (checkpoint / TOWER_FOLDER / _FILE).write_bytes(msgspec.json.encode(spec))
