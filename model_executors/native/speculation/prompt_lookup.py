"""Guesses at a sequence's next tokens.

A guess is kept only if the sequence's own draw at that position gives the same token, so drafts change neither
greedy output nor what a seed samples.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator

from model_executors.native.scheduling.job import Job, Sequence

_LOOKUP_LENGTHS = (4, 3, 2)


def may_draft(job: Job, lookup_tokens: int) -> bool:
    """Grammars and processors keep state, so they must not see tokens that are then taken back."""
    wanted = lookup_tokens or job.decoding.draft_tokens
    return bool(wanted) and job.width == 1 and not job.guided and not job.decoding.logits_processors


def propose(sequence: Sequence, lookup_tokens: int, most: int) -> array[int]:
    """The caller's draft while the output has followed it; else what followed the latest tokens before."""
    job, tokens = sequence.job, sequence.tokens
    most = max(0, min(most, job.max_len - len(tokens) - 1))
    given, generated = job.decoding.draft_tokens, sequence.generated
    if generated < len(given) and tuple(tokens[job.prompt_len :]) == given[:generated]:
        return array("i", given[generated : generated + most])
    if lookup_tokens:
        history = tokens[job.virtual_len :]
        for length in _LOOKUP_LENGTHS:
            for follower in followers(history, length):
                return history[follower : follower + min(most, lookup_tokens)]
    return array("i")


def followers(tokens: array[int], length: int) -> Iterator[int]:
    """The index after each earlier occurrence of the last `length` tokens, latest first."""
    if length >= len(tokens):
        return
    data, size = tokens.tobytes(), tokens.itemsize
    tail = data[len(data) - length * size :]
    end = len(data) - size
    while end >= 0 and (start := data.rfind(tail, 0, end)) >= 0:
        if start % size == 0:
            yield start // size + length
        end = start + len(tail) - 1


def guesses(sequence: Sequence, draft: array[int]) -> Iterator[Sequence]:
    """Stand-ins for the sequence as it would be after each token of the draft."""
    for count in range(1, len(draft) + 1):
        guess = sequence.branch()
        guess.tokens.extend(draft[:count])
        guess.guess_of = sequence
        yield guess
