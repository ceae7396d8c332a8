"""Biases, penalties, bans, processors and guides, in the order in which transformers applies its own.

The host lists the few logits that each option touches; one operation then changes them for the whole batch.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_executors.guides import mask_logits
from model_executors.native.kernels.transfer import upload
from model_executors.native.scheduling.job import Sequence
from model_executors.native.speculation.prompt_lookup import followers
from model_executors.processors import LogitsProcessor
from service_core.errors import ServiceError

# Errors by row; each fails its request alone.
RowErrors = dict[int, ServiceError]


def edit_logits(logits: Tensor, sequences: list[Sequence], processors: Mapping[str, LogitsProcessor]) -> RowErrors:
    """Change the contiguous float32 `logits`, a row for each sequence, in place."""
    bias, repetition, presence, frequency, bans, forced = (_Entries(logits) for _ in range(6))
    for row, sequence in enumerate(sequences):
        job, decoding = sequence.job, sequence.job.decoding
        if decoding.logit_bias:
            bias.add(row, *zip(*decoding.logit_bias, strict=True))
        if decoding.repetition_penalty != 1:
            repetition.add(row, sequence.tokens[job.virtual_len :], decoding.repetition_penalty)
        counted = min(job.virtual_len + decoding.prompt_ignore_length, job.prompt_len)
        if decoding.presence_penalty:
            presence.add(row, sequence.tokens[counted:], decoding.presence_penalty)
        if decoding.frequency_penalty:
            frequency.add(row, sequence.tokens[counted:], decoding.frequency_penalty)
        if banned := list(_banned(sequence)):
            bans.add(row, banned, 0)
        if (token := _forced(sequence)) is not None:
            forced.add(row, [token], 0)

    flat = logits.view(-1)
    for at, values in bias.on_device():
        flat.index_add_(0, at, values)
    # A token that occurs twice is written twice with the same value, and so penalised once.
    for at, values in repetition.on_device():
        seen = flat[at]
        flat[at] = torch.where(seen < 0, seen * values, seen / values)
    for at, values in presence.on_device():
        flat[at] -= values
    for at, values in frequency.on_device():
        flat.index_add_(0, at, -values)
    for at, _ in bans.on_device():
        flat.index_fill_(0, at, -torch.inf)
    for at, values in forced.on_device():
        logits.index_fill_(0, at // logits.shape[1], -torch.inf)
        flat[at] = values
    return _run_processors(logits, sequences, processors) | _apply_guides(logits, sequences)


class _Entries:
    """A value for each of some logits."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._places: list[NDArray[np.int64]] = []
        self._values: list[NDArray[np.float32]] = []

    def add(self, row: int, tokens: Any, values: Any) -> None:
        places = np.asarray(tokens, dtype=np.int64) + row * self._logits.shape[1]
        self._places.append(places)
        self._values.append(np.full(len(places), values, dtype=np.float32))

    def on_device(self) -> Iterable[tuple[Tensor, Tensor]]:
        """The flat indexes and the values, once, or nothing if there are none."""
        if self._places:
            device = self._logits.device
            yield upload(np.concatenate(self._places), device), upload(np.concatenate(self._values), device, np.float32)


def _banned(sequence: Sequence) -> Iterable[int]:
    job, decoding, tokens = sequence.job, sequence.job.decoding, sequence.tokens
    if size := decoding.no_repeat_ngram_size:
        history = tokens[job.virtual_len :]
        yield from (history[index] for index in followers(history, size - 1))
    for words in decoding.bad_sequences:
        if len(words) == 1 or tuple(tokens[1 - len(words) :]) == words[:-1]:
            yield words[-1]
    if sequence.generated < decoding.min_tokens:
        yield from decoding.end_ids


def _forced(sequence: Sequence) -> int | None:
    decoding = sequence.job.decoding
    if decoding.forced_last_id is not None and sequence.generated + 1 == decoding.max_tokens:
        return decoding.forced_last_id
    return None if sequence.generated else decoding.forced_first_id


def _run_processors(logits: Tensor, sequences: list[Sequence], processors: Mapping[str, LogitsProcessor]) -> RowErrors:
    errors = {}
    for row, sequence in enumerate(sequences):
        job = sequence.job
        for name in job.decoding.logits_processors:
            try:
                processors[name](job.request.prompt, sequence.tokens[job.prompt_len :].tolist(), logits[row])
            except Exception as error:
                errors[row] = ServiceError(
                    "LOGITS_PROCESSOR_FAILED", f"The logits processor {name!r} failed: {error!r}"
                )
                break
    return errors


def _apply_guides(logits: Tensor, sequences: list[Sequence]) -> RowErrors:
    errors, allowed = {}, {}
    for row, sequence in enumerate(sequences):
        if sequence.guide is not None:
            try:
                allowed[row] = sequence.guide.allowed()
            except ServiceError as error:
                errors[row] = error
    if allowed:
        rows = upload(list(allowed), logits.device)
        logits[rows] = mask_logits(logits[rows], upload(np.stack(list(allowed.values())), logits.device, np.uint8))
    return errors
