"""Readers of source checkpoints. This module itself imports no torch."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

# A single file, or an index and the shards that it may name. The order is that of transformers, which leaves a stale
# index behind when it saves one file over shards.
WEIGHT_FILES = (
    ("model.safetensors", None),
    ("model.safetensors.index.json", "*.safetensors"),
    ("pytorch_model.bin", None),
    ("pytorch_model.bin.index.json", "*.bin"),
)
_TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "config.json",
    "generation_config.json",
)
_OTHER_FORMATS = ("*.nemo", "*.qnemo", "model_config.yaml", "context/model.yaml", "dict.*.txt")
# Other copies of the weights that repositories keep beside the shards.
_NOT_SHARDS = ("consolidated*", "adapter_model.*", "training_args.bin", "optimizer*", "openvino_*")


def wanted_files(names: Sequence[str]) -> list[str]:
    """Of the relative paths in a source, those that a build reads: one copy of the weights, no training state."""
    for marker, shards in WEIGHT_FILES:
        if marker in names and "config.json" in names:
            weights = set(_matching(names, [shards] if shards else [])) - set(_matching(names, _NOT_SHARDS))
            settings = _matching(names, (*_TOKENIZER_FILES, "hf_quant_config.json", "adapter_config.json"))
            return sorted({marker, *weights, *settings})
    if "adapter_config.json" in names and not _matching(names, _OTHER_FORMATS):
        # Enough to tell the user that this is an adapter.
        return ["adapter_config.json"]
    if "config.json" in names and not _matching(names, (*_OTHER_FORMATS, "rank*", "*/rank*")):
        # No weights that we read: enough to tell the user so.
        return ["config.json"]
    return [name for name in names if not name.startswith((".git/", ".cache/"))]


def is_hugging_face(names: Sequence[str]) -> bool:
    return "config.json" in names and any(marker in names for marker, _ in WEIGHT_FILES)


def wanted_tokenizer_files(names: Sequence[str]) -> list[str]:
    """The same for the `tokenizer` option, whose location may hold a whole model."""
    return _matching(names, (*_TOKENIZER_FILES, "bpecodes", "code", "*.bpe")) if len(names) > 1 else list(names)


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """`*` stays within one folder."""
    return [
        name
        for name in names
        if any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)
    ]
