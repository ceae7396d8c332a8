"""A made-up picture in a prompt: as the runtime would pass it on, and as transformers' whole processor does."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file

from builder_service.sources import PROCESSOR_FILES
from model_executors.protocol import Picture, TensorFile
from model_formats.pictures.settings import Pictures, read_pictures
from model_formats.text.tokenizer import Tokenizer
from service_core.digests import digest_file
from service_core.errors import FailedPrecondition
from service_core.textfiles import read_json

# Not square, so that height and width cannot be mistaken.
_SIZE = (448, 112)
_TEXT = "Look at this.{} What does the picture show?"


class Shown(NamedTuple):
    pictures: Pictures
    image: Any
    # With the marker, if the model has one.
    text: str
    ids: list[int]
    picture: Picture

    @property
    def tokens(self) -> int:
        return len(self.ids) + self.picture.rows * (self.pictures.entry != "tokens")


def show_picture(artifact: Path, scratch: Path) -> Shown | None:
    """None if the artifact takes no pictures."""
    if (pictures := read_pictures(artifact / "tokenizer")) is None:
        return None
    # Only now, since Pillow is optional.
    from PIL import Image

    from model_formats.pictures.processor import image_processor, process

    image = Image.fromarray(np.random.RandomState(0).randint(256, size=(8, 32, 3), dtype=np.uint8)).resize(_SIZE)
    if pictures.layout == "tiles":
        # Each tile costs a whole pass of the tower, and shows nothing that the first does not.
        pictures = replace(pictures, settings=pictures.settings | {"do_image_splitting": False})
    tensors, rows, written = process(pictures, image_processor(pictures), image)
    save_file(tensors, path := scratch / "picture")
    text = _TEXT.format(pictures.marker)
    expanded = pictures.expand(text, [written]) if pictures.entry == "tokens" else text
    ids = [] if pictures.entry == "encoder_output" else Tokenizer(artifact / "tokenizer").encode(expanded, True)
    return Shown(pictures, image, text, ids, Picture(TensorFile(digest_file(path), str(path)), rows))


def library_inputs(shown: Shown, model: Any, source: Path, tokenizer: Any, ids: list[int]) -> dict[str, torch.Tensor]:
    """For the whole model. `ids` are the decoder's."""
    from model_formats.pictures.processor import image_processor

    images, config = image_processor(shown.pictures), model.config
    if shown.pictures.entry == "tokens":
        inputs = dict(_processed(shown, config, source, images, tokenizer))
        if (theirs := inputs.pop("input_ids")[0].tolist()) != shown.ids:
            raise FailedPrecondition(
                "VERIFICATION_FAILED",
                f"A prompt with a picture becomes {len(shown.ids)} tokens that differ from the {len(theirs)} of "
                "transformers' processor. Please report this, with the model's config and processor files.",
            )
        inputs.pop("attention_mask", None)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(ids) - len(theirs)))
        return inputs | {"input_ids": torch.tensor([ids])}
    inputs = dict(images(shown.image, return_tensors="pt"))
    if shown.pictures.entry == "prompt_table":
        # The first releases name no placeholder, and any id will do that the prompt lacks.
        config.image_token_index = unused = min(set(range(len(shown.ids) + len(ids) + 1)) - {*shown.ids, *ids})
        own = ids if config.use_decoder_only_language_model else shown.ids
        inputs["input_ids"] = torch.tensor([[unused] * config.num_query_tokens + own])
        if config.use_decoder_only_language_model:
            return inputs
    return inputs | {"decoder_input_ids": torch.tensor([ids])}


def _processed(shown: Shown, config: Any, source: Path, images: Any, tokenizer: Any) -> Any:
    try:
        return whole_processor(config, source, images, tokenizer)(
            images=[[shown.image]], text=[shown.text], return_tensors="pt"
        )
    except Exception as error:  # Its failures share no type.
        raise FailedPrecondition(
            "REFERENCE_UNAVAILABLE",
            f"transformers {transformers.__version__} cannot run the source's processor to compare with: {error}\n"
            "Upgrade it, or build with verify=false.",
        ) from error


def whole_processor(config: Any, source: Path, images: Any, tokenizer: Any) -> Any:
    """Without its parts for video and sound, which need other libraries. SmolVLM's is then Idefics 3's."""
    if type(images).__name__.startswith("Pixtral"):
        # It takes one function from the image processor for torchvision, and the one for Pillow has that too.
        package = "transformers.models.pixtral"
        with mock.patch.dict(sys.modules, {f"{package}.image_processing_pixtral": inspect.getmodule(images)}):
            kind = importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    elif config.model_type == "smolvlm":
        kind = transformers.Idefics3Processor
    else:
        kind = transformers.PROCESSOR_MAPPING[type(config)]
    # LLaVA's first releases leave these to the model's config.
    settings = {
        "patch_size": config.vision_config.patch_size,
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", None),
        "num_additional_image_tokens": int(config.vision_config.model_type == "clip_vision_model"),
    }
    if (file := source / PROCESSOR_FILES[1]).exists():
        settings |= {key: value for key, value in read_json(file).items() if value is not None}
    settings |= dict.fromkeys(kind.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    taken = inspect.signature(kind.__init__).parameters
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**{key: value for key, value in settings.items() if key in taken})
