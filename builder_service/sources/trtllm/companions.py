"""What TensorRT-LLM's files leave out: the tokenizer, the generation defaults and the attention windows.

They come from the option `tokenizer`, best the repository of the original model, or else from beside the weights.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from builder_service.sources.end_tokens import with_turn_end
from builder_service.sources.hf.generation import TOKEN_KEYS, read_generation
from builder_service.sources.nemo.tokenizer import loose_tokenizer, named_tokenizer, qnemo_tokenizer
from builder_service.sources.vocabulary.converted import Converted
from model_formats.families.hf_config import HfConfig
from model_formats.generation_defaults import GenerationDefaults
from model_formats.nemo.archive import Archive, open_archive
from service_core.errors import InvalidArgument

_WITH_BOS = ("Llama", "Mistral", "Mixtral", "Gemma")


@dataclass(frozen=True)
class Companions:
    tokenizer: Converted
    generation: GenerationDefaults
    notes: list[str]
    # The original model's config.json, or nothing.
    original: Mapping[str, Any]

    def with_windows(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Upstream's converters leave a model's sliding windows to whoever starts the executor."""
        window = self.original.get("sliding_window")
        if config.get("runtime_defaults") or not window or self.original.get("use_sliding_window") is False:
            return dict(config)
        period = self.original.get("sliding_window_pattern") or (
            2 if self.original.get("model_type") == "gemma2" else 0
        )
        sliding = [kind == "sliding_attention" for kind in self.original.get("layer_types") or ()]
        sliding = sliding or ([True] * (period - 1) + [False] if period else [True])
        whole = self.original.get("max_position_embeddings") or config["max_position_embeddings"]
        return {**config, "runtime_defaults": {"max_attention_window": [window if on else whole for on in sliding]}}


def find_companions(
    root: Archive, location: str | None, decoder_config: Mapping[str, Any], settings: Archive | None = None
) -> Companions:
    """`location` is the option `tokenizer`. `settings` holds the original model's configs, if they are elsewhere."""
    tokenizer = _tokenizer(root, location)
    files = _settings_files(root, location)
    # A Hugging Face tokenizer frames prompts itself, and a bare vocabulary does not.
    bare = not {"tokenizer.json", "tokenizer_config.json"} & {Path(name).name for name in files.names}
    if bare and str(decoder_config.get("architecture")).startswith(_WITH_BOS):
        tokenizer.frame_prompts(first=tokenizer.id_of("bos"))
    files = settings or files
    original = files.json("config.json") if "config.json" in files.names else {}
    # Beside the weights, that file is TensorRT-LLM's own.
    original = {} if {"architecture", "pretrained_config"} & original.keys() else original
    own = {key: decoder_config[key] for key in TOKEN_KEYS if decoder_config.get(key) is not None}
    with tempfile.TemporaryDirectory() as scratch:
        files.extract({"generation_config.json"} & set(files.names), Path(scratch))
        generation, notes = read_generation(Path(scratch), HfConfig(own | original))
    if not generation.end_ids and (end := tokenizer.id_of("eos")) is not None:
        generation = replace(generation, end_ids=(end,))
    if not generation.end_ids:
        notes.append("No end token is known, so generation runs to max_tokens unless a request gives end_ids.")
    generation, end_notes = with_turn_end(generation, tokenizer)
    return Companions(tokenizer, generation, [*notes, *end_notes, *tokenizer.notes], original)


def _tokenizer(root: Archive, location: str | None) -> Converted:
    if location:
        return named_tokenizer(Path(location))
    if found := qnemo_tokenizer(root) or loose_tokenizer(_settings_files(root, None)):
        return found
    raise InvalidArgument(
        "TOKENIZER_NEEDED",
        "TensorRT-LLM's files hold no tokenizer. Set the option tokenizer to the hub id or folder of the model that "
        "they were made from, which also gives its end tokens and generation defaults.",
    )


def _settings_files(root: Archive, location: str | None) -> Archive:
    if location:
        return open_archive(Path(location)) if Path(location).is_dir() else Archive.of_file(Path(location))
    return root.under("tokenizer") if root.under("tokenizer").names else root
