"""An artifact's `pictures.json`: how a picture is processed, and what stands for it in a prompt."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from model_formats.spec.base import Strict
from model_formats.spec.tower import Entry
from service_core.errors import FailedPrecondition, InvalidArgument

_FILE = "pictures.json"
# How many rows a picture gets: always `rows`, that many for each tile, one for each cell of a grid (which may be
# written line by line), or as many as the processor counts or does not mask.
Layout = Literal["fixed", "tiles", "grid", "lines", "counted", "masked"]


class Processed(msgspec.Struct, frozen=True):
    # Of the tensors that the tower reads.
    digest: str
    rows: int
    # What replaces its marker in a prompt.
    text: str


class Pictures(Strict, frozen=True, kw_only=True, omit_defaults=True):
    entry: Entry
    # A class of transformers, and its settings.
    processor: str
    settings: dict[str, Any]
    layout: Layout = "fixed"
    rows: int = 0
    # A cell's side, in patches for "grid" and in pixels for "lines".
    cell: int = 1

    # What a chat template writes for a picture.
    marker: str = ""
    # The placeholder for one row, and what goes around and between a picture's.
    token: str = ""
    token_id: int | None = None
    opening: str = ""
    line_break: str = ""
    closing: str = ""

    def expand(self, prompt: str, texts: Sequence[str]) -> str:
        """With each marker replaced by the `Processed.text` of its picture."""
        parts = prompt.split(self.marker)
        if len(parts) != len(texts) + 1:
            raise InvalidArgument(
                "PICTURE_COUNT",
                f"The prompt marks {len(parts) - 1} pictures with {self.marker}, and the request has {len(texts)}.",
            )
        return "".join(part + text for part, text in zip(parts, [*texts, ""], strict=True))


def read_pictures(tokenizer: Path) -> Pictures | None:
    """None for a model that takes no pictures."""
    path = tokenizer / _FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=Pictures) if path.exists() else None
    except msgspec.ValidationError as error:
        message = f"The artifact's {_FILE} cannot be used: {error}. Upgrade Enginehouse."
        raise FailedPrecondition("FORMAT_TOO_NEW", message) from None


def write_pictures(tokenizer: Path, pictures: Pictures) -> None:
    (tokenizer / _FILE).write_bytes(msgspec.json.encode(pictures, order="sorted"))
