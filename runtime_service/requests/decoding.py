"""A request's options and the model's defaults become one `Decoding`.

Two things that the request itself asks for and that exclude each other are refused. A default of the model gives
way to what the request asks for.
"""

import math
import random
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from model_executors.options import TokenIds
from model_executors.protocol import Decoding
from model_formats.generation_defaults import GenerationDefaults
from model_formats.text.dialects.form import ReplyForm
from model_formats.text.tokenizer import Tokenizer
from runtime_service.requests.options import DECLARED, IDLE, Options, going, guides
from service_core.errors import refuse_all

# Dividing by less can overflow, and the result is greedy in all but name.
_LEAST_TEMPERATURE = 1e-5
_ALWAYS = going("as_given", "guide")
_BEAMS = going("beams")
# Each sampling field, with the value at which it leaves the model's distribution as it is.
_SAMPLING = {name: IDLE[name] for name in going("sampling")} | {"temperature": 1.0}
_FROM_MODEL = frozenset(name for name, option in DECLARED.items() if option.from_model)
_TOKEN_IDS = tuple(name for name, option in DECLARED.items() if option.token_ids)
_IN_ALL = {name: option.in_all for name, option in DECLARED.items() if option.in_all}


class Situation(msgspec.Struct, frozen=True, kw_only=True):
    """What the model and the prompt leave open to a request."""

    defaults: GenerationDefaults
    tokenizer: Tokenizer
    vocab_size: int
    # The width that a request gets unless it sets one.
    beam_width: int
    # The decoder's tokens so far, and how many more fit.
    prompt_length: int
    room: int
    # For a chat whose reply needs a grammar.
    reply: ReplyForm | None = None


def resolve(options: Options, situation: Situation) -> Decoding:
    width = _beam_width(options, situation)
    complaints = list(_excesses(options)) or [
        *_conflicts(options, situation, width),
        *_bad_tokens(options, situation.vocab_size),
    ]
    refuse_all("INVALID_OPTIONS", "The request's options cannot be used", complaints)
    return Decoding(
        reply=situation.reply,
        **_chosen(_ALWAYS, options, situation.defaults),
        **_lengths(options, situation),
        **_ends(options, situation),
        **_bans(options, situation),
        **(_beams(options, situation.defaults, width) if width > 1 else _sampling(options, situation.defaults)),
    )


def shown_defaults(defaults: GenerationDefaults, beam_width: int) -> Options:
    """The model's defaults as a request would state them."""
    shown = {name: getattr(defaults, name) for name in _FROM_MODEL}
    shown |= {"beam_width": beam_width, "bad_sequences": tuple(TokenIds(list(ids)) for ids in defaults.bad_sequences)}
    return Options(**shown if defaults.sample else shown | {"temperature": 0.0})


def _chosen(names: Iterable[str], options: Options, defaults: GenerationDefaults) -> dict[str, Any]:
    """The request's value of each, or else the model's. One that neither gives is left out."""
    chosen = {}
    for name in names:
        value = getattr(options, name)
        if value is None and name in _FROM_MODEL:
            value = getattr(defaults, name)
        if value is not None:
            chosen[name] = value
    return chosen


def _is_greedy(temperature: float | None, top_k: int | None) -> bool:
    return top_k == 1 or (temperature is not None and temperature < _LEAST_TEMPERATURE)


def _constraints(options: Options, situation: Situation) -> list[str]:
    """The fields that put the output under a grammar."""
    if (named := guides(options)) or not (reply := situation.reply):
        return named
    return ["tools" if reply.functions else "max_reasoning_tokens"]


def _against_beams(options: Options, situation: Situation) -> list[str]:
    """The fields set that beam search cannot honour."""
    names = _constraints(options, situation) + [name for name in ("stop", "draft_tokens") if getattr(options, name)]
    if _is_greedy(options.temperature, options.top_k):
        return names
    return names + [name for name, idle in _SAMPLING.items() if getattr(options, name) not in (None, idle)]


def _beam_width(options: Options, situation: Situation) -> int:
    if asked := max(options.beam_widths, default=options.beam_width):
        return int(asked)
    return 1 if situation.beam_width == 1 or _against_beams(options, situation) else situation.beam_width


def _excesses(options: Options) -> Iterator[str]:
    for name, most in _IN_ALL.items():
        if entries := getattr(options, name):
            texts = isinstance(entries[0], str)
            if (size := sum(len(entry if texts else entry.ids) for entry in entries)) > most:
                yield f"{name} has {size} {'characters' if texts else 'token ids'} in all; the most is {most}"


def _conflicts(options: Options, situation: Situation, width: int) -> Iterator[str]:
    if width > 1:
        if names := _against_beams(options, situation):
            yield f"beam search (beam_width {width}) cannot be combined with {', '.join(names)}"
        if options.n > (last := options.beam_widths[-1] if options.beam_widths else width):
            yield f"n is {options.n}, but beam_width gives only {last} sequences"
    if options.beam_widths and options.beam_width not in (None, width):
        yield f"beam_width is {options.beam_width}, but the widest of beam_widths is {width}"
    if len(named := _constraints(options, situation)) > 1:
        yield f"set only one of {' and '.join(named)}"
    if named and options.min_tokens:
        yield f"min_tokens cannot be combined with {named[0]}, which decides where the output ends"
    if named and options.forced_first_id is not None:
        yield f"forced_first_id cannot be combined with {named[0]}"
    if options.min_tokens and options.max_tokens and options.min_tokens > options.max_tokens:
        yield f"min_tokens is {options.min_tokens}, above max_tokens {options.max_tokens}"
    if options.json_schema and (problem := _json_problem(options.json_schema)):
        yield f"json_schema is not JSON: {problem}"


def _json_problem(text: str) -> str | None:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        return str(error)
    return None


def _bad_tokens(options: Options, vocab_size: int) -> Iterator[str]:
    for name in _TOKEN_IDS:
        value = getattr(options, name)
        ids = [value] if isinstance(value, int) else list(value or ())
        if ids and isinstance(ids[0], TokenIds):
            if not all(sequence.ids for sequence in value):
                yield f"{name} holds an empty sequence"
            ids = [token_id for sequence in value for token_id in sequence.ids]
        if ids and (problem := outside_vocabulary(ids, vocab_size)):
            yield f"{name} {problem}"


def outside_vocabulary(ids: list[int], vocab_size: int) -> str | None:
    low, high = min(ids), max(ids)
    if low >= 0 and high < vocab_size:
        return None
    return f"holds the token id {low if low < 0 else high}, outside the vocabulary (0 to {vocab_size - 1})"


def _lengths(options: Options, situation: Situation) -> dict[str, Any]:
    defaults = situation.defaults
    least = defaults.min_tokens if options.min_tokens is None else options.min_tokens
    if least is None:
        least = max((defaults.min_length or 0) - situation.prompt_length, 0)
    most = options.max_tokens or defaults.max_tokens or (defaults.max_length or 0) - situation.prompt_length
    most = min(max(most, options.min_tokens or 0) if most > 0 else situation.room, situation.room)
    unbounded = options.ignore_eos or _constraints(options, situation)
    return {"max_tokens": most, "min_tokens": 0 if unbounded else min(least, most)}


def _ends(options: Options, situation: Situation) -> dict[str, Any]:
    defaults = situation.defaults
    end_ids = () if options.ignore_eos else options.end_ids or defaults.end_ids
    unguided = not _constraints(options, situation)
    first = options.forced_first_id
    # As in transformers, the model's own choice applies only straight after the start token.
    if first is None and situation.prompt_length == 1 and unguided:
        first = defaults.forced_first_id
    last = defaults.forced_last_id
    # An end token is forced only as long as it ends the sequence.
    if options.ignore_eos or not unguided or (last in defaults.end_ids and last not in end_ids):
        last = None
    return {
        "end_ids": end_ids,
        "pad_id": options.pad_id,
        "stop_sequences": tuple(tuple(sequence.ids) for sequence in options.stop_sequences),
        "forced_first_id": first,
        "forced_last_id": last,
    }


def _bans(options: Options, situation: Situation) -> dict[str, Any]:
    defaults = situation.defaults
    spellings = tuple(
        spelling
        for word in options.bad_words
        for spelling in (word, " " + word.lstrip())
        if spelling == word or word.strip()
    )
    words = situation.tokenizer.encode_words(spellings) if spellings else ()
    banned = [
        # As in transformers, which would otherwise never end a text.
        *(ids for ids in defaults.bad_sequences if len(ids) > 1 or ids[0] not in defaults.end_ids),
        *((token_id,) for token_id in defaults.suppressed_ids),
        *((token_id,) for token_id, bias in options.logit_bias.items() if bias == -math.inf),
        *(tuple(sequence.ids) for sequence in options.bad_sequences),
        *(ids for ids in words if ids and max(ids) < situation.vocab_size),
    ]
    return {
        "bad_sequences": tuple(dict.fromkeys(banned)),
        "logit_bias": tuple(sorted(entry for entry in options.logit_bias.items() if entry[1] != -math.inf)),
    }


def _beams(options: Options, defaults: GenerationDefaults, width: int) -> dict[str, Any]:
    return {"beam_width": width, **_chosen(_BEAMS, options, defaults)}


def _sampling(options: Options, defaults: GenerationDefaults) -> dict[str, Any]:
    if not defaults.sample and all(getattr(options, name) is None for name in _SAMPLING):
        return {}
    fields = _chosen(_SAMPLING, options, defaults)
    if _is_greedy(fields["temperature"], fields["top_k"]):
        return {}
    fields["seed"] = random.getrandbits(63) if options.seed is None else options.seed
    if options.top_p_decay not in (None, 1.0):
        fields |= {"top_p_min": options.top_p_min, "top_p_reset_id": options.top_p_reset_id}
    return fields
