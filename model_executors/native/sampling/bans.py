"""The tokens that `bad_sequences` and `min_tokens` leave to a sequence, as a bit mask."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from model_executors.automaton import START, Automaton
from model_executors.protocol import Decoding

if TYPE_CHECKING:
    from model_executors.native.scheduling.job import Sequence

_KEPT_MASKS = 256


class Bans:
    """One job's. A step costs a move of the automaton, however many sequences are banned."""

    def __init__(self, decoding: Decoding, vocab_size: int) -> None:
        self._decoding = decoding
        self._vocab_size = vocab_size
        self._automaton = Automaton(decoding.bad_sequences)
        self._reach = max(map(len, decoding.bad_sequences), default=1) - 1
        self._completions: dict[int, NDArray[np.int64]] = {}
        self._masks: dict[tuple[int, bool], bytes | None] = {}

    def mask(self, sequence: Sequence) -> bytes | None:
        """A bit for each token, lowest first, that is set if it is allowed. None if all are."""
        key = self._state(sequence), sequence.generated < self._decoding.min_tokens
        if key not in self._masks:
            if len(self._masks) == _KEPT_MASKS:
                self._masks.clear()
            self._masks[key] = self._make_mask(*key)
        return self._masks[key]

    def _state(self, sequence: Sequence) -> int:
        if not self._reach:
            return START
        tokens, (read, state) = sequence.tokens, sequence.ban_state
        if read < len(tokens) - self._reach:
            read, state = len(tokens) - self._reach, START
        for token in tokens[read:]:
            state = self._automaton.step(state, token)
        sequence.ban_state = len(tokens), state
        return state

    def _make_mask(self, state: int, too_early_to_end: bool) -> bytes | None:
        banned = [np.array(self._decoding.end_ids if too_early_to_end else (), np.int64)]
        while state >= 0:
            if state not in self._completions:
                self._completions[state] = np.array(self._automaton.completions(state), np.int64)
            banned.append(self._completions[state])
            state = self._automaton.fallback[state]
        if not len(tokens := np.concatenate(banned)):
            return None
        allowed = np.ones(self._vocab_size, np.bool_)
        allowed[tokens] = False
        return np.packbits(allowed, bitorder="little").tobytes()
