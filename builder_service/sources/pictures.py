"""The vision tower of a Hugging Face folder, and its processor. Where they cannot be served, the text half is built."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from builder_service.sources import PROCESSOR_FILES
from builder_service.sources.base import Source
from builder_service.sources.hf.tokenizer_files import read_settings
from model_formats.adapters.fit import some
from model_formats.checkpoint.writer import write_tensors
from model_formats.families.hf_config import Tensors
from model_formats.pictures.families import TOWERS, Given, Unserved
from model_formats.pictures.settings import Pictures, write_pictures
from model_formats.spec.tower import TOWER_FOLDER, TOWER_WEIGHTS, TowerSpec, write_tower_spec
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from service_core.textfiles import read_json, read_text

_NAMES_OF_CODE = ("image_processor_type", "feature_extractor_type", "processor_class", "auto_map")
# Square, since such a picture gets the most tiles.
_ANY_SIZE = (64, 64)


def with_tower(source: Source, folder: Path, options: BuildOptions) -> Source:
    config = read_json(folder / "config.json")
    if source.complaints or (config["model_type"] not in TOWERS and not config.get("vision_config")):
        return source
    try:
        if config["model_type"] not in TOWERS:
            raise Unserved(f"towers run only in these: {', '.join(TOWERS)}")
        kept = {name: read_text(folder / name) for name in PROCESSOR_FILES if (folder / name).exists()}
        source = dataclasses.replace(source, configs={**source.configs, **kept})
        if options.text_only:
            raise Unserved("text_only is set")
        if options.backend == "trtllm":
            raise Unserved("the trtllm backend runs no tower")
        pictures, tower, names = _plan(source, config, *_read_processor(folder, options.merge_lora))
        tokenizer = source.text_references.pretrained
        template = None if options.tokenizer else adopt_processors_template(tokenizer, folder, options.merge_lora)
    except (Unserved, InvalidArgument) as why:  # The text half needs none of the files that can be unreadable here.
        note = f"The artifact takes no pictures, since {str(why).rstrip('.')}."
        return dataclasses.replace(source, notes=[*source.notes, note])

    def write_tokenizer(target: Path) -> None:
        source.write_tokenizer(target)
        write_pictures(target, pictures)
        if template:
            settings = read_json(path := target / "tokenizer_config.json") | {"chat_template": template}
            path.write_text(json.dumps(settings, indent=2, sort_keys=True), encoding="utf-8")

    def write_tower(checkpoint: Path, tensors: Tensors) -> None:
        (checkpoint / TOWER_FOLDER).mkdir()
        write_tower_spec(checkpoint, tower)
        write_tensors(checkpoint / TOWER_FOLDER / TOWER_WEIGHTS, {name: tensors[name] for name in names})

    return dataclasses.replace(source, write_tokenizer=write_tokenizer, write_tower=write_tower)


def _plan(
    source: Source, values: dict[str, Any], whole: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[Pictures, TowerSpec, list[str]]:
    """Also gives the names of the tower's tensors."""
    _require_libraries()
    from model_formats.hf_modules.skeleton import config_text
    from model_formats.pictures.processor import image_processor
    from model_formats.pictures.tower import TowerModules

    text, tokenizer = source.decoder.spec, source.text_references.pretrained
    named = str(settings.get("image_processor_type") or settings.get("feature_extractor_type"))
    pictures = Pictures(
        entry="tokens",
        processor=re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", named) + "ImageProcessorPil",
        settings={key: value for key, value in settings.items() if key not in _NAMES_OF_CODE},
    )
    tower = TowerSpec(config=config_text(values), entry="tokens")

    def token(token_id: int) -> str:
        if token_id >= text.vocab_size or (found := tokenizer.convert_ids_to_tokens(token_id)) is None:
            raise Unserved(f"config.json marks pictures with the id {token_id}, which its vocabulary lacks")
        return str(found)

    try:
        modules = TowerModules(tower.config, source.tensors, torch.float32, "eager")
        _check_tensors(modules, source.tensors)
        given = Given(modules.config, whole, text, token, pictures, tower)
        pictures, tower = TOWERS[values["model_type"]](given)
        if pictures.entry == "tokens":
            placeholder = token(token_id := modules.config.image_token_id)
            pictures = replace(pictures, token=placeholder, token_id=token_id, marker=pictures.marker or placeholder)
            tower = replace(tower, placeholder_id=token_id)
        processor = image_processor(pictures)
        if pictures.layout == "fixed" and not pictures.rows:
            pictures = replace(pictures, rows=_count_rows(modules, pictures, processor))
        tower = replace(tower, most_patches=_most_patches(modules, pictures, processor))
    except Unserved:
        raise
    except Exception as error:  # The library's failures share no type.
        raise Unserved(f"transformers cannot make its tower or its processor ({error!s:.300})") from error
    if text.hf_model and (text.hf_model.why_no_tables or tower.bidirectional_layers or tower.rope_axes):
        raise Unserved("its tower needs the tuned implementation")
    return pictures, tower, sorted({name for rule in modules.rules.values() for name in rule.names})


def _read_processor(folder: Path, merged: str | None) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The settings of the whole processor, and of its part for pictures. Later releases save them in one file.

    A merged adapter was trained with those that it has.
    """
    whole: dict[str, Any] = {}
    settings = None
    for each in [folder, Path(merged)] if merged else [folder]:
        older, own = (read_json(each / name) if (each / name).exists() else {} for name in PROCESSOR_FILES)
        whole, settings = own or whole, own.get("image_processor") or older or settings
    if not isinstance(settings, dict):
        raise Unserved(f"the source has no {PROCESSOR_FILES[0]}")
    return whole, settings


def _require_libraries() -> None:
    import transformers

    if not transformers.utils.is_vision_available():
        raise Unserved("the builder lacks Pillow: install enginehouse[pictures]")
    if not hasattr(transformers, "CLIPImageProcessorPil"):
        raise Unserved(f"the builder's transformers {transformers.__version__} is too old for that")


def _check_tensors(modules: Any, stored: Tensors) -> None:
    if missing := [name for rule in modules.rules.values() for name in rule.names if name not in stored]:
        raise Unserved(f"tensors of its tower are missing: {some(missing)}")
    for path, rule in modules.rules.items():
        shape = rule.transform(*(torch.empty(stored[name].shape, device="meta") for name in rule.names)).shape
        if shape != modules.tensors[path].shape:
            raise Unserved(f"{rule.names[0]} of shape {list(shape)} does not fit the config")


def _count_rows(modules: Any, pictures: Pictures, processor: Any) -> int:
    with torch.no_grad():
        return len(modules({name: each.to("meta") for name, each in _any_picture(pictures, processor).items()}))


def _most_patches(modules: Any, pictures: Pictures, processor: Any) -> int:
    """In the first three layouts a picture keeps its size or its shape, up to a limit of the processor's."""
    match pictures.layout:
        case "grid":
            return int(processor.size.longest_edge // processor.patch_size**2)
        case "lines":
            side = processor.size.longest_edge or max(processor.size.height, processor.size.width)
            return int(math.ceil(side / pictures.cell) * pictures.cell // modules.config.vision_config.patch_size) ** 2
        case "masked":
            return int(processor.max_patches)
    return int(modules.patches(_any_picture(pictures, processor)))


def _any_picture(pictures: Pictures, processor: Any) -> dict[str, torch.Tensor]:
    from PIL import Image

    from model_formats.pictures.processor import process

    return process(pictures, processor, Image.linear_gradient("L").resize(_ANY_SIZE).convert("RGB"))[0]


def adopt_processors_template(tokenizer: Any, folder: Path, merged: Path | str | None) -> str | None:
    """Where an older processor has one of its own, the tokenizer's may know nothing of pictures."""
    template = _processors_template(Path(merged)) if merged else None
    if merged and not template and tokenizer.chat_template not in (None, read_settings(folder).get("chat_template")):
        return None  # The adapter's tokenizer has not merely inherited its template, and was trained with it.
    if template := template or _processors_template(folder):
        tokenizer.chat_template = template
    return template


def _processors_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists() or not (folder / "chat_template.json").exists():
        return None
    template = read_json(folder / "chat_template.json").get("chat_template")
    return template if isinstance(template, str) else None
