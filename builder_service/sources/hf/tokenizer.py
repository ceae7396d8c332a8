"""A Hugging Face tokenizer, frozen as transformers runs it: its class and settings can override `tokenizer.json`."""

import json
import tempfile
from pathlib import Path
from typing import Any

from builder_service.sources import wanted_tokenizer_files
from builder_service.sources.vocabulary.converted import Converted, invalid_tokenizer
from service_core.textfiles import read_json, read_text, refuse_lfs_pointer

_VOCABULARIES = ("tokenizer.json", "vocab.json", "*.model")
_GENERIC_CLASS = "PreTrainedTokenizerFast"


def tokenizer_complaints(location: Path) -> list[str]:
    if location.is_file() or any(any(location.glob(pattern)) for pattern in _VOCABULARIES):
        return []
    return [
        "there is no tokenizer (tokenizer.json, vocab.json or a SentencePiece model); set the option tokenizer to "
        "the hub id or folder of the model that this one was trained from"
    ]


def load_tokenizer(location: Path) -> Converted:
    """`location` is a folder, or a lone `tokenizer.json` or SentencePiece model."""
    with tempfile.TemporaryDirectory() as scratch:
        _copy_clean(location, Path(scratch))
        loaded = _load(Path(scratch))
    tokenizer = loaded.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    config = {role: token for role, token in loaded.special_tokens_map.items() if role.endswith("_token")}
    if loaded.chat_template:
        config["chat_template"] = loaded.chat_template
    if getattr(loaded, "split_special_tokens", False):
        config["split_special_tokens"] = True
    if _setting(loaded, "sanitize_control_tokens"):
        config |= {"sanitize_control_tokens": True, "chat_control_tokens": _control_tokens(loaded)}
    return Converted(tokenizer, config)


def _setting(loaded: Any, name: str) -> Any:
    """A version of transformers that does not know a setting still keeps it."""
    return getattr(loaded, name, loaded.init_kwargs.get(name))


def _control_tokens(loaded: Any) -> list[str]:
    added, listed = loaded.added_tokens_decoder.values(), _setting(loaded, "chat_control_tokens")
    if listed is None:
        listed = [
            token.content for token in added if token.content.strip() and token.content in str(loaded.chat_template)
        ]
    return [token.content for token in added if token.special or token.content in listed]


def _copy_clean(location: Path, target: Path) -> None:
    """transformers trips over a byte order mark, and must never see a request for remote code."""
    if location.is_file():
        files = {"tokenizer.json" if location.suffix == ".json" else "tokenizer.model": location}
        kind = _GENERIC_CLASS if location.suffix == ".json" else "LlamaTokenizer"
        (target / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    else:
        names = [path.name for path in location.iterdir() if path.is_file()]
        files = {name: location / name for name in wanted_tokenizer_files(names)}
    for name, path in files.items():
        if name.endswith("config.json"):
            (target / name).write_text(json.dumps(_plain(read_json(path))), encoding="utf-8")
        elif name.endswith((".json", ".txt", ".jinja")):
            (target / name).write_text(read_text(path), encoding="utf-8")
        else:
            refuse_lfs_pointer(data := path.read_bytes(), name)
            (target / name).write_bytes(data)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    if "model_type" in settings:
        # Only these matter here, and another version of transformers may reject the rest of a model's config.
        kept = ("model_type", "tokenizer_class", "transformers_version")
        return {key: settings[key] for key in kept if key in settings and not isinstance(settings.get("encoder"), dict)}
    return {key: value for key, value in settings.items() if key != "auto_map" and not key.endswith("_file")}


def _load(folder: Path) -> Any:
    import transformers

    failures = []
    # The generic class serves a tokenizer.json whose own class this version of transformers does not have.
    loaders = [transformers.AutoTokenizer]
    loaders += [transformers.PreTrainedTokenizerFast] if (folder / "tokenizer.json").exists() else []
    for loader in loaders:
        try:
            loaded = loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            failures.append(f"{type(error).__name__}: {str(error).replace(str(folder), '.')[:300]}")
        else:
            if hasattr(loaded, "backend_tokenizer"):
                return loaded
            failures.append(f"{type(loaded).__name__} has no form for the tokenizers library")
    raise invalid_tokenizer("The source's tokenizer", failures[0])
