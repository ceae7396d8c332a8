"""The state of a request inside the executor."""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from model_executors.automaton import Automaton
from model_executors.native.kernels.batch import PADDING_ROW
from model_executors.protocol import Logprob, Request

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from model_executors.guides.guide import Guide
    from model_executors.native.sampling.bans import Bans
    from model_executors.native.scheduling.spans import Spans

NO_LORA = -1


class DrawKind(IntEnum):
    PLAIN = 0
    # Its logits are edited or reported.
    SPECIAL = 1
    BEAM = 2


class TokenScores(NamedTuple):
    """What a request asked to know about one generated token."""

    logprob: Logprob | None
    logits: NDArray[np.float32] | None


@dataclass(slots=True)
class Drafting:
    """Of a job that the drafter follows."""

    # How many drafts its latest scheduled step checks, and how many the drafter was last launched for.
    checking: int = 0
    ready: int = 0
    # Those, once they have been read. The drafter may have found fewer.
    tokens: array[int] = field(default_factory=lambda: array("i"))
    # The drafter last found none. It probably finds none again, so no step reserves room for drafts in advance.
    missed: bool = False
    # Steps in a row for which drafts did not pay.
    idle_steps: int = 0


class Sequence:
    """One run of tokens: a sample or a beam. Always `computed <= len(tokens) + unread`."""

    __slots__ = (
        "ban_state", "computed", "counted", "ended", "guess_of", "guide", "index", "job", "keys", "logprob", "row",
        "scores", "sent", "stop_state", "tokens", "unread",
    )  # fmt: skip

    def __init__(self, job: Job, index: int, tokens: array[int]) -> None:
        self.job = job
        self.index = index
        self.tokens = tokens
        # Tokens that a launched step will draw, and the host has not yet read.
        self.unread = 0
        # Tokens whose keys and values a launched step has written or will write.
        self.computed = 0
        self.row = PADDING_ROW
        # What its leading pages are published under.
        self.keys: list[bytes] = []
        self.sent = len(tokens)
        self.scores: list[TokenScores] = []
        self.logprob = 0.0
        self.guide: Guide | None = None
        # Where the sampler has got to in `tokens`. These are replaced, never changed, so a branch inherits them.
        self.stop_state = 0
        self.ban_state = 0, 0
        self.counted: tuple[int, int] | None = None
        # Set on a copy of that sequence to which draft tokens are appended: see `speculation/guesses.py`.
        self.guess_of: Sequence | None = None
        self.ended = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.job.prompt_len

    def branch(self) -> Sequence:
        """A copy of the tokens and their scores, which holds no row and no pages."""
        # Drafts branch at every step, and `copy.copy` takes several times as long.
        child = object.__new__(Sequence)
        for name in self.__slots__:
            setattr(child, name, getattr(self, name))
        child.tokens, child.scores, child.keys = self.tokens[:], self.scores[:], self.keys[:]
        child.row, child.computed = PADDING_ROW, 0
        return child

    def follow(self, parent: Sequence) -> None:
        """Take over another beam's past, and keep the row and the steps that are under way."""
        self.tokens, self.scores, self.keys = parent.tokens[:], parent.scores[:], parent.keys[:]
        self.stop_state, self.ban_state, self.counted = parent.stop_state, parent.ban_state, parent.counted


class Job:
    """A request and its sequences. Virtual token `i` has the id `vocab_size + i`."""

    def __init__(self, request: Request, arrival: int, vocab_size: int) -> None:
        self.request = request
        self.decoding = decoding = request.decoding
        self.order = (-decoding.priority, arrival)

        virtual = range(vocab_size, vocab_size + (request.prompt_table.count if request.prompt_table else 0))
        self.source = array("i", () if request.source is None else [*virtual, *request.source])
        self.source_len = request.encoder_output.count if request.encoder_output else len(self.source)
        self.virtual_len = 0 if self.source_len else len(virtual)
        prompt = array("i", virtual[: self.virtual_len])
        prompt.extend(request.prompt)
        self.prompt_len = len(prompt)
        self.max_len = self.prompt_len + decoding.max_tokens

        self.beams = decoding.beam_width > 1
        self.width = decoding.beam_width if self.beams else decoding.n
        # Only those that have not ended.
        self.sequences = [Sequence(self, 0 if self.beams else index, prompt[:]) for index in range(self.width)]
        for vacant in self.sequences[1:] if self.beams else ():
            vacant.logprob = -math.inf
        self.guided = decoding.guided
        self.scores_prompt = decoding.context_logits or decoding.prompt_logprobs is not None
        self.scores_tokens = decoding.generation_logits or decoding.logprobs is not None
        self.penalised, self.steered = decoding.penalises, decoding.steers
        self.edits_logits = self.guided or self.penalised or self.steered
        special = self.edits_logits or self.scores_tokens
        self.draw_kind = DrawKind.BEAM if self.beams else DrawKind.SPECIAL if special else DrawKind.PLAIN
        # Each token can be sent as soon as it is drawn: it begins no stop sequence, and has no file of logits.
        self.sends_at_once = not (decoding.stop_sequences or decoding.generation_logits)

        self.draft = array("i", decoding.draft_tokens)
        self.drafting: Drafting | None = None
        self.drafted_tokens = self.accepted_tokens = 0
        self.stops = Automaton(decoding.stop_sequences) if decoding.stop_sequences else None
        # Made at the first draw. The bias is token ids and their values.
        self.draw_settings = b""
        self.bans: Bans | None = None
        self.bias: tuple[Tensor, Tensor] | None = None

        self.table: Tensor | None = None
        self.encoder_output: Tensor | None = None
        # Of pictures that replace placeholders. The tower lends the rows of those that a step reads, by their index.
        self.spans: Spans | None = None
        self.picture_rows: dict[int, Tensor] = {}
        self.lora_slot = NO_LORA

        # What the keys of all its pages depend on. Made at the first search of the cache.
        self.context_key = b""
        self.rows: list[int] = []
        self.claimed_blocks = 0
        # Whether every sequence has the prompt's pages. Until then only the first is computed.
        self.forked = False
        # Its next input depends on a step that has not been read.
        self.awaits_host = False
        # The job's only sequence, if that advances by one token a step.
        self.solo: Sequence | None = None

        # The transfer from the host tier that it waits for, if any.
        self.awaited_transfer = 0

        self.queued_time = self.start_time = 0.0
        # Prompt tokens found in the cache at its first admission.
        self.cached_tokens: int | None = None
        # Where in the prompt a recurrent state is kept for reuse.
        self.snapshot_stops: tuple[int, ...] = ()
        self.scored_prompt_len = self.virtual_len

    @property
    def reads_prompt(self) -> bool:
        """Or computes its output again, after a preemption."""
        first = self.sequences[0]
        return first.computed < max(self.prompt_len, len(first.tokens) - 1) and not first.unread

    def pause(self) -> None:
        """Keep the job out of further steps until one of its draws has been recorded."""
        self.awaits_host, self.solo = True, None
