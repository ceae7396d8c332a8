"""Biases, penalties, bans, processors and guides, in the order in which transformers applies its own.

Each is one operation for the whole batch, and the host's work for a row does not grow with the option's size.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_executors.native.kernels import kernels_for
from model_executors.native.kernels.transfer import upload
from model_executors.native.sampling.bans import Bans
from model_executors.native.sampling.counts import Counts
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.processors import LogitsProcessor
from service_core.errors import ServiceError

# Errors by row; each fails its request alone.
RowErrors = dict[int, ServiceError]
# A larger bias stays on the device, and takes an operation of its own.
_UPLOADED_BIASES = 1024
_NOWHERE = np.zeros(0, np.int64)


class Editor:
    def __init__(self, counts: Counts, processors: Mapping[str, LogitsProcessor]) -> None:
        self._counts = counts
        self._processors = processors
        self._uncounted: list[Sequence] = []

    def begin_step(self, sequences: list[Sequence]) -> None:
        self._uncounted = [sequence for sequence in sequences if sequence.job.penalised]

    def edit(self, logits: Tensor, sequences: list[Sequence]) -> tuple[Tensor, RowErrors]:
        """New contiguous float32 logits, a row for each sequence."""
        penalised = any(sequence.job.penalised for sequence in sequences)
        guided = {row: mask for row, each in enumerate(sequences) if each.guide and (mask := each.guide.mask)}
        biased, bans, repeats, forced, processed = [], {}, {}, [], []
        for row, sequence in [(row, each) for row, each in enumerate(sequences) if each.job.steered]:
            job, decoding = sequence.job, sequence.job.decoding
            if decoding.logit_bias:
                biased.append((row, job))
            if decoding.bad_sequences or (decoding.min_tokens and sequence.generated < decoding.min_tokens):
                job.bans = job.bans or Bans(decoding, logits.shape[1])
                if mask := job.bans.mask(sequence):
                    bans[row] = mask
            if (size := decoding.no_repeat_ngram_size) and len(tokens := _repeats(sequence, size)):
                repeats[row] = tokens
            if (token := _forced(sequence)) is not None:
                forced.append((row, token))
            if decoding.logits_processors:
                processed.append((row, sequence))

        if biased or not penalised:
            logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            _add_biases(logits, biased)
        if penalised:
            if self._uncounted:
                self._counts.update(self._uncounted)
                self._uncounted = []
            logits = self._counts.penalize(logits, sequences)
        _mask(logits, bans)
        if repeats:
            logits.view(-1).index_fill_(0, _places(logits, repeats), -torch.inf)
        if forced:
            rows, ids = upload(np.transpose(forced).copy(), logits.device)
            logits.index_fill_(0, rows, -torch.inf).view(-1).index_fill_(0, rows * logits.shape[1] + ids, 0)
        errors = {row: error for row, sequence in processed if (error := self._process(logits[row], sequence))}
        _mask(logits, guided)
        return logits, errors

    def _process(self, logits: Tensor, sequence: Sequence) -> ServiceError | None:
        job = sequence.job
        generated = sequence.tokens[job.prompt_len :].tolist()
        for name in job.decoding.logits_processors:
            try:
                self._processors[name](job.request.prompt, generated, logits)
            except Exception as error:
                return ServiceError("LOGITS_PROCESSOR_FAILED", f"The logits processor {name!r} failed: {error!r}")
        return None


def _add_biases(logits: Tensor, biased: list[tuple[int, Job]]) -> None:
    tokens, amounts = {}, []
    for row, job in biased:
        large = len(job.decoding.logit_bias) > _UPLOADED_BIASES
        if job.bias is None:
            ids, values = zip(*job.decoding.logit_bias, strict=True)
            device = logits.device if large else torch.device("cpu")
            job.bias = upload(ids, device), upload(values, device, np.float32)
        if large:
            logits[row].index_add_(0, *job.bias)
        else:
            tokens[row] = job.bias[0].numpy()
            amounts.append(job.bias[1].numpy())
    if tokens:
        logits.view(-1).index_add_(
            0, _places(logits, tokens), upload(np.concatenate(amounts), logits.device, np.float32)
        )


def _places(logits: Tensor, tokens_by_row: dict[int, NDArray[np.int64]]) -> Tensor:
    starts = np.repeat(np.array(list(tokens_by_row)) * logits.shape[1], list(map(len, tokens_by_row.values())))
    return upload(starts + np.concatenate(list(tokens_by_row.values())), logits.device)


def _mask(logits: Tensor, masks_by_row: dict[int, bytes]) -> None:
    """Most rows share their mask with others, so each is uploaded once."""
    if not masks_by_row:
        return
    numbers: dict[bytes, int] = {}
    choices = np.full(len(logits), -1)
    choices[list(masks_by_row)] = [numbers.setdefault(mask, len(numbers)) for mask in masks_by_row.values()]
    masks, device = np.frombuffer(bytearray().join(numbers), np.uint8).reshape(len(numbers), -1), logits.device
    kernels_for(device).mask_logits(logits, upload(masks, device, np.uint8), upload(choices, device))


def _repeats(sequence: Sequence, size: int) -> NDArray[np.int64]:
    """The tokens that would repeat an n-gram."""
    history = sequence.tokens[sequence.job.virtual_len :]
    places = followers(history, size - 1)
    return np.asarray(history)[places].astype(np.int64) if len(places) else places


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


def _forced(sequence: Sequence) -> int | None:
    decoding = sequence.job.decoding
    if decoding.forced_last_id is not None and sequence.generated + 1 == decoding.max_tokens:
        return decoding.forced_last_id
    return None if decoding.forced_first_id is None or sequence.generated else decoding.forced_first_id
