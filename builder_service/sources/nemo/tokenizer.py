"""The tokenizer that a NeMo config names, or that the user names in its place."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken

from builder_service.sources import TEKKEN, wanted_tokenizer_files
from builder_service.sources.hf.tokenizer import load_tokenizer
from builder_service.sources.vocabulary.byte_level import TiktokenOptions, convert_gpt2, convert_tiktoken
from builder_service.sources.vocabulary.converted import Converted, invalid_tokenizer
from builder_service.sources.vocabulary.sentencepiece import convert_sentencepiece
from model_formats.nemo.archive import Archive, open_archive
from model_formats.nemo.documents import class_name, section
from service_core.errors import InvalidArgument

_QNEMO_SETTINGS = "tokenizer_config.yaml"
_HF_SETTINGS = "tokenizer_config.json"
_HASH = re.compile(r"^[0-9a-f]{32}_")
_NEMO2_LIBRARIES = {
    "AutoTokenizer": "huggingface",
    "SentencePieceTokenizer": "sentencepiece",
    "TiktokenTokenizer": "tiktoken",
}
_NEMO2_KEYS = {"model_path": "model", "pretrained_model_name": "type", "merges_file": "merge_file"}


def nemo2_settings(document: Mapping[str, Any]) -> dict[str, Any]:
    """Under the keys of NeMo 1."""
    settings = {_NEMO2_KEYS.get(key, key): value for key, value in section(document, "tokenizer").items()}
    if "_target_" in settings:
        settings.setdefault("library", _NEMO2_LIBRARIES.get(class_name(settings), class_name(settings)))
    return settings


def find_tokenizer(archive: Archive, settings: Mapping[str, Any]) -> Converted | None:
    """None if the checkpoint does not carry its files."""
    converted = _configured(archive, settings)
    if converted:
        _add_special_tokens(converted, settings)
    return converted


def qnemo_tokenizer(archive: Archive) -> Converted | None:
    """ModelOpt saves the `tokenizer` section of the NeMo config as a file of its own."""
    if _QNEMO_SETTINGS not in archive.names:
        return None
    return find_tokenizer(archive, nemo2_settings({"tokenizer": archive.yaml(_QNEMO_SETTINGS)}))


def loose_tokenizer(folder: Archive) -> Converted | None:
    """From files that no config describes."""
    if {"tokenizer.json", TEKKEN, _HF_SETTINGS} & set(folder.names):
        return _hugging_face(folder)
    vocabulary, merges = (_only(folder, pattern) for pattern in (r".*vocab[^/]*\.json", r".*merges\.txt"))
    if vocabulary and merges:
        return convert_gpt2(folder.json(vocabulary), folder.text(merges), folder.label)
    if model := _only(folder, r"[^/]*\.model"):
        return convert_sentencepiece(bytes(folder.data(model)), folder.describe(model))
    return None


def named_tokenizer(location: Path) -> Converted:
    if location.is_dir():
        converted = loose_tokenizer(open_archive(location))
        if converted is None:
            raise invalid_tokenizer(
                location.name, "it has no tokenizer.json, vocab.json with merges.txt, or .model file"
            )
        return converted
    file = Archive.of_file(location)
    if location.suffix != ".json":
        return convert_sentencepiece(bytes(file.data(location.name)), location.name)
    text = file.text(location.name)
    if text.lstrip().startswith("["):
        return convert_tiktoken(text, location.name, TiktokenOptions())
    return load_tokenizer(location)


def missing_tokenizer(settings: Mapping[str, Any]) -> InvalidArgument:
    name = settings.get("type")
    advice = f"tokenizer={name}" if settings.get("library") == "huggingface" and name else "the option tokenizer"
    if "gpt2" in str(name).lower() or "megatron-gpt" in str(name):
        advice = "tokenizer=openai-community/gpt2"
    described = ", ".join(f"{key} {settings[key]}" for key in ("library", "type", "model") if key in settings)
    return InvalidArgument(
        "TOKENIZER_NEEDED",
        f"The checkpoint does not carry a tokenizer that can be read ({described or 'its config names none'}). "
        f"Set {advice}: a hub id, a folder, or a SentencePiece, tiktoken or tokenizer.json file.",
    )


def _configured(archive: Archive, settings: Mapping[str, Any]) -> Converted | None:
    library, kind = settings.get("library"), str(settings.get("type", ""))
    model, vocabulary, merges = (_member(archive, settings.get(key)) for key in ("model", "vocab_file", "merge_file"))
    if model and (library == "sentencepiece" or "SentencePiece" in kind):
        return convert_sentencepiece(bytes(archive.data(model)), archive.describe(model))
    if vocabulary and library == "tiktoken":
        try:
            options = msgspec.convert(settings, TiktokenOptions)
        except msgspec.ValidationError as error:
            raise invalid_tokenizer("The config's tiktoken tokenizer", error) from None
        return convert_tiktoken(archive.text(vocabulary), archive.describe(vocabulary), options)
    if library == "huggingface" and (folder := archive.under(_last_part(kind))).names:
        return _hugging_face(folder)
    if vocabulary and merges and library in ("megatron", "huggingface"):
        return convert_gpt2(archive.json(vocabulary), archive.text(merges), archive.describe(vocabulary))
    return None


def _last_part(reference: object) -> str:
    return re.split(r"[:/\\]", str(reference).rstrip("/"))[-1]


def _member(archive: Archive, reference: object) -> str | None:
    """A reference may be a path on the machine that trained the model, so only its ending counts."""
    name = _last_part(reference)
    if reference is None or name in archive.names:
        return name if reference else None
    return _only(archive, rf"(?:.*/)?(?:[0-9a-f]{{32}}_)*{re.escape(_HASH.sub('', name))}") or _only(
        archive, rf".*_{re.escape(name)}"
    )


def _only(archive: Archive, pattern: str) -> str | None:
    found = [name for name in archive.names if re.fullmatch(pattern, name) and not name.startswith("._")]
    return found[0] if len(found) == 1 else None


def _hugging_face(folder: Archive) -> Converted:
    with tempfile.TemporaryDirectory() as scratch:
        folder.extract(wanted_tokenizer_files(sorted(folder.names)), Path(scratch))
        converted = load_tokenizer(Path(scratch))
        if _lost_its_prefix(converted, folder):
            settings = folder.json(_HF_SETTINGS) | {"add_prefix_space": True}
            Path(scratch, _HF_SETTINGS).write_text(json.dumps(settings), encoding="utf-8")
            converted = load_tokenizer(Path(scratch))
        return converted


def _lost_its_prefix(converted: Converted, folder: Archive) -> bool:
    """transformers 4 takes `add_prefix_space: null` for false. Version 5 and SentencePiece do add the space."""
    return (
        {"tokenizer.model", _HF_SETTINGS} <= set(folder.names)
        and folder.json(_HF_SETTINGS).get("add_prefix_space", False) is None
        and getattr(converted.tokenizer.pre_tokenizer, "prepend_scheme", None) == "never"
    )


def _add_special_tokens(converted: Converted, settings: Mapping[str, Any]) -> None:
    """NeMo finds these in prompts, and gives those that are new the next free ids."""
    listed = settings.get("special_tokens") if settings.get("library") != "tiktoken" else None
    named = {key: value for key, value in settings.items() if key.endswith("_token")} | section(
        settings, "special_tokens"
    )
    groups = [*named.values(), listed, settings.get("additional_special_tokens")]
    tokens = [token for group in groups for token in (group if isinstance(group, list) else [group])]
    special = not converted.config.get("split_special_tokens")
    converted.tokenizer.add_tokens(
        [AddedToken(token, normalized=False, special=special) for token in tokens if isinstance(token, str) and token]
    )
    converted.config |= {key: token for key, token in named.items() if isinstance(token, str)}
