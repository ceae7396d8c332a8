"""Readers of source checkpoints. This module itself imports no torch."""

from collections.abc import Container, Sequence
from fnmatch import fnmatchcase

from builder_service.sources.quantized.schemes import SETTINGS_FILES
from model_formats.adapters.files import PEFT_CONFIG, wanted_put_files
from model_formats.sentence.files import MODULES_FILE, wanted_module_files

# A single file, or an index and the shards that it may name. The order is that of transformers, which leaves a stale
# index behind when it saves one file over shards.
WEIGHT_FILES = (
    ("model.safetensors", None),
    ("model.safetensors.index.json", "*.safetensors"),
    ("pytorch_model.bin", None),
    ("pytorch_model.bin.index.json", "*.bin"),
)
# Some releases of llm-compressor add this beside a single file, with an index of both.
_MTP_SHARD = "model_mtp.safetensors"
_TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_MODEL_CONFIGS = ("config.json", "generation_config.json")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "*.model")
TEKKEN = "tekken.json"
# A processor's settings for pictures or sound. Later releases of transformers write them into the second.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_OTHER_FORMATS = ("*.nemo", "*.qnemo", "model_config.yaml", "context/model.yaml", "dict.*.txt")
# Other copies of the weights that repositories keep beside the shards.
_NOT_SHARDS = ("consolidated*", "adapter_model.*", "training_args.bin", "optimizer*", "openvino_*")


def find_weights(names: Container[str]) -> tuple[str, str | None] | None:
    """The entry of `WEIGHT_FILES` that a folder with these files is read by."""
    entries = (WEIGHT_FILES[1], *WEIGHT_FILES) if _MTP_SHARD in names else WEIGHT_FILES
    return next((entry for entry in entries if entry[0] in names), None)


def wanted_files(names: Sequence[str]) -> list[str]:
    """Of the relative paths in a source, those that a build reads: one copy of the weights, no training state."""
    if "config.json" in names and (found := find_weights(names)):
        marker, shards = found
        weights = _shards(names, shards) if shards else []
        settings = _matching(names, (*SETTINGS_FILES, "adapter_config.json"))
        modules = wanted_module_files(names) if MODULES_FILE in names else []
        return sorted({marker, *weights, *settings, *modules, *_tokenizer_files(names)})
    if "adapter_config.json" in names and not _matching(names, _OTHER_FORMATS):
        # Enough to tell the user that this is an adapter.
        return ["adapter_config.json"]
    if "config.json" in names and not _matching(names, (*_OTHER_FORMATS, "rank*", "*/rank*")):
        # No weights that we read: enough to tell the user so.
        return ["config.json"]
    return [name for name in names if not name.startswith((".git/", ".cache/"))]


def is_shard(name: str, pattern: str) -> bool:
    return bool(_matching([name], [pattern]) and not _matching([name], _NOT_SHARDS))


def is_hugging_face(names: Sequence[str]) -> bool:
    return "config.json" in names and find_weights(names) is not None


def wanted_tokenizer_files(names: Sequence[str]) -> list[str]:
    """The same for the `tokenizer` option, whose location may hold a whole model."""
    if len(names) < 2:
        return list(names)
    return [*_tokenizer_files(names), *_matching(names, ("bpecodes", "code", "*.bpe"))]


def wanted_merge_files(names: list[str]) -> list[str]:
    """The same for `merge_lora`."""
    own = [*wanted_put_files(names), *adapter_tokenizer_files(names), *_matching(names, PROCESSOR_FILES)]
    return list(dict.fromkeys(own))


def adapter_tokenizer_files(names: Sequence[str]) -> list[str]:
    """A PEFT adapter may bring the tokenizer that it was trained with."""
    return [name for name in _tokenizer_files(names) if name not in _MODEL_CONFIGS] if PEFT_CONFIG in names else []


def has_vocabulary(names: Sequence[str]) -> bool:
    return bool(_matching(names, (*_VOCABULARIES, TEKKEN, "tokenizer.model.v*", "vocab.txt")))


def _shards(names: Sequence[str], pattern: str) -> list[str]:
    """Mistral's own name for its copy of the weights counts only where there is no other."""
    return [name for name in names if is_shard(name, pattern)] or _matching(names, [f"consolidated{pattern}"])


def _tokenizer_files(names: Sequence[str]) -> list[str]:
    spare = () if _matching(names, _VOCABULARIES) else (TEKKEN,)
    return _matching(names, (*_TOKENIZER_FILES, *_MODEL_CONFIGS, *spare))


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """`*` stays within one folder."""
    return [
        name
        for name in names
        if any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)
    ]
