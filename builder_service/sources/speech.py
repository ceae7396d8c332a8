"""A Hugging Face folder of Whisper: the model, and the tokens by which it is prompted."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from builder_service.sources import hf
from builder_service.sources.base import Source
from model_formats.families.hf_config import HfConfig
from model_formats.speech import Speech, write_speech
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from service_core.textfiles import read_json

_LEAST_MULTILINGUAL_VOCABULARY = 51865
# Applied here, or of use only for the timestamps of single words.
_OWN_SETTINGS = re.compile(
    "generation setting (begin_suppress_tokens|forced_decoder_ids|is_multilingual|lang_to_id|task_to_id|language|task"
    "|max_initial_timestamp_index|no_timestamps_token_id|prev_sot_token_id|alignment_heads|condition_on_prev_tokens)="
)
# With these, transformers retries a window at a higher temperature, drops it as silence, or prompts the next with it.
_NOT_HONOURED = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold", "condition_on_prev_tokens")


def detect(folder: Path) -> bool:
    return (folder / "config.json").is_file() and read_json(folder / "config.json").get("model_type") == "whisper"


def open_source(folder: Path, options: BuildOptions) -> Source:
    source = hf.open_source(folder, options)
    if source.complaints:
        return source
    assert source.encoder
    config, file = HfConfig(read_json(folder / "config.json")), folder / "generation_config.json"
    settings = HfConfig(read_json(file), label=file.name) if file.exists() else config
    vocab_size, positions = source.decoder.spec.vocab_size, source.encoder.spec.max_positions
    speech = _speech(settings, config, source.text_references.pretrained, vocab_size)
    calibrated = options.quantization in ("fp8", "int4-gptq") or options.kv_cache_quantization
    found = {
        f"max_input_len must be Whisper's window, {positions}": options.max_input_len not in (None, positions),
        "max_virtual_tokens: Whisper takes no prompt table": options.max_virtual_tokens,
        "fp8 and int4-gptq are calibrated on texts, which Whisper does not read; use quantization=int8": calibrated,
        f"task={options.task}: Whisper only generates": options.task not in (None, "generate"),
    }

    def write_tokenizer(target: Path) -> None:
        source.write_tokenizer(target)
        write_speech(target, speech)

    return dataclasses.replace(
        source,
        write_tokenizer=write_tokenizer,
        complaints=[*settings.complaints, *(complaint for complaint, applies in found.items() if applies)],
        notes=[note for note in source.notes if not _OWN_SETTINGS.search(note)],
    )


def _speech(settings: HfConfig, config: HfConfig, tokenizer: Any, vocab_size: int) -> Speech:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    vocabulary = {text: token for text, token in tokenizer.get_vocab().items() if token < vocab_size}

    def token(name: str) -> int:
        if f"<|{name}|>" not in vocabulary:
            raise InvalidArgument("INVALID_TOKENIZER", f"Whisper's tokenizer lacks the token <|{name}|>.")
        return int(vocabulary[f"<|{name}|>"])

    settings.complaints += [
        f"the generation setting {name} is not supported, since each window is heard once and alone; remove it"
        for name in _NOT_HONOURED
        if (value := settings.values.get(name)) is not None and value is not False
    ]
    multilingual = settings.flag("is_multilingual", vocab_size >= _LEAST_MULTILINGUAL_VOCABULARY)
    ids = {code: token(code) for code in LANGUAGES if multilingual and f"<|{code}|>" in vocabulary}
    # transformers prompts with these. large-v3 has one more language, so its later tokens are not those of the others.
    stated: dict[str, int | None] = settings.get("task_to_id", dict[str, int | None], {}) if multilingual else {}
    stated["notimestamps"] = settings.get("no_timestamps_token_id", int, None)
    settings.complaints += [
        f"the generation settings give <|{name}|> the id {stated[name]}, and the tokenizer {token(name)}; set the "
        "option tokenizer to the release of Whisper that this model was trained from"
        for name in ("transcribe", "translate", "notimestamps")
        if stated.get(name) not in (None, token(name))
    ]
    # As in transformers: the config's count if the settings have none, and neither if those name a language or a task.
    older = settings.with_defaults(forced_decoder_ids=config.values.get("forced_decoder_ids"))
    places: list[tuple[int, int | None]] = older.get("forced_decoder_ids", list[tuple[int, int | None]], [])
    forced = {forced_id for _, forced_id in places if not any(map(settings.values.get, ("language", "task")))}
    named = settings.get("language", str, "").lower().strip("<|>")
    language = TO_LANGUAGE_CODE.get(named, named) or next((code for code in ids if ids[code] in forced), None)
    if ids and language and language not in ids:
        settings.complaints.append(f"the model's own language, {language[:40]!r}, is none that its tokenizer has")
    task = settings.get("task", str, "translate" if token("translate") in forced else "")
    blanks: tuple[int, ...] = settings.get("begin_suppress_tokens", tuple[int, ...], ())
    return Speech(
        language_ids=ids,
        language_names={code: LANGUAGES[code] for code in ids or ["en"]},
        transcribe_id=token("transcribe"),
        translate_id=token("translate"),
        previous_id=token("startofprev"),
        end_id=token("endoftext"),
        no_timestamps_id=token("notimestamps"),
        latest_first_timestamp=settings.get("max_initial_timestamp_index", int, None),
        blank_ids=tuple(blank for blank in blanks if 0 <= blank < vocab_size),
        language=language if ids else "en",
        translates=bool(ids) and task == "translate",
        timestamps=settings.flag("return_timestamps", False),
    )
