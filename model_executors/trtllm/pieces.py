"""A long output is asked of the library in pieces, each a request whose prompt ends with the pieces before it.

The library reserves cache for all of `max_tokens`, which by default is the rest of the context. Asked for that at
once, it would run about one request at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

from model_executors.protocol import Request
from model_executors.trtllm.plan import Plan

LEAST_PIECE = 512
_MOST_PIECE = 4096
# The library reserves pinned memory for the logits of all of a piece as it starts.
LOGITS_BYTES = 4 << 30


class Piece(NamedTuple):
    # What the pieces before it generated.
    earlier: Sequence[int]
    max_tokens: int


def prompt_length(request: Request) -> int:
    return len(request.prompt) + (request.prompt_table.count if request.prompt_table else 0)


def most_logit_rows(vocab_size: int) -> int:
    return LOGITS_BYTES // (4 * vocab_size)


def piece_sizes(request: Request, plan: Plan, vocab_size: int) -> list[int]:
    """They do not depend on the load of the moment, so a seed repeats.

    They grow with the sequence, since a piece reads it all again unless its prefix is still cached.
    """
    decoding, length, done = request.decoding, prompt_length(request), 0
    # Beams and a decayed `top_p` are state that a new request cannot be given.
    resumable = decoding.beam_width == 1 and decoding.top_p_decay == 1
    sizes = []
    while left := decoding.max_tokens - done:
        size = min(max(LEAST_PIECE, done, (length + done) // 4), _MOST_PIECE, most_logit_rows(vocab_size), left)
        sizes.append(size if resumable and length + done + size <= plan.longest_prompt else left)
        done += sizes[-1]
    return sizes
