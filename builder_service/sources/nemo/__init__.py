"""NeMo checkpoints: `.nemo` archives, unpacked ones, and NeMo 2 folders."""

from pathlib import Path
from typing import Any

from builder_service.sources.base import Source
from builder_service.sources.end_tokens import with_turn_end
from builder_service.sources.nemo.fp8 import trained_in_fp8
from builder_service.sources.nemo.tokenizer import (
    find_tokenizer,
    loose_tokenizer,
    missing_tokenizer,
    named_tokenizer,
    nemo2_settings,
)
from builder_service.sources.vocabulary.converted import Converted
from model_formats.generation_defaults import GenerationDefaults
from model_formats.nemo import family
from model_formats.nemo.archive import Archive, is_tar, open_archive
from model_formats.nemo.config import nemo1_config, nemo2_config
from model_formats.nemo.documents import NEMO1_CONFIG, NEMO2_CONFIG, section
from model_formats.nemo.names import EMBEDDING
from model_formats.nemo.namings import hugging_face_names
from model_formats.nemo.weights import Weights, read_weights
from model_formats.spec.stack import StackSpec
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions

_TYPES_WITH_BOS = ("llama", "mixtral", "gemma")


def detect(path: Path) -> bool:
    if not path.is_dir():
        # A qnemo archive holds a TensorRT-LLM checkpoint, which has its own reader.
        return path.suffix == ".nemo" or (path.suffix != ".qnemo" and is_tar(path))
    if any((path / name).exists() for name in (NEMO1_CONFIG, NEMO2_CONFIG, "context/io.json")):
        return True
    return not (path / "config.json").exists() and bool(_archives_in(path))


def open_source(path: Path, options: BuildOptions) -> Source:
    archive = open_archive(_checkpoint(path))
    config_name = _config_name(archive)
    document, is_nemo2 = archive.yaml(config_name), config_name == NEMO2_CONFIG
    weights = read_weights(archive)
    _refuse_adapter(archive, weights)
    config = (nemo2_config if is_nemo2 else nemo1_config)(document, archive.describe(config_name))
    kind = family.model_type(config, options.model_type)
    spec = family.spec(config, kind, weights)
    if any(name.endswith("embed_tokens.weight") for name in weights.tensors):
        stack, ignored = hugging_face_names(spec, weights.tensors)
    else:
        stack, ignored = family.stack(spec, config, weights), family.ignored(spec)
    tokenizer = _tokenizer(archive, document, is_nemo2, options)
    if kind not in _TYPES_WITH_BOS:
        # NeMo never lets a Hugging Face tokenizer add tokens of its own.
        tokenizer.frame_prompts()
    elif (bos := tokenizer.id_of("bos")) is not None:
        tokenizer.frame_prompts(first=bos)
    complaints = list(family.complaints(config, kind, weights))
    if (size := tokenizer.tokenizer.get_vocab_size(with_added_tokens=False)) > spec.vocab_size:
        complaints.append(
            f"the tokenizer has {size} tokens and the embedding only {spec.vocab_size}; is it this model's?"
        )
    generation, notes = with_turn_end(_generation(tokenizer, spec), tokenizer)
    if not (options.model_type or config.model_type):
        notes.insert(0, _inference_note(kind))
    # Other options start from the floats, and need not read the scales.
    in_fp8 = (section(document, "config") if is_nemo2 else document).get("fp8") and not options.quantization
    quantized = trained_in_fp8(archive, weights) if in_fp8 else None
    if in_fp8 and not quantized:
        notes.append('The model was trained in FP8, but kept no scales; quantization="fp8" calibrates some.')
    return Source(
        format="nemo",
        decoder=stack,
        tensors=weights.tensors,
        quantized=quantized,
        ignored=ignored,
        generation=generation,
        write_tokenizer=tokenizer.write,
        text_references=tokenizer.references,
        configs={config_name: archive.text(config_name)},
        complaints=complaints,
        notes=[*notes, *tokenizer.notes],
    )


def _archives_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix == ".nemo" and not path.name.startswith("."))


def _checkpoint(path: Path) -> Path:
    """A hub repository holds its checkpoint as one file among others."""
    if not path.is_dir() or (path / NEMO1_CONFIG).exists() or not (found := _archives_in(path)):
        return path
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise InvalidArgument("UNKNOWN_FORMAT", f"The source holds several checkpoints ({names}). Give one of them.")
    return found[0]


def _config_name(archive: Archive) -> str:
    for name in (NEMO1_CONFIG, NEMO2_CONFIG):
        if name in archive.names:
            return name
    if "context/io.json" in archive.names:
        raise InvalidArgument(
            "FILE_NOT_FOUND",
            f"{archive.label} has no {NEMO2_CONFIG}, and io.json lacks the defaults. Save it again with a later NeMo.",
        )
    advice = (
        " It looks like a qnemo archive; give it the suffix .qnemo." if "rank0.safetensors" in archive.names else ""
    )
    raise InvalidArgument("UNKNOWN_FORMAT", f"{archive.label} is no NeMo checkpoint: it has no {NEMO1_CONFIG}.{advice}")


def _refuse_adapter(archive: Archive, weights: Weights) -> None:
    if EMBEDDING not in weights.tensors and any(
        "adapter" in name or "prompt_table" in name for name in weights.tensors
    ):
        raise InvalidArgument(
            "SOURCE_IS_ADAPTER",
            f"{archive.label} is a LoRA adapter or a prompt table, not a model. Build its base model with "
            "max_lora_rank or max_virtual_tokens, then add it with put_lora or put_prompt_table.",
        )


def _tokenizer(archive: Archive, document: dict[str, Any], is_nemo2: bool, options: BuildOptions) -> Converted:
    if options.tokenizer:
        return named_tokenizer(Path(options.tokenizer))
    settings = nemo2_settings(document) if is_nemo2 else section(document, "tokenizer")
    tokenizer = find_tokenizer(archive.under("context") if is_nemo2 else archive, settings) or loose_tokenizer(archive)
    if tokenizer is None:
        raise missing_tokenizer(settings)
    return tokenizer


def _generation(tokenizer: Converted, spec: StackSpec) -> GenerationDefaults:
    end = tokenizer.id_of("eos")
    return GenerationDefaults(
        end_ids=() if end is None else (end,),
        pad_id=tokenizer.id_of("pad"),
        # The embedding is padded with rows that stand for no text.
        suppressed_ids=tuple(range(tokenizer.tokenizer.get_vocab_size(), spec.vocab_size)),
    )


def _inference_note(kind: str) -> str:
    bos = "start with a BOS token" if kind in _TYPES_WITH_BOS else "get no BOS token"
    return f"The model type is taken to be {kind}, so prompts {bos}. Set model_type if it is another."
