"""When a sequence ends, and which of its last tokens are not output."""

from typing import NamedTuple

from model_executors.native.scheduling.job import Sequence
from model_executors.protocol import FinishReason


class Ending(NamedTuple):
    reason: FinishReason
    dropped: int


def ending(sequence: Sequence, token: int) -> Ending | None:
    """What follows if `token` is added to the sequence."""
    job, tokens = sequence.job, sequence.tokens
    decoding, full = job.decoding, len(tokens) + 1 >= job.max_len
    if token in decoding.end_ids:
        # An end token that the limit forced is no sign that the model had finished.
        return Ending("length" if full and token == decoding.forced_last_id else "end", 1)
    if job.stops is not None and (longest := job.stops.matched[job.stops.step(sequence.stop_state, token)]):
        return Ending("stop", longest)
    return Ending("length", 0) if full else None


def ending_tokens(sequence: Sequence) -> tuple[int, ...]:
    """The tokens that would end the sequence, whatever its length."""
    tokens, stops, state = sequence.job.decoding.end_ids, sequence.job.stops, sequence.stop_state
    while stops is not None and state >= 0:
        tokens, state = (*tokens, *stops.completions(state)), stops.fallback[state]
    return tokens


def append(sequence: Sequence, token: int) -> None:
    sequence.tokens.append(token)
    if (stops := sequence.job.stops) is not None:
        sequence.stop_state = stops.step(sequence.stop_state, token)


def undecided(sequence: Sequence) -> int:
    """How many last tokens must wait, since they may begin a stop sequence."""
    stops = sequence.job.stops
    return 0 if stops is None else stops.depth[sequence.stop_state]
