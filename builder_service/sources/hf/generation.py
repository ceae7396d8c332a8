"""A model's generation settings, as `generate` in transformers would apply them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from model_formats.families.hf_config import HfConfig
from model_formats.generation_defaults import GenerationDefaults
from service_core.textfiles import read_json

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
TOKEN_KEYS = ("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id")
# Older versions wrote this into every file, as their own fallback rather than the model's choice.
_LIBRARY_MAX_LENGTH = 20
_LIBRARY_TOP_K = 50
# Settings that change the output and that no executor applies, each with the value that switches it off.
_NOT_APPLIED = {
    **dict.fromkeys(("typical_p", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty", "top_h"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "renormalize_logits", "token_healing", "max_time"), 0),
    **dict.fromkeys(("sequence_bias", "begin_suppress_tokens", "forced_decoder_ids", "force_words_ids"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "stop_strings", "dola_layers", "watermarking_config"), None),
    **dict.fromkeys(("constraints", "remove_invalid_values", "force_bos_token_to_be_generated"), False),
}
_APPLIED = {
    *(*TOKEN_KEYS, "forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "bad_words_ids"),
    *("max_new_tokens", "min_new_tokens", "max_length", "min_length", "repetition_penalty", "no_repeat_ngram_size"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "num_beams", "length_penalty", "early_stopping"),
}
GENERATION_KEYS = frozenset({*_APPLIED, *_NOT_APPLIED} - {*TOKEN_KEYS})
# Bookkeeping, and settings for speed or for what `generate` returns beside the tokens.
_WITHOUT_EFFECT = re.compile(
    r"_.*|transformers_version|output_.*|return_.*|.*cache.*|.*compile.*|.*assistant.*|.*_lookbehind|low_memory|use_mtp"
    r"|speculation_type|prompt_lookup_num_tokens|max_matching_ngram_size|prefill_chunk_size|continuous_batching_config"
)


def read_generation(folder: Path, config: HfConfig) -> tuple[GenerationDefaults, list[str]]:
    """The defaults, and a note for each setting that they leave out."""
    text = {**config.section("text_config").values, **config.section("decoder").values}
    usual = _class_tokens(str(text.get("model_type", config.values.get("model_type"))))
    model = {key: token for key, token in usual.items() if key not in config.values} | text
    model |= {key: value for key, value in config.values.items() if value is not None}
    file = folder / "generation_config.json"
    if file.exists():
        own = {key: value for key, value in read_json(file).items() if value is not None}
        settings = HfConfig({key: model.get(key) for key in TOKEN_KEYS} | own, label=file.name)
        unknown = [key for key in own if key not in {*_APPLIED, *_NOT_APPLIED} and not _WITHOUT_EFFECT.fullmatch(key)]
    else:
        settings, unknown = HfConfig(model), []
    defaults = _defaults(settings)
    notes = [
        f"The model's generation setting {key}={settings.values[key]!r:.80} is not applied{consequence}."
        for key, consequence in (*_left_out(settings, defaults), *((key, ": it is unknown") for key in unknown))
    ]
    return defaults, notes


def _left_out(settings: HfConfig, defaults: GenerationDefaults) -> Iterator[tuple[str, str]]:
    differs = ", so output can differ from transformers'"
    for key, neutral in _NOT_APPLIED.items():
        if settings.values.get(key) not in (None, neutral, [], {}):
            yield key, differs
    if settings.values.get("cache_implementation") == "quantized":
        yield "cache_implementation", differs
    if defaults.sample and defaults.beam_width > 1:
        yield "do_sample", f" to its {defaults.beam_width} beams{differs}"
    if len(_ids(settings, "forced_eos_token_id")) > 1:
        yield "forced_eos_token_id", f" beyond its first id{differs}"


def _class_tokens(model_type: str) -> dict[str, Any]:
    """A config may leave out the token ids that its class has by default, and a nested one often does."""
    import transformers

    if model_type == "pix2struct_text_model":
        model_type = "pix2struct"
    if model_type not in transformers.CONFIG_MAPPING or model_type in ("vision-encoder-decoder", "blip-2"):
        return {}
    try:
        usual = transformers.AutoConfig.for_model(model_type)
    except Exception:  # Some classes cannot be made without arguments, and their failures share no type.
        return {}
    keys = ("eos_token_id", "bos_token_id", "decoder_start_token_id", "forced_eos_token_id")
    return {key: getattr(usual, key, None) for key in keys}


def _defaults(settings: HfConfig) -> GenerationDefaults:
    temperature = settings.get("temperature", Annotated[float, msgspec.Meta(ge=0, le=1e30)], 1.0)
    sample = settings.flag("do_sample", False) and temperature > 0
    max_length = settings.get("max_length", _Count, None)
    stopping: dict[Any, Literal["heuristic", "first", "never"]] = {False: "heuristic", True: "first", "never": "never"}
    start = _ids(settings, "decoder_start_token_id") or _ids(settings, "bos_token_id")
    return GenerationDefaults(
        end_ids=_ids(settings, "eos_token_id"),
        pad_id=_first(_ids(settings, "pad_token_id")),
        decoder_start_id=_first(start),
        forced_first_id=_first(_ids(settings, "forced_bos_token_id")),
        forced_last_id=_first(_ids(settings, "forced_eos_token_id")),
        suppressed_ids=_ids(settings, "suppress_tokens"),
        bad_sequences=settings.get("bad_words_ids", tuple[tuple[_Count, ...], ...], ()),
        max_tokens=settings.get("max_new_tokens", _Count, None) or None,
        min_tokens=settings.get("min_new_tokens", _Count, None),
        max_length=None if max_length in (0, _LIBRARY_MAX_LENGTH) else max_length,
        min_length=settings.get("min_length", _Count, None) or None,
        sample=sample,
        temperature=temperature or 1.0,
        top_k=max(0, settings.get("top_k", int, _LIBRARY_TOP_K if sample else 0)),
        top_p=settings.get("top_p", _Share, 1.0),
        min_p=settings.get("min_p", _Share, 0.0),
        repetition_penalty=settings.number("repetition_penalty", 1.0),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size", _Count, 0),
        beam_width=settings.size("num_beams", 1),
        length_penalty=settings.get("length_penalty", float, 1.0),
        early_stopping=stopping[settings.get("early_stopping", bool | Literal["never"], False)],
    )


def _ids(settings: HfConfig, key: str) -> tuple[int, ...]:
    """One id or a list. Some configs write -1 for none."""
    value: int | tuple[int, ...] = settings.get(key, int | tuple[int, ...], ())
    return tuple(token for token in dict.fromkeys([value] if isinstance(value, int) else value) if token >= 0)


def _first(ids: tuple[int, ...]) -> int | None:
    return ids[0] if ids else None
