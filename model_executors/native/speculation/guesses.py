"""Guesses, and the draft that a caller sends along.

A guess is a copy of a sequence with some draft tokens appended. The sampler draws for it as for any sequence, so
penalties, bans and grammars need to know nothing of drafts.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator

from model_executors.native.scheduling.job import Job, Sequence

# Each draft token has a row of logits, and a copy of the sequence.
_MOST_DRAFTS = 64


def may_draft(job: Job) -> bool:
    """Processors keep state, so they must not see tokens that are then taken back."""
    return job.width == 1 and not job.decoding.logits_processors


def follows_callers_draft(sequence: Sequence) -> bool:
    job, generated = sequence.job, sequence.generated
    if generated >= len(job.draft) or job.guided or not may_draft(job):
        return False
    return job.draft[:generated] == sequence.tokens[job.prompt_len :]


def callers_draft(sequence: Sequence, most: int) -> array[int]:
    """Its next tokens, for a sequence that has followed it."""
    job = sequence.job
    most = max(0, min(most, _MOST_DRAFTS, job.max_len - len(sequence.tokens) - 1))
    return job.draft[sequence.generated : sequence.generated + most]


def guesses(sequence: Sequence, draft: array[int]) -> Iterator[Sequence]:
    """The sequence as it would be after each token of the draft."""
    for count in range(1, len(draft) + 1):
        guess = sequence.branch()
        guess.tokens.extend(draft[:count])
        guess.guess_of = sequence
        if sequence.guide:
            guess.guide = sequence.guide.after_drafts(count)
        yield guess
