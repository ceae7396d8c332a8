"""The direction in which a checkpoint translates, and the tokens by which a multilingual one is told of it."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from service_core.textfiles import read_text

BEGIN, END = "<s>", "</s>"
_MASK = "<mask>"
_LANGUAGES_NAMED = 12


class Framing(NamedTuple):
    """By their symbols."""

    # What the task adds to each dictionary, in order.
    added: tuple[str, ...] = ()
    # Before a source, at its end, and after that.
    first: str | None = None
    last: str = END
    tag: str | None = None
    # What the decoder starts from, is made to write first, and stops at.
    start: str = END
    forced: str | None = None
    end: str = END


def choose_direction(options: Mapping[str, Any], requested: BuildOptions) -> dict[str, Any]:
    """The checkpoint's options, with `source_lang` and `target_lang` as this build has them."""
    pairs = [pair.partition("-")[::2] for pair in _listed(options.get("lang_pairs"))]
    chosen = {}
    for side, key in enumerate(("source_lang", "target_lang")):
        trained = sorted({pair[side] for pair in pairs}) or _listed(options.get(key))
        asked = getattr(requested, key)
        if asked and trained and not pairs and asked not in trained:
            raise InvalidArgument("INVALID_OPTIONS", f"{key} is {asked}, but the checkpoint's is {trained[0]}.")
        if language := asked or options.get(key) or (trained[0] if len(trained) == 1 else None):
            chosen[key] = str(language)
        elif pairs:
            raise InvalidArgument(
                "LANGUAGE_REQUIRED", f"The checkpoint is multilingual. Set {key} to one of {_some(trained)}."
            )
    return {**options, **chosen}


def read_framing(options: Mapping[str, Any], folder: Path) -> Framing:
    """`options` have their direction. A task that is not supported has no framing."""
    frame = _TASKS.get(str(options.get("task")))
    return frame(options, folder) if frame and not task_complaints(options) else Framing()


def task_complaints(options: Mapping[str, Any]) -> list[str]:
    task = str(options.get("task", "translation"))
    if task not in _TASKS:
        return [f"task={task} is not supported; these are: {', '.join(_TASKS)}"]
    if task == "multilingual_translation" and not options.get("lang_pairs"):
        return [f"task={task} needs the checkpoint's lang_pairs"]
    return []


def file_named(options: Mapping[str, Any], key: str, folder: Path) -> Path | None:
    """An option holds a path on the machine that trained the model, so only its ending counts."""
    file = folder / PurePosixPath(str(options.get(key, ""))).name
    return file if file in folder.iterdir() and file.is_file() else None


def _one_model_for_each_pair(options: Mapping[str, Any], folder: Path) -> Framing:
    source, target = options.get("source_lang"), options.get("target_lang")
    if f"{source}-{target}" not in (pairs := _listed(options.get("lang_pairs"))):
        raise InvalidArgument("INVALID_OPTIONS", f"The checkpoint has no model {source}-{target}, only {_some(pairs)}.")
    encoder, decoder = options.get("encoder_langtok"), options.get("decoder_langtok")
    return Framing(
        added=tuple(f"__{language}__" for language in _paired(options) if encoder or decoder),
        last=f"__{source if encoder == 'src' else target}__" if encoder else END,
        start=f"__{target}__" if decoder else END,
    )


def _one_model_for_all(options: Mapping[str, Any], folder: Path) -> Framing:
    languages, is_mbart = _languages(options, folder), options.get("lang_tok_style") == "mbart"
    source, target = _require_known(options, languages)

    def token(language: str, kind: str) -> str:
        name = language + next((f"_{data}" for data in ("dae", "mined") if kind.endswith(data)), "")
        return f"[{name}]" if is_mbart else f"__{name}__"

    kinds = _listed(options.get("langtoks_specs")) or ["main"]
    added = [token(language, kind) for kind in kinds for language in languages]
    added += [_MASK] if is_mbart or "mono_dae" in str(options.get("extra_data")) else []
    encoder, decoder = _token_kinds(options)
    told = token(source if encoder.startswith("src") else target, encoder) if encoder else None
    asked = token(target, decoder) if decoder else None
    if options.get("lang_tok_replacing_bos_eos"):
        return Framing(tuple(added), last=told or END, start=asked or END)
    return Framing(tuple(added), first=told, forced=asked)


def _fine_tuned_mbart(options: Mapping[str, Any], folder: Path) -> Framing:
    languages = _listed(options.get("langs"))
    source, target = _require_known(options, languages)
    return Framing(
        added=(*(f"[{language}]" for language in languages), _MASK),
        first=BEGIN if options.get("prepend_bos") else None,
        tag=f"[{source}]",
        start=f"[{target}]",
        end=f"[{target}]",
    )


_TASKS = {
    "translation": None,
    "multilingual_translation": _one_model_for_each_pair,
    "translation_multi_simple_epoch": _one_model_for_all,
    "translation_from_pretrained_bart": _fine_tuned_mbart,
}


def _token_kinds(options: Mapping[str, Any]) -> tuple[str, str]:
    """Which language's token the encoder and the decoder get, such as `src` and `tgt`. Empty for none."""
    flags = options.get("encoder_langtok"), "tgt" if options.get("decoder_langtok") else None
    table = options.get("langtoks", {})
    kinds = table.get("main", flags) if isinstance(table, dict) else None
    if not isinstance(kinds, list | tuple) or len(kinds) != 2:
        raise InvalidArgument("INVALID_CONFIG", f"The checkpoint's langtoks, {table!r:.80}, cannot be read.")
    return str(kinds[0] or ""), str(kinds[1] or "")


def _languages(options: Mapping[str, Any], folder: Path) -> list[str]:
    """In the order of their tokens' ids."""
    if not options.get("lang_dict"):
        return _listed(options.get("langs")) or _paired(options)
    named = file_named(options, "lang_dict", folder)
    files = [named] if named else list(folder.glob("*langs*.txt"))
    if len(files) != 1:
        raise InvalidArgument(
            "FILE_NOT_FOUND",
            f"The ids of the checkpoint's languages follow their order in {options['lang_dict']}. "
            f"Copy that file into {folder.name}.",
        )
    return read_text(files[0]).split()


def _require_known(options: Mapping[str, Any], languages: list[str]) -> tuple[str, str]:
    for key in ("source_lang", "target_lang"):
        if options.get(key) not in languages:
            raise InvalidArgument(
                "INVALID_OPTIONS", f"{key} is {options.get(key)}; the checkpoint's languages are {_some(languages)}."
            )
    return options["source_lang"], options["target_lang"]


def _paired(options: Mapping[str, Any]) -> list[str]:
    return sorted({language for pair in _listed(options.get("lang_pairs")) for language in pair.split("-")})


def _listed(value: object) -> list[str]:
    """fairseq keeps a list as typed, with commas, until it first needs it."""
    entries = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else ()
    return [entry for entry in entries if isinstance(entry, str) and entry]


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _LANGUAGES_NAMED} more" if len(names) > _LANGUAGES_NAMED else ""
    return ", ".join(names[:_LANGUAGES_NAMED]) + rest
