"""fairseq translation models: a folder with a checkpoint, its dictionaries and its subword codes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from builder_service.sources.base import Source
from builder_service.sources.fairseq import family
from builder_service.sources.fairseq.checkpoint import find_checkpoint, read_checkpoint
from builder_service.sources.fairseq.dictionaries import (
    END,
    PAD,
    convert_dictionary,
    find_segmenter,
    is_sentencepiece,
    read_dictionary,
)
from builder_service.sources.fairseq.words import choose_words
from model_formats.generation_defaults import GenerationDefaults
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
        and (any(path.glob("dict.*.txt")) or (path / "model.pt").is_file())
        and not (path / "config.json").exists()
    )


def open_source(path: Path, options: BuildOptions) -> Source:
    checkpoint = read_checkpoint(find_checkpoint(path))
    tensors = checkpoint.tensors
    files = _dictionary_files(path, checkpoint.options)
    dictionaries = [read_dictionary(file) for file in files]
    segmenter = find_segmenter(Path(options.tokenizer) if options.tokenizer else path)
    source_tokenizer, tokenizer = (convert_dictionary(symbols, segmenter) for symbols in dictionaries)
    words = choose_words(checkpoint.options, dictionaries, options.word_tokenizer)
    for converted, moses in zip((source_tokenizer, tokenizer), words.moses, strict=False):
        converted.config["moses"] = moses

    def write_tokenizer(folder: Path) -> None:
        tokenizer.write(folder)
        if dictionaries[0] != dictionaries[1] or source_tokenizer.config != tokenizer.config:
            source_tokenizer.write(folder / "source")

    dtype = _HALF_DTYPES.get(max(tensors.values(), key=lambda tensor: tensor.nbytes).dtype, "float32")
    encoder = family.stack("encoder", checkpoint.options, tensors, len(dictionaries[0]), dtype)
    decoder = family.stack("decoder", checkpoint.options, tensors, len(dictionaries[1]), dtype)
    complaints, ignored = [*family.complaints(checkpoint.options), *words.complaints], list(_IGNORED)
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
            end_ids=(END,),
            pad_id=PAD,
            decoder_start_id=END,
            suppressed_ids=(PAD,),
            min_tokens=1,
            max_tokens=max(1, min(_DEFAULT_MAX_TOKENS, decoder.spec.max_positions - 1)),
            early_stopping="first",
        ),
        write_tokenizer=write_tokenizer,
        complaints=complaints,
        notes=[words.note] if words.moses or not is_sentencepiece(segmenter) else [],
    )


def _dictionary_files(folder: Path, options: Mapping[str, Any]) -> list[Path]:
    languages = [options.get("source_lang"), options.get("target_lang")]
    named = [folder / f"dict.{language}.txt" for language in languages]
    present = sorted(folder.glob("dict*.txt"))
    if all(file in present for file in named):
        return named
    if len({file.read_bytes() for file in present}) == 1 and options.get("share_all_embeddings"):
        return [present[0], present[0]]
    wanted = " and ".join(file.name for file in named) if all(languages) else "a source_lang and a target_lang"
    raise InvalidArgument(
        "FILE_NOT_FOUND",
        f"The checkpoint needs {wanted}; {folder.name} has {', '.join(f.name for f in present) or 'no dictionary'}. "
        "Copy the dictionaries from the data-bin folder that it was trained on.",
    )
