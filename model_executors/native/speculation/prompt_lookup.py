"""Guesses at a sequence's next tokens.

A guess is kept only if the sequence's own draw at that position gives the same token, so drafts change neither
greedy output nor what a seed samples.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from model_executors.native.scheduling.job import Job, Sequence

_LOOKUP_LENGTHS = (4, 3, 2)
# Each draft token has a row of logits, and a copy of the sequence.
_MOST_DRAFTS = 64
_NOWHERE = np.zeros(0, np.int64)


def may_draft(job: Job, lookup_tokens: int) -> bool:
    """Grammars and processors keep state, so they must not see tokens that are then taken back."""
    wanted = lookup_tokens or job.decoding.draft_tokens
    return bool(wanted) and job.width == 1 and not job.guided and not job.decoding.logits_processors


def propose(sequence: Sequence, lookup_tokens: int, most: int) -> array[int]:
    """The caller's draft while the output has followed it; else what followed the latest tokens before."""
    job, tokens = sequence.job, sequence.tokens
    most = max(0, min(most, _MOST_DRAFTS, job.max_len - len(tokens) - 1))
    generated = sequence.generated
    if generated < len(job.draft) and job.draft[:generated] == tokens[job.prompt_len :]:
        return job.draft[generated : generated + most]
    if lookup_tokens:
        history = tokens[job.virtual_len :]
        for length in _LOOKUP_LENGTHS:
            if len(found := followers(history, length)):
                return history[found[-1] : found[-1] + min(most, lookup_tokens)]
    return array("i")


def followers(tokens: array[int], length: int) -> NDArray[np.int64]:
    """The index after each earlier occurrence of the last `length` tokens, ascending."""
    places = len(tokens) - length
    # There is usually none, which a search of the bytes shows fastest.
    if places <= 0 or tokens[:-1].tobytes().find(tokens[places:].tobytes()) < 0:
        return _NOWHERE
    ids, found = np.asarray(tokens), np.ones(places, np.bool_)
    for offset in range(length):
        found &= ids[offset : offset + places] == tokens[places + offset]
    return np.flatnonzero(found) + length


def guesses(sequence: Sequence, draft: array[int]) -> Iterator[Sequence]:
    """Stand-ins for the sequence as it would be after each token of the draft."""
    for count in range(1, len(draft) + 1):
        guess = sequence.branch()
        guess.tokens.extend(draft[:count])
        guess.guess_of = sequence
        yield guess
