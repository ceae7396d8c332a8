"""Refuses options that exclude each other, or that pass a limit which no single field can state."""

from collections.abc import Iterator

import msgspec

from model_executors.options import TokenIds
from model_formats.text.dialects.form import ReplyForm
from runtime_service.requests.options import DECLARED, IDLE, Options, going, guides
from service_core.errors import refuse_all

# Dividing by less can overflow, and the result is greedy in all but name.
_LEAST_TEMPERATURE = 1e-5
# Each sampling field, with the value at which it leaves the model's distribution as it is.
SAMPLING = {name: IDLE[name] for name in going("sampling")} | {"temperature": 1.0}
_TOKEN_IDS = tuple(name for name, option in DECLARED.items() if option.token_ids)
_IN_ALL = {name: option.in_all for name, option in DECLARED.items() if option.in_all}


def check_options(options: Options, reply: ReplyForm | None, width: int, vocab_size: int) -> None:
    complaints = list(_excesses(options)) or [*_conflicts(options, reply, width), *_bad_tokens(options, vocab_size)]
    refuse_all("INVALID_OPTIONS", "The request's options cannot be used", complaints)


def is_greedy(temperature: float | None, top_k: int | None) -> bool:
    return top_k == 1 or (temperature is not None and temperature < _LEAST_TEMPERATURE)


def constraints(options: Options, reply: ReplyForm | None) -> list[str]:
    """The fields that put the output under a grammar."""
    if (named := guides(options)) or not reply:
        return named
    return ["tools" if reply.functions else "max_reasoning_tokens"]


def against_beams(options: Options, reply: ReplyForm | None) -> list[str]:
    """The fields set that beam search cannot honour."""
    names = constraints(options, reply)
    names += [name for name in ("stop", "draft_tokens", "sampled_logprobs") if getattr(options, name)]
    if is_greedy(options.temperature, options.top_k):
        return names
    return names + [name for name, idle in SAMPLING.items() if getattr(options, name) not in (None, idle)]


def _excesses(options: Options) -> Iterator[str]:
    for name, most in _IN_ALL.items():
        if entries := getattr(options, name):
            texts = isinstance(entries[0], str)
            if (size := sum(len(entry if texts else entry.ids) for entry in entries)) > most:
                yield f"{name} has {size} {'characters' if texts else 'token ids'} in all; the most is {most}"


def _conflicts(options: Options, reply: ReplyForm | None, width: int) -> Iterator[str]:
    if width > 1:
        if names := against_beams(options, reply):
            yield f"beam search (beam_width {width}) cannot be combined with {', '.join(names)}"
        if options.n > (last := options.beam_widths[-1] if options.beam_widths else width):
            yield f"n is {options.n}, but beam_width gives only {last} sequences"
    if options.beam_widths and options.beam_width not in (None, width):
        yield f"beam_width is {options.beam_width}, but the widest of beam_widths is {width}"
    if len(named := constraints(options, reply)) > 1:
        yield f"set only one of {' and '.join(named)}"
    if named and options.min_tokens:
        yield f"min_tokens cannot be combined with {named[0]}, which decides where the output ends"
    if named and options.forced_first_id is not None:
        yield f"forced_first_id cannot be combined with {named[0]}"
    if options.min_tokens and options.max_tokens and options.min_tokens > options.max_tokens:
        yield f"min_tokens is {options.min_tokens}, above max_tokens {options.max_tokens}"
    if options.sampled_logprobs and options.logprobs is None:
        yield "sampled_logprobs needs logprobs, which may be 0"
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
        # The id 0 is in every vocabulary.
        if not (value := getattr(options, name)):
            continue
        ids = [value] if isinstance(value, int) else list(value)
        if isinstance(ids[0], TokenIds):
            if not all(sequence.ids for sequence in value):
                yield f"{name} holds an empty sequence"
            ids = [token_id for sequence in value for token_id in sequence.ids]
        if ids and (problem := outside_vocabulary(ids, vocab_size)):
            yield f"{name} {problem}"


def outside_vocabulary(ids: list[int], vocab_size: int) -> str | None:
    low, high = min(ids, default=0), max(ids, default=0)
    if low >= 0 and high < vocab_size:
        return None
    return f"holds the token id {low if low < 0 else high}, outside the vocabulary (0 to {vocab_size - 1})"
