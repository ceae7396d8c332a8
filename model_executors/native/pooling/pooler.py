"""Pools each step's hidden states on the device, where a model that generates would draw tokens."""

from collections import defaultdict
from collections.abc import Sized
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.transfer import download, upload
from model_executors.native.model.group import ALONE
from model_executors.native.model.shard import Shard, ShardReader
from model_executors.native.runner.model_runner import Forward
from model_executors.native.sampling.recorder import Recorder
from model_executors.native.scheduling.job import Job, Sequence
from model_executors.protocol import TensorFile
from model_formats.adapters.lora import read_lora
from model_formats.adapters.modules import POOLER, POOLER_LORA
from model_formats.checkpoint.spec_file import read_stack_spec
from model_formats.spec.pooler import Dense, LayerNorm, Mode
from service_core.errors import ServiceError

Ints = NDArray[np.int64]
_CACHED_HEADS = 64
_ACTIVATIONS = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}


class _Spans(NamedTuple):
    """For each chunk. All but `offset`, which leads from a position to its row of the step, are positions."""

    offset: Ints
    start: Ints
    end: Ints
    # The part of the whole text that is pooled.
    skipped: Ints
    length: Ints


class _Launched(NamedTuple):
    sequences: list[Sequence]
    values: Tensor
    ready: torch.cuda.Event | None


class Pooler:
    def __init__(self, checkpoint: Path, device: torch.device, recorder: Recorder, overlap: bool) -> None:
        spec = read_stack_spec(checkpoint)
        assert spec.pooler
        reader = ShardReader(checkpoint, Shard(spec, ALONE), device)
        self._spec, self._recorder, self._overlap, self._device = spec.pooler, recorder, overlap, device
        self._tensors = {name: reader.tensor(name) for name, _ in spec.pooler.tensors(spec.hidden_size)}
        self._adapted = lru_cache(_CACHED_HEADS)(self._with_adapter)
        # What each mode has gathered of a text whose later chunks are still to come.
        self._partial: WeakKeyDictionary[Job, list[Tensor]] = WeakKeyDictionary()
        self._unread: _Launched | None = None

    def take(self, forward: Forward | None) -> bool:
        """Hand out the step before, and launch the pooling of this one. Says whether there was anything to do."""
        busy = bool(forward or self._unread)
        self._read()
        if forward is not None:
            self._unread = self._launch(forward)
            if not self._overlap:
                self._read()
        return busy

    def _launch(self, forward: Forward) -> _Launched | None:
        spans = _Spans(*np.array([_span(first, *chunk[:3]) for chunk, first in forward.chunks]).T)
        hidden = forward.hidden.float()
        pooled = [_pool(hidden, spans, mode) for mode in self._spec.modes]
        jobs = [chunk.sequence.job for chunk, _ in forward.chunks]
        # After a preemption a text starts again, or from a reused prefix, which holds none of its pooled tokens.
        for index in np.flatnonzero(spans.start > spans.skipped).tolist():
            for mode, rows, earlier in zip(self._spec.modes, pooled, self._partial.pop(jobs[index], ()), strict=False):
                rows[index] = torch.maximum(rows[index], earlier) if mode == "max" else rows[index] + earlier
        for index in np.flatnonzero(spans.end < spans.length).tolist():
            self._partial[jobs[index]] = [rows[index].clone() for rows in pooled]
        if not len(whole := np.flatnonzero(spans.end == spans.length)):
            return None
        by_adapter: dict[TensorFile | None, list[int]] = defaultdict(list)
        for index in whole.tolist():
            by_adapter[jobs[index].request.lora if self._spec.labels else None].append(index)
        joined = torch.cat(pooled, 1)
        parts = [
            self._head(joined[upload(own, hidden.device)], self._tensors_for(adapter, [jobs[index] for index in own]))
            for adapter, own in by_adapter.items()
        ]
        values = download(torch.cat(parts))
        ready = torch.cuda.current_stream().record_event() if hidden.is_cuda else None
        return _Launched(
            [forward.chunks[index][0].sequence for own in by_adapter.values() for index in own], values, ready
        )

    def _tensors_for(self, adapter: TensorFile | None, jobs: list[Job]) -> dict[str, Tensor]:
        try:
            return self._adapted(adapter) if adapter else self._tensors
        except ServiceError as error:
            for job in jobs:
                self._recorder.fail(job, error)
            return self._tensors

    def _with_adapter(self, adapter: TensorFile) -> dict[str, Tensor]:
        """A classifier's adapter brings a head of its own."""
        with adapter.reading() as path:
            lora = read_lora(path)
        tensors = dict(self._tensors)
        for key, module in lora.items():
            if key.module in (POOLER, POOLER_LORA):
                name = f"pooler.{key.layer}"
                a, b = (each.to(self._device, torch.float32, copy=True) for each in (module.a, module.b))
                if key.module == POOLER:
                    tensors |= {f"{name}.weight": a, f"{name}.bias": b[0]}
                else:
                    tensors[f"{name}.weight"] = torch.addmm(tensors[f"{name}.weight"], b, a)
        return tensors

    def _head(self, x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        for index, layer in enumerate(self._spec.layers):
            weight, bias = (tensors.get(f"pooler.{index}.{name}") for name in ("weight", "bias"))
            if isinstance(layer, Dense):
                assert weight is not None
                x = functional.linear(x, weight, bias)
                x = _ACTIVATIONS[layer.activation](x) if layer.activation else x
            elif isinstance(layer, LayerNorm):
                x = functional.layer_norm(x, x.shape[1:], weight, bias, layer.epsilon)
            else:
                x = functional.normalize(x, dim=1)
        return x

    def _read(self) -> None:
        if (launched := self._unread) is None:
            return
        self._unread = None
        if launched.ready is not None:
            launched.ready.synchronize()
        for sequence, row in zip(launched.sequences, launched.values.numpy(), strict=True):
            sequence.unread -= 1
            if not sequence.ended:
                self._recorder.interrupt(sequence.job, "end")
                details = self._recorder.outputs[-1].details
                assert details
                details.pooled = row.tobytes()


def _span(first: int, sequence: Sequence, start: int, tokens: Sized) -> tuple[int, ...]:
    job = sequence.job
    assert job.request.pooling
    return first - start, start, start + len(tokens), job.request.pooling.skipped, job.prompt_len


def _pool(hidden: Tensor, spans: _Spans, mode: Mode) -> Tensor:
    """What each chunk adds to its text's result. Sums by `index_add` would differ from run to run on a GPU."""
    low = spans.length - 1 if mode == "lasttoken" else spans.skipped
    high = spans.skipped + 1 if mode == "cls" else spans.length
    low = np.maximum(low, spans.start)
    counts = np.maximum(np.minimum(high, spans.end) - low, 0)
    starts = counts.cumsum() - counts
    positions = np.arange(counts.sum()) + (low - starts).repeat(counts)
    tokens, bags = upload(positions + spans.offset.repeat(counts), hidden.device), upload(starts, hidden.device)
    if mode == "max":
        return functional.embedding_bag(tokens, hidden, bags, mode="max")
    pooled_tokens = spans.length - spans.skipped
    totals = {
        "mean": pooled_tokens,
        "mean_sqrt_len_tokens": np.sqrt(pooled_tokens),
        "weightedmean": pooled_tokens * (spans.length + spans.skipped + 1) / 2,
    }.get(mode, np.ones(len(counts)))
    weights = (positions + 1 if mode == "weightedmean" else 1) / totals.repeat(counts)
    shares = upload(weights, hidden.device, np.float32)
    return functional.embedding_bag(tokens, hidden, bags, mode="sum", per_sample_weights=shares)
