"""How often each token has occurred in each penalised sequence, kept on the device.

A step uploads only the new tokens. A history is read whole when its sequence first draws.
"""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.logits import OCCURRENCE
from model_executors.native.kernels.transfer import upload
from model_executors.native.scheduling.job import Job, Sequence

# Counts take 16 bits until some token has occurred this often. They are looked at again after as many tokens.
_NARROW_OCCURRENCES = 2**15 // OCCURRENCE // 2


class Counts:
    """A table with a row for each of the batch's rows, up to the highest that a penalised sequence has had.

    A sequence's `counted` is a row and a length. It holds for as long as that very tuple is in `_held`.
    """

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self._most_rows = rows + 1
        self._table = torch.empty(0, vocab_size, dtype=torch.int16, device=device)
        self._held: dict[int, tuple[int, int]] = {}

    def update(self, sequences: list[Sequence]) -> None:
        """Takes all that draw in a step at once, since a new beam copies the counts of the beam that it came from."""
        sequences = [sequence for sequence in sequences if sequence.guess_of is None]
        self._make_room(sequences)
        # If the device fails in between, nothing is trusted.
        held, self._held = self._held, {}
        vocab_size = self._table.shape[1]
        places, inherited, fresh = array("q"), [], []
        for sequence in sequences:
            counted, row = sequence.counted, sequence.row
            if counted is None or held.get(counted[0]) is not counted:
                fresh.append(sequence)
                continue
            if counted[0] != row:
                inherited.append((row, counted[0]))
            if counted[1] + 1 == len(sequence.tokens):
                places.append(row * vocab_size + sequence.tokens[-1])
            else:
                places.extend(row * vocab_size + token for token in sequence.tokens[counted[1] :])
        self._copy(inherited)
        self._add(np.asarray(places), OCCURRENCE)
        if fresh:
            self._count_afresh(fresh)
        for sequence in sequences:
            held[sequence.row] = sequence.counted = sequence.row, len(sequence.tokens)
        self._held = held

    def penalize(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """New float32 logits. The sequences have been through `update`."""
        sources, drafts = [], {}
        penalties: list[float] = []
        for row, sequence in enumerate(sequences):
            decoding, real = sequence.job.decoding, sequence.guess_of or sequence
            sources.append(real.row if sequence.job.penalised else -1)
            penalties += decoding.repetition_penalty, decoding.presence_penalty, decoding.frequency_penalty
            if real is not sequence:
                drafts[row] = sequence.tokens[len(real.tokens) :]
        table = np.full((len(sequences), 2 + max(map(len, drafts.values()), default=0)), -1, np.int64)
        table[:, 0] = sources
        for row, tokens in drafts.items():
            table[row, 1 : 1 + len(tokens)] = tokens
        device = logits.device
        return kernels_for(device).penalize(
            logits, self._table, upload(table, device), upload(penalties, device, np.float32).view(-1, 3)
        )

    def _make_room(self, sequences: list[Sequence]) -> None:
        (rows, vocab_size), dtype, device = self._table.shape, self._table.dtype, self._table.device
        if (needed := 1 + max((sequence.row for sequence in sequences), default=0)) > rows:
            rows = min(max(needed, 2 * rows), self._most_rows)
        if dtype == torch.int16 and any(
            _may_overflow(each) for each in sequences if len(each.tokens) >= _NARROW_OCCURRENCES
        ):
            dtype = torch.int32
        if (rows, dtype) != (len(self._table), self._table.dtype):
            # Counting again is rare, and spares the memory for two tables.
            self._held, self._table = {}, self._table.new_empty(0, vocab_size)
            self._table = torch.empty(rows, vocab_size, dtype=dtype, device=device)

    def _count_afresh(self, sequences: list[Sequence]) -> None:
        vocab_size = self._table.shape[1]
        rows, ignored, counted, siblings = [], [], [], []
        prompt_rows: dict[Job, int] = {}
        for sequence in sequences:
            job, row = sequence.job, sequence.row
            if not sequence.generated and prompt_rows.setdefault(job, row) != row:
                siblings.append((row, prompt_rows[job]))
                continue
            places = np.array(sequence.tokens[job.virtual_len :], np.int64) + row * vocab_size
            first = min(job.decoding.prompt_ignore_length, job.prompt_len - job.virtual_len)
            rows.append(row)
            ignored.append(np.unique(places[:first]))
            counted.append(places[first:])
        self._table.index_fill_(0, upload(rows, self._table.device), 0)
        self._add(np.concatenate(ignored), 1)
        self._add(np.concatenate(counted), OCCURRENCE)
        self._copy(siblings)

    def _add(self, places: NDArray[np.int64], amount: int) -> None:
        if len(places):
            amounts = self._table.new_full((len(places),), amount)
            self._table.view(-1).index_add_(0, upload(places, self._table.device), amounts)

    def _copy(self, targets_and_sources: list[tuple[int, int]]) -> None:
        if targets_and_sources:
            targets, sources = upload(np.transpose(targets_and_sources).copy(), self._table.device)
            self._table.index_copy_(0, targets, self._table.index_select(0, sources))


def _may_overflow(sequence: Sequence) -> bool:
    before = sequence.counted[1] if sequence.counted else 0
    if before // _NARROW_OCCURRENCES == len(sequence.tokens) // _NARROW_OCCURRENCES:
        return False
    return bool(np.bincount(np.array(sequence.tokens)).max() >= _NARROW_OCCURRENCES)
