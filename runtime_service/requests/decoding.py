"""A request's options and the model's defaults become one `Decoding`.

A default of the model gives way to what the request asks for.
"""

import math
import random
from collections.abc import Iterable
from typing import Any

import msgspec

from model_executors.options import TokenIds
from model_executors.protocol import Decoding
from model_formats.generation_defaults import GenerationDefaults
from model_formats.text.dialects.form import ReplyForm
from model_formats.text.tokenizer import Tokenizer
from runtime_service.requests.conflicts import SAMPLING, against_beams, check_options, constraints, is_greedy
from runtime_service.requests.options import DECLARED, Options, going

_ALWAYS = going("as_given", "guide")
_BEAMS = going("beams")
_FROM_MODEL = frozenset(name for name, option in DECLARED.items() if option.from_model)


class Situation(msgspec.Struct, frozen=True, kw_only=True):
    """What a request's options are resolved against: its model, and the length of its prompt."""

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
    check_options(options, situation.reply, width, situation.vocab_size)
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


def _beam_width(options: Options, situation: Situation) -> int:
    if asked := max(options.beam_widths, default=options.beam_width):
        return int(asked)
    return 1 if situation.beam_width == 1 or against_beams(options, situation.reply) else situation.beam_width


def _lengths(options: Options, situation: Situation) -> dict[str, Any]:
    defaults = situation.defaults
    least = defaults.min_tokens if options.min_tokens is None else options.min_tokens
    if least is None:
        least = max((defaults.min_length or 0) - situation.prompt_length, 0)
    most = options.max_tokens or defaults.max_tokens or (defaults.max_length or 0) - situation.prompt_length
    most = min(max(most, options.min_tokens or 0) if most > 0 else situation.room, situation.room)
    unbounded = (options.ignore_eos and not options.stop_token_ids) or constraints(options, situation.reply)
    return {"max_tokens": most, "min_tokens": 0 if unbounded else min(least, most)}


def _ends(options: Options, situation: Situation) -> dict[str, Any]:
    defaults = situation.defaults
    end_ids = () if options.ignore_eos else options.end_ids or defaults.end_ids
    unguided = not constraints(options, situation.reply)
    first = options.forced_first_id
    # As in transformers, the model's own choice applies only straight after the start token.
    if first is None and situation.prompt_length == 1 and unguided:
        first = defaults.forced_first_id
    last = defaults.forced_last_id
    # An end token is forced only as long as it ends the sequence.
    if options.ignore_eos or not unguided or (last in defaults.end_ids and last not in end_ids):
        last = None
    return {
        "end_ids": tuple(dict.fromkeys((*end_ids, *options.stop_token_ids))) if options.stop_token_ids else end_ids,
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
    if not defaults.sample and all(getattr(options, name) is None for name in SAMPLING):
        return {}
    fields = _chosen(SAMPLING, options, defaults)
    if is_greedy(fields["temperature"], fields["top_k"]):
        return {}
    fields["seed"] = random.getrandbits(63) if options.seed is None else options.seed
    if options.top_p_decay not in (None, 1.0):
        fields |= {"top_p_min": options.top_p_min, "top_p_reset_id": options.top_p_reset_id}
    return fields
