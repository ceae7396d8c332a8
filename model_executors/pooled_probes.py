"""Runs texts through an executor whose model pools, as verification and the load check do."""

import math
from collections.abc import Sequence

import numpy as np

from model_executors.probes import Logits, complete
from model_executors.protocol import Decoding, Executor, Pooling, Request
from service_core.store.load_sample import Position, Probe, Run

# Of a vector, the load check's sample keeps this many values.
_KEPT_VALUES = 32


def pooled_request(probes: Sequence[Probe], skipped: int = 0, request_id: int = 0) -> Request:
    pooling = Pooling(
        lengths=tuple(len(probe.prompt) for probe in probes),
        second_starts=tuple(probe.second_start or len(probe.prompt) for probe in probes),
        skipped=skipped,
    )
    ids = [token for probe in probes for token in probe.prompt]
    return Request(id=request_id, prompt=ids, pooling=pooling, decoding=Decoding(max_tokens=1))


def run_pooled(executor: Executor, probes: Sequence[Probe], skipped: int = 0) -> Logits:
    """One row for each, from one batch on an idle executor."""
    details = complete(executor, [pooled_request(probes, skipped)])[0][-1].details
    assert details and details.pooled
    return np.frombuffer(details.pooled, np.float32).reshape(len(probes), -1).copy()


def spread_of(values: Logits, logits: bool) -> float:
    """The size of a typical value. A classifier's few logits can all happen to be near zero."""
    return max(float(np.sqrt(np.mean(np.square(values)))), 1.0 if logits else 1e-6)


def pooled_runs(probes: Sequence[Probe], values: Logits, spread: float) -> list[Run]:
    """For a load sample: each text has one position, whose ids are the places of its values."""
    places = np.arange(values.shape[1])[:: math.ceil(values.shape[1] / _KEPT_VALUES)]
    rows = (Position(places.tolist(), row[places].tolist(), spread) for row in values)
    return [Run(probe, [row]) for probe, row in zip(probes, rows, strict=True)]


def pooled_errors(executor: Executor, runs: Sequence[Run]) -> list[float]:
    """How far each text's values now are from the sample's, in units of their spread."""
    if not runs:
        return []
    found = run_pooled(executor, [run.probe for run in runs])
    return [
        float(np.sqrt(np.mean(np.square(row[kept.top_ids] - kept.top_logits)))) / kept.spread
        for row, (kept,) in zip(found, (run.positions for run in runs), strict=True)
    ]
