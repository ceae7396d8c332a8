"""fairseq translation models: a folder with a checkpoint, its dictionaries and its subword codes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from builder_service.sources.base import Source
from builder_service.sources.fairseq import family
from builder_service.sources.fairseq.checkpoint import find_checkpoint, read_checkpoint
from builder_service.sources.fairseq.dictionaries import (
    PAD,
    convert_dictionary,
    find_dictionaries,
    find_segmenter,
    is_sentencepiece,
    read_dictionary,
)
from builder_service.sources.fairseq.languages import choose_direction, read_framing, task_complaints
from builder_service.sources.fairseq.words import choose_words
from model_formats.generation_defaults import GenerationDefaults
from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions, Dtype

_HALF_DTYPES: dict[torch.dtype, Dtype] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_IGNORED = (
    "*.version",
    "*._float_tensor",
    # Release 0.12.2 saves buffers of a fast path that it fills only when it runs.
    *(
        f"encoder.layers.*[0-9].{name}_{part}"
        for name in ("in_proj", "out_proj", "fc1", "fc2")
        for part in ("weight", "bias")
    ),
)
_DEFAULT_MAX_TOKENS = 200


def detect(path: Path) -> bool:
    return (
        path.is_dir()
        and (any(path.glob("*dict.*.txt")) or (path / "model.pt").is_file())
        and not (path / "config.json").exists()
    )


def open_source(path: Path, options: BuildOptions) -> Source:
    checkpoint = read_checkpoint(find_checkpoint(path))
    settings = choose_direction(checkpoint.options, options)
    framing = read_framing(settings, path)
    tensors = _tensors_of_pair(checkpoint.tensors, settings)
    files = find_dictionaries(path, settings)
    dictionaries = [list(dict.fromkeys([*read_dictionary(file), *framing.added])) for file in files]
    segmenter = find_segmenter(Path(options.tokenizer) if options.tokenizer else path)
    source_tokenizer, tokenizer = (convert_dictionary(symbols, segmenter, framing.added) for symbols in dictionaries)
    same = dictionaries[0] == dictionaries[1]
    for converted in (source_tokenizer, tokenizer) if same else (source_tokenizer,):
        converted.frame_prompts(*_ids(dictionaries[0], framing.first, framing.last, framing.tag))
    start, forced, end = _ids(dictionaries[1], framing.start, framing.forced, framing.end)
    words = choose_words(settings, dictionaries, options.word_tokenizer)
    for converted, moses in zip((source_tokenizer, tokenizer), words.moses, strict=False):
        converted.config["moses"] = moses

    def write_tokenizer(folder: Path) -> None:
        tokenizer.write(folder)
        if not same or source_tokenizer.config != tokenizer.config:
            source_tokenizer.write(folder / "source")

    dtype = _HALF_DTYPES.get(max(tensors.values(), key=lambda tensor: tensor.nbytes).dtype, "float32")
    encoder = family.stack("encoder", settings, tensors, len(dictionaries[0]), dtype)
    decoder = family.stack("decoder", settings, tensors, len(dictionaries[1]), dtype)
    complaints, ignored = [*family.complaints(settings), *words.complaints], list(_IGNORED)
    for side, file, stack in zip(("encoder", "decoder"), files, (encoder, decoder), strict=True):
        embedding = tensors.get(f"{side}.embed_tokens.weight")
        if embedding and embedding.shape[:1] != (stack.spec.vocab_size,):
            complaints.append(
                f"{file.name} gives {stack.spec.vocab_size} ids, and the {side}'s embedding has shape "
                f"{list(embedding.shape)}; use the dictionary that the model was trained with"
            )
        if stack.spec.norm_position == "pre" and not stack.spec.final_norm:
            ignored.append(f"{side}.layer_norm.*")
    if decoder.spec.tied_head:
        ignored.append("decoder.output_projection.weight")
    if options.model_type:
        complaints.append("model_type applies to NeMo checkpoints only; leave it unset")
    return Source(
        format="fairseq",
        encoder=encoder,
        decoder=decoder,
        tensors=tensors,
        ignored=ignored,
        generation=GenerationDefaults(
            end_ids=(end,),
            pad_id=PAD,
            decoder_start_id=start,
            forced_first_id=forced,
            suppressed_ids=(PAD,),
            min_tokens=1,
            max_tokens=max(1, min(_DEFAULT_MAX_TOKENS, decoder.spec.max_positions - 1)),
            early_stopping="first",
        ),
        write_tokenizer=write_tokenizer,
        complaints=complaints,
        notes=[words.note] if words.moses or not is_sentencepiece(segmenter) else [],
    )


def _tensors_of_pair(tensors: dict[str, LazyTensor], settings: Mapping[str, Any]) -> dict[str, LazyTensor]:
    if settings.get("task") != "multilingual_translation" or task_complaints(settings):
        return tensors
    prefix = f"models.{settings['source_lang']}-{settings['target_lang']}."
    if own := {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}:
        return own
    raise InvalidArgument("MISSING_TENSOR", f"The checkpoint has no tensor whose name begins with {prefix}")


def _ids(symbols: list[str], *wanted: str | None) -> list[Any]:
    if absent := [symbol for symbol in wanted if symbol and symbol not in symbols]:
        raise InvalidArgument("INVALID_CONFIG", f"The checkpoint's options call for {absent[0]}, but never define it.")
    return [symbols.index(symbol) if symbol else None for symbol in wanted]
