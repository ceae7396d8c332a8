"""Which files hold a Hugging Face model's tokenizer, and a copy of them that is safe to show transformers."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

from builder_service.sources import TEKKEN, adapter_tokenizer_files, has_vocabulary, wanted_tokenizer_files
from builder_service.sources.vocabulary.byte_level import convert_moonshot
from builder_service.sources.vocabulary.converted import invalid_tokenizer
from builder_service.sources.vocabulary.tekken import convert_tekken
from service_core.locations.paths import list_files
from service_core.options.build import BuildOptions
from service_core.textfiles import read_json, read_text, refuse_lfs_pointer

SETTINGS = "tokenizer_config.json"
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_MOONSHOT_FILE, _MOONSHOT_CLASS = "tiktoken.model", "TikTokenTokenizer"
# The settings that may hold text. Any other could name a file to read or code to run.
_TEXT_SETTINGS = re.compile(
    r".*_(tokens?|template|schema|side|lang)|added_tokens_decoder|tokenizer_class|model_input_names"
    r"|language|language_codes|task|errors|prepend_scheme"
)


class _Added(msgspec.Struct):
    content: str
    special: bool = False


def find_tokenizer(folder: Path, options: BuildOptions) -> tuple[Path, list[str]]:
    """Its location, and notes for the user. A merged adapter was trained with its own, if it has one."""
    if options.tokenizer:
        return Path(options.tokenizer), []
    adapter = Path(options.merge_lora or folder)
    present = list_files(adapter) if adapter != folder and adapter.is_dir() else []
    names = sorted(adapter_tokenizer_files(present))
    if SETTINGS in names and has_vocabulary(names):
        return adapter, ["The tokenizer is the adapter's own. To use another, set tokenizer."]
    if names:
        return folder, [f"The model's own tokenizer is used, since the adapter has only {', '.join(names)}."]
    return folder, []


def tokenizer_complaints(location: Path) -> list[str]:
    if location.is_file() or has_vocabulary(list_files(location)):
        return []
    return [
        "there is no tokenizer (tokenizer.json, tekken.json, vocab.json or a SentencePiece model); set the option "
        "tokenizer to the hub id or folder of the model that this one was trained from"
    ]


def read_settings(location: Path) -> dict[str, Any]:
    return read_json(location / SETTINGS) if (location / SETTINGS).is_file() else {}


def copy_clean(location: Path, target: Path) -> None:
    """transformers trips over a byte order mark, and must never be told of other files or of remote code."""
    files = _files(location)
    for name, path in files.items():
        (target / name).parent.mkdir(exist_ok=True)
        if name == "config.json":
            _write_json(target / name, _model_settings(read_json(path)))
        elif name in (SETTINGS, "special_tokens_map.json"):
            _write_json(target / name, _harmless(read_json(path)))
        elif name.endswith((".json", ".txt", ".jinja")):
            (target / name).write_text(read_text(path), encoding="utf-8")
        else:
            refuse_lfs_pointer(data := path.read_bytes(), name)
            (target / name).write_bytes(data)
    settings = read_settings(target)
    if location.is_file():
        settings["tokenizer_class"] = _GENERIC_CLASS if location.suffix == ".json" else "LlamaTokenizer"
    if TEKKEN in files:
        # transformers reads it in ways that depend on its version and on other libraries.
        converted = convert_tekken(read_text(target / TEKKEN), TEKKEN)
        settings = converted.config | settings | _replace_vocabulary(target / TEKKEN, converted.tokenizer)
    if settings.get("tokenizer_class") == _MOONSHOT_CLASS and _MOONSHOT_FILE in files and "tokenizer.json" not in files:
        # Only the class's own code says how words are cut, and transformers would cut them as for GPT-4.
        tokenizer = convert_moonshot(read_text(target / _MOONSHOT_FILE), _MOONSHOT_FILE, _added_tokens(settings))
        settings |= _replace_vocabulary(target / _MOONSHOT_FILE, tokenizer)
    if "chat_template.json" in files and not settings.get("chat_template"):
        # Where older processors keep it. A .jinja file still comes first.
        settings["chat_template"] = read_json(target / "chat_template.json").get("chat_template")
    if settings:
        _write_json(target / SETTINGS, settings)


def _replace_vocabulary(path: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Put a tokenizer.json in its place, and give the settings with which transformers reads that as it is."""
    path.unlink()
    path.with_name("config.json").unlink(missing_ok=True)
    tokenizer.save(str(path.with_name("tokenizer.json")))
    return {"tokenizer_class": _GENERIC_CLASS}


def _files(location: Path) -> dict[str, Path]:
    """By the names under which transformers looks for them."""
    if location.is_file():
        name = "tokenizer.json" if location.suffix == ".json" else "tokenizer.model"
        return {TEKKEN if location.name == TEKKEN else name: location}
    files = {name: location / name for name in wanted_tokenizer_files(list_files(location))}
    versions = sorted(name for name in files if name.startswith("tokenizer.model.v"))
    if versions:
        files.setdefault("tokenizer.model", files[versions[-1]])
    return {name: path for name, path in files.items() if name not in versions}


def _added_tokens(settings: dict[str, Any]) -> dict[int, AddedToken]:
    try:
        listed = msgspec.convert(settings.get("added_tokens_decoder") or {}, dict[int, _Added], str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid_tokenizer(SETTINGS, f"added_tokens_decoder is malformed ({error})") from None
    return {token: AddedToken(one.content, normalized=False, special=one.special) for token, one in listed.items()}


def _model_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Only these matter here, and another version of transformers may reject the rest."""
    kept = () if isinstance(config.get("encoder"), dict) else ("model_type", "tokenizer_class", "transformers_version")
    return {key: config[key] for key in kept if key in config}


def _harmless(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if _TEXT_SETTINGS.fullmatch(key) or not isinstance(value, str | list | dict)
    }


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values), encoding="utf-8")
