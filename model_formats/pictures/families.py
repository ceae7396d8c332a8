"""The families whose towers are served, by `model_type`. Each reads transformers' config object."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from model_formats.pictures.settings import Pictures
from model_formats.spec.stack import StackSpec
from model_formats.spec.tower import TowerSpec


class Unserved(Exception):
    """Says why a model is built without its tower."""


class Given(NamedTuple):
    config: Any
    # What `processor_config.json` holds.
    processor: Mapping[str, Any]
    text: StackSpec
    # Gives the text of a token id.
    token: Callable[[int], str]
    # To be completed. The placeholder is added afterwards, and "fixed" rows are counted then if they are left at 0.
    pictures: Pictures
    tower: TowerSpec


Completed = tuple[Pictures, TowerSpec]


def _encoder(given: Given) -> Completed:
    return replace(given.pictures, entry="encoder_output"), replace(given.tower, entry="encoder_output")


def _pix2struct(given: Given) -> Completed:
    if given.pictures.settings.get("is_vqa"):
        raise Unserved("its processor draws the question into the picture, with a font that it would download")
    pictures, tower = _encoder(given)
    return replace(pictures, layout="masked"), tower


def _blip2(given: Given) -> Completed:
    pictures = replace(given.pictures, entry="prompt_table", rows=given.config.num_query_tokens)
    return pictures, replace(given.tower, entry="prompt_table")


def _llava(given: Given) -> Completed:
    """Also Mistral 3. Both can have Pixtral's tower, which takes a picture in its own shape."""
    if not given.pictures.processor.startswith("Pixtral"):
        return given.pictures, given.tower
    pictures = replace(
        given.pictures,
        layout="lines",
        cell=given.config.vision_config.patch_size * getattr(given.config, "spatial_merge_size", 1),
        line_break=str(given.processor.get("image_break_token", "[IMG_BREAK]")),
        closing=str(given.processor.get("image_end_token", "[IMG_END]")),
    )
    return pictures, given.tower


def _idefics3(given: Given) -> Completed:
    vision = given.config.vision_config
    rows = (vision.image_size // vision.patch_size) ** 2 // given.config.scale_factor**2
    return replace(given.pictures, layout="tiles", rows=rows, opening="<fake_token_around_image>"), given.tower


def _gemma3(given: Given) -> Completed:
    if given.pictures.settings.get("do_pan_and_scan"):
        raise Unserved("its processor sets do_pan_and_scan")
    config, rows = given.config, given.config.mm_tokens_per_image
    begin, end = given.token(config.boi_token_id), given.token(config.eoi_token_id)
    pictures = replace(given.pictures, rows=rows, marker=begin, opening=f"\n\n{begin}", closing=f"{end}\n\n")
    return pictures, replace(given.tower, bidirectional_layers=tuple(range(given.text.num_layers)), most_rows=rows)


def _gemma4(given: Given) -> Completed:
    config, tower = given.config, given.tower
    begin, end = given.token(config.boi_token_id), given.token(config.eoi_token_id)
    if config.text_config.use_bidirectional_attention == "vision":
        layers = tuple(index for index, kind in enumerate(config.text_config.layer_types) if "sliding" in kind)
        most_rows = given.pictures.settings.get("max_soft_tokens", 280)
        tower = replace(tower, bidirectional_layers=layers, most_rows=most_rows)
    return replace(given.pictures, layout="counted", opening=begin, closing=end), tower


def _qwen(usual_sections: tuple[int, int, int], interleaved: bool) -> Callable[[Given], Completed]:
    def complete(given: Given) -> Completed:
        vision = given.config.vision_config
        sections = given.config.text_config.rope_parameters.get("mrope_section", usual_sections)
        pairs = given.text.ropes[0].dim // 2
        if interleaved:
            axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
        else:
            axes = tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
        if len(axes) != pairs:
            raise Unserved(f"mrope_section does not add up to the {pairs} rotary pairs")
        deepstack = len(vision.deepstack_visual_indexes) if given.config.model_type.startswith("qwen3_vl") else 0
        tower = replace(given.tower, rope_axes=axes, merge_size=vision.spatial_merge_size, deepstack=deepstack)
        # Some of the published files name a class that has since been merged into this one.
        processor = "Qwen2VLImageProcessorPil"
        return replace(given.pictures, processor=processor, layout="grid", cell=vision.spatial_merge_size), tower

    return complete


TOWERS: dict[str, Callable[[Given], Completed]] = {
    "blip-2": _blip2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    **dict.fromkeys(("idefics3", "smolvlm"), _idefics3),
    **dict.fromkeys(("llava", "mistral3"), _llava),
    "pix2struct": _pix2struct,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _qwen((16, 24, 24), interleaved=False)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _qwen((11, 11, 10), interleaved=True)),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _qwen((24, 20, 20), interleaved=True)),
    "vision-encoder-decoder": _encoder,
}
