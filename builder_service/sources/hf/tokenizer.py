"""A Hugging Face tokenizer, frozen as transformers runs it: its class and settings can override `tokenizer.json`."""

import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from builder_service.sources.hf.tokenizer_files import copy_clean
from builder_service.sources.text_references import (
    Codec,
    TextReferences,
    differences,
    sentencepiece_codec,
    tokenizers_codec,
)
from builder_service.sources.vocabulary.converted import Converted, invalid_tokenizer

# What decides how text is cut and joined. Settings add the rest: special tokens, and those around a prompt.
_PARTS = ("normalizer", "pre_tokenizer", "model", "decoder")


def load_tokenizer(location: Path) -> Converted:
    """`location` is a folder, or a lone `tokenizer.json`, `tekken.json` or SentencePiece model."""
    with tempfile.TemporaryDirectory() as scratch:
        copy_clean(location, Path(scratch))
        loaded = _load(Path(scratch))
        tokenizer = loaded.backend_tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        files, notes = _hold_to_files(loaded, Path(scratch))
    config = {role: token for role, token in loaded.special_tokens_map.items() if role.endswith("_token")}
    for name in ("chat_template", "response_template", "response_schema", "split_special_tokens"):
        if value := _setting(loaded, name):
            config[name] = value
    if _setting(loaded, "sanitize_control_tokens"):
        config |= {"sanitize_control_tokens": True, "chat_control_tokens": _control_tokens(loaded)}
    return Converted(tokenizer, config, TextReferences(loaded, tuple(files.items())), notes)


def _hold_to_files(loaded: Any, folder: Path) -> tuple[dict[str, Codec], list[str]]:
    """The folder's vocabulary, and notes. A class that cuts words otherwise than `tokenizer.json` was misnamed."""
    tokenizer = loaded.backend_tokenizer
    if not (folder / "tokenizer.json").exists():
        return _sentencepiece_files(folder, tokenizer), []
    try:
        own = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise invalid_tokenizer("tokenizer.json", error) from None
    own.no_truncation()
    own.no_padding()
    own.add_tokens([token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())])
    notes = []
    if any(differences(tokenizers_codec(tokenizer), tokenizers_codec(own))):
        for part in _PARTS:
            setattr(tokenizer, part, getattr(own, part))
        notes.append(f"transformers' {type(loaded).__name__} misreads tokenizer.json. The file itself is followed.")
    return {"tokenizer.json": tokenizers_codec(own)}, notes


def _sentencepiece_files(folder: Path, tokenizer: Tokenizer) -> dict[str, Codec]:
    found = list(folder.glob("*.model"))
    if len(found) != 1 or (folder / "vocab.json").exists():
        return {}
    try:
        return {found[0].name: sentencepiece_codec(found[0].read_bytes(), tokenizer)}
    except RuntimeError:  # tiktoken's ranks go by the same name.
        return {}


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
