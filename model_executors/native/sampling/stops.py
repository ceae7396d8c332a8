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
    longest = 0
    for stop in decoding.stop_sequences:
        if stop[-1] == token and _output_ends_with(sequence, stop[:-1]):
            longest = max(longest, len(stop))
    if longest:
        return Ending("stop", longest)
    return Ending("length", 0) if full else None


def undecided(sequence: Sequence) -> int:
    """How many last tokens must wait, since they may begin a stop sequence."""
    stops = sequence.job.decoding.stop_sequences
    sizes = (size for stop in stops for size in range(1, len(stop)) if _output_ends_with(sequence, stop[:size]))
    return max(sizes, default=0)


def _output_ends_with(sequence: Sequence, tail: tuple[int, ...]) -> bool:
    tokens = sequence.tokens
    return len(tail) <= sequence.generated and tuple(tokens[len(tokens) - len(tail) :]) == tail
