"""Turns a picture into what a tower reads, with transformers' image processor for Pillow.

The library's whole processors would also write the prompt, but most cannot be made without torchvision. So that part
is written here, and verification compares it with theirs.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from safetensors.torch import save_file
from torch import Tensor

from model_formats.pictures.settings import Pictures, Processed, read_pictures
from service_core.digests import digest_file
from service_core.errors import FailedPrecondition, InvalidArgument

Tensors = dict[str, Tensor]
_READ_BY_TOWERS = (
    *("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes", "image_position_ids"),
    "flattened_patches",
)


class Processor:
    def __init__(self, tokenizer: Path) -> None:
        pictures = read_pictures(tokenizer)
        assert pictures
        self._pictures, self._processor = pictures, image_processor(pictures)

    def process(self, image: Image, target: Path) -> Processed:
        """`image` is RGB. Its tensors are written to `target`."""
        tensors, rows, text = process(self._pictures, self._processor, image)
        save_file(tensors, target)
        return Processed(digest_file(target), rows, text)


def image_processor(pictures: Pictures) -> Any:
    if not hasattr(transformers, pictures.processor):
        raise FailedPrecondition(
            "PICTURES_UNSUPPORTED", f"transformers {transformers.__version__} has no {pictures.processor}. Upgrade it."
        )
    return getattr(transformers, pictures.processor).from_dict(dict(pictures.settings))


def process(pictures: Pictures, processor: Any, image: Image) -> tuple[Tensors, int, str]:
    """Also gives the number of rows, and the text. Those of several pictures can be joined along the first axis."""
    options: dict[str, Any] = {"return_row_col_info": True} if pictures.layout == "tiles" else {}
    options |= {"patch_size": pictures.cell} if pictures.layout == "lines" else {}
    try:
        # Left to guess, the library takes a picture that is one or three pixels high for one with channels first.
        planes = transformers.image_utils.to_numpy_array(image).transpose(2, 0, 1)
        output = processor([planes], input_data_format="channels_first", return_tensors="pt", **options)
        tensors = {name: torch.as_tensor(output[name]) for name in _READ_BY_TOWERS if name in output}
        rows, text = _rows_and_text(pictures, output)
    except (ValueError, ArithmeticError) as error:
        raise InvalidArgument(
            "INVALID_PICTURE", f"The model cannot take a picture of {image.width} by {image.height} pixels: {error}"
        ) from None
    if pictures.layout == "tiles":
        tensors = {name: (each.bool() if "mask" in name else each).transpose(0, 1) for name, each in tensors.items()}
    elif pictures.layout == "masked":
        tensors = {name: each[:, :rows] for name, each in tensors.items()}
    return {name: each.contiguous() for name, each in tensors.items()}, rows, text


def _rows_and_text(pictures: Pictures, output: Any) -> tuple[int, str]:
    rows, token = pictures.rows, pictures.token
    match pictures.layout:
        case "tiles":
            return _tiles(pictures, int(output["rows"][0][0]), int(output["cols"][0][0]))
        case "lines":
            height, width = (int(side) // pictures.cell for side in output["image_sizes"][0])
            return height * width, pictures.line_break.join([token * width] * height) + pictures.closing
        case "grid":
            rows = int(output["image_grid_thw"].prod()) // pictures.cell**2
        case "counted":
            rows = int(output["num_soft_tokens_per_image"][0])
        case "masked":
            rows = int(output["attention_mask"].sum())
    return rows, pictures.opening + token * rows + pictures.closing


def _tiles(pictures: Pictures, height: int, width: int) -> tuple[int, str]:
    """Idefics 3's: each tile after its place, and then the whole picture as one more."""
    edge, tile = pictures.opening, pictures.token * pictures.rows
    lines = ("".join(f"{edge}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(width)) + "\n" for y in range(height))
    text = "".join(lines) + ("\n" if height else "") + f"{edge}<global-img>{tile}{edge}"
    return (height * width + 1) * pictures.rows, text
