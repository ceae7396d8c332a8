"""A Hugging Face tokenizer, frozen as transformers runs it: its class and settings can override `tokenizer.json`."""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from builder_service.sources.hf.tokenizer_ends import follow_setting
from builder_service.sources.hf.tokenizer_files import copy_clean, read_settings
from builder_service.sources.text_references import (
    Codec,
    TextReferences,
    differences,
    sentencepiece_codec,
    tokenizers_codec,
)
from builder_service.sources.vocabulary.converted import Converted, invalid_tokenizer
from builder_service.sources.vocabulary.sentencepiece import convert_sentencepiece, renumber_sentencepiece
from builder_service.sources.vocabulary.word_rules import restore_word_rule, word_rules

# What decides how text is cut and joined. Settings add the rest: special tokens, and those around a prompt.
_PARTS = ("normalizer", "pre_tokenizer", "model", "decoder")
_GUESSED_WORDS = (
    "The tokenizer is a file of tiktoken ranks, which does not say how text is cut into words, so transformers' rule "
    "is used. If the model has another, set tokenizer to a folder with its tokenizer.json."
)


class _Vocabulary(NamedTuple):
    name: str
    # As its own library runs it.
    codec: Codec
    # As a tokenizer with the loaded one's ids, if it can have those.
    open: Callable[[], Tokenizer | None]
    # If it states any.
    word_rules: Sequence[str] = ()
    notes: Sequence[str] = ()


def load_tokenizer(location: Path) -> Converted:
    """`location` is a folder, or a lone `tokenizer.json`, `tekken.json` or SentencePiece model."""
    with tempfile.TemporaryDirectory() as scratch:
        copy_clean(location, Path(scratch))
        loaded = _load(Path(scratch))
        tokenizer = loaded.backend_tokenizer
        _end_training(tokenizer)
        files, notes = _hold_to_file(loaded, Path(scratch))
        # DeepSeek asks for its BOS only there. An `add_eos_token` is left from training, and would end each prompt.
        notes += follow_setting(loaded, read_settings(Path(scratch)), "bos")
    config = {role: token for role, token in loaded.special_tokens_map.items() if role.endswith("_token")}
    for name in ("chat_template", "response_template", "response_schema", "split_special_tokens"):
        if value := _setting(loaded, name):
            config[name] = value
    if _setting(loaded, "sanitize_control_tokens"):
        config |= {"sanitize_control_tokens": True, "chat_control_tokens": _control_tokens(loaded)}
    return Converted(tokenizer, config, TextReferences(loaded, tuple(files.items())), notes)


def _hold_to_file(loaded: Any, folder: Path) -> tuple[dict[str, Codec], list[str]]:
    """The folder's vocabulary, and notes. A class that cuts words otherwise than the file does gives way to it."""
    tokenizer = loaded.backend_tokenizer
    file = _json_file(folder, tokenizer) if (folder / "tokenizer.json").exists() else _model_file(folder, tokenizer)
    if file is None:
        return {}, [_GUESSED_WORDS] if _has_only_ranks(folder) else []
    notes = []
    # Two rules may differ only in a script that no sample text has.
    has_other_rules = file.word_rules and file.word_rules != word_rules(tokenizer)
    if (has_other_rules or any(differences(tokenizers_codec(tokenizer), file.codec))) and (own := file.open()):
        for part in _PARTS:
            setattr(tokenizer, part, getattr(own, part))
        notes.append(f"transformers' {type(loaded).__name__} misreads {file.name}. The file itself is followed.")
    return {file.name: file.codec}, list(file.notes or notes)


def _has_only_ranks(folder: Path) -> bool:
    ranks = (re.match(rb"[A-Za-z0-9+/=]+ 0\r?\n", path.read_bytes()) for path in folder.glob("*.model"))
    return not (folder / "vocab.json").exists() and any(ranks)


def _json_file(folder: Path, tokenizer: Tokenizer) -> _Vocabulary:
    try:
        own = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise invalid_tokenizer("tokenizer.json", error) from None
    _end_training(own)
    own.add_tokens([token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())])
    notes = restore_word_rule(own)
    return _Vocabulary("tokenizer.json", tokenizers_codec(own), lambda: own, word_rules(own), notes)


def _model_file(folder: Path, tokenizer: Tokenizer) -> _Vocabulary | None:
    found = list(folder.glob("*.model"))
    if len(found) != 1 or (folder / "vocab.json").exists():
        return None
    name, data = found[0].name, found[0].read_bytes()
    try:
        codec = sentencepiece_codec(data, tokenizer)
    except RuntimeError:  # tiktoken's ranks go by the same name.
        return None

    def with_the_same_ids() -> Tokenizer | None:
        ids = tokenizer.get_vocab(with_added_tokens=False)
        unknown = ids.get(convert_sentencepiece(data, name).config["unk_token"], 0)
        own = renumber_sentencepiece(data, name, sorted(ids, key=ids.__getitem__), unknown)
        return own if own.get_vocab() == ids else None

    return _Vocabulary(name, codec, with_the_same_ids)


def _end_training(tokenizer: Tokenizer) -> None:
    """These are saved with a tokenizer, and would cut a prompt, pad it, or split its words at random."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None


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
