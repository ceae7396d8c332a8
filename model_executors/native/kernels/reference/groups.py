"""Sorts a batch into groups of sequences that attend as one rectangular call."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from model_executors.native.kernels.batch import AHEAD, Batch
from model_executors.native.kernels.protocol import Heads

# Contexts within a factor of two share a group, and so do all below this length.
_SHORT_CONTEXT = 256
# Neighbouring tiles join up to this length: each run gathers its context, and has a mask of its own.
_LONGEST_RUN = 1024


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    first: int
    tokens: int
    row: int
    position: int


@dataclass(frozen=True, slots=True)
class Group:
    tokens: Tensor | slice  # the queries, sequence by sequence
    query_positions: Tensor  # [sequences, queries]
    # [sequences, keys]. A shorter sequence repeats its last key, so that no stale page is ever read.
    key_positions: Tensor
    visible: Tensor | None  # [sequences, queries, keys]; None when every key is
    rows: Tensor  # [sequences]
    starts: Tensor  # [sequences]: where position 0 would lie in the batch


def find_runs(batch: Batch) -> list[Run]:
    rows, positions = batch.rows.tolist(), batch.positions.tolist()
    runs = [Run(token, 1, rows[token], length - 1) for token, length in enumerate(batch.decode_lens.tolist()) if length]
    for first, count in batch.tiles.tolist():
        if not count:
            continue
        run = Run(first, count, rows[first], positions[first])
        if runs and _continues(runs[-1], run) and runs[-1].tokens + count <= _LONGEST_RUN:
            runs[-1] = runs[-1]._replace(tokens=runs[-1].tokens + count)
        else:
            runs.append(run)
    return runs


def _continues(run: Run, following: Run) -> bool:
    end = (run.row, run.first + run.tokens, run.position + run.tokens)
    return end == (following.row, following.first, following.position)


def causal_groups(runs: list[Run], heads: Heads, device: torch.device, offsets: Tensor | None = None) -> list[Group]:
    ends = [run.position + run.tokens for run in runs]
    ahead = offsets[:, AHEAD] if heads.sees_ahead and offsets is not None else None
    if ahead is not None:
        further = ahead.tolist()
        ends = [end + further[run.first + run.tokens - 1] for run, end in zip(runs, ends, strict=True)]
    return _groups(
        runs, ends, device, causal=True, window=heads.window, sinks=heads.sinks, chunk=heads.chunk, ahead=ahead
    )


def source_groups(runs: list[Run], source_lens: Tensor) -> list[Group]:
    lens = source_lens.tolist()
    return _groups(runs, [lens[run.row] for run in runs], source_lens.device, causal=False)


def _groups(
    runs: list[Run],
    ends: list[int],
    device: torch.device,
    *,
    causal: bool,
    window: int | None = None,
    sinks: int = 0,
    chunk: int | None = None,
    ahead: Tensor | None = None,
) -> list[Group]:
    alike: dict[tuple[int, int], list[tuple[int, ...]]] = defaultdict(list)
    for run, end in zip(runs, ends, strict=True):
        skipped = 0 if window is None else max(run.position + 1 - window - sinks, 0)
        length_class = max(end - skipped, _SHORT_CONTEXT).bit_length()
        alike[run.tokens, length_class].append((run.first, run.row, run.position, skipped, end - skipped))
    return [
        _group(torch.tensor(members, device=device), count, causal, window, sinks, chunk, ahead)
        for (count, _), members in alike.items()
    ]


def _group(
    members: Tensor, count: int, causal: bool, window: int | None, sinks: int, chunk: int | None, ahead: Tensor | None
) -> Group:
    first, rows, position, skipped, length = members[:, :, None].unbind(1)
    steps = torch.arange(count, device=members.device)
    places = torch.arange(int(length.max()), device=members.device)
    keys = torch.minimum(places, length - 1)
    keys = keys + skipped * (keys >= sinks)
    queries = position + steps
    visible = (places < length)[:, None]
    if causal:
        distance = queries[:, :, None] - keys[:, None]
        visible = visible & (distance >= (0 if ahead is None else -ahead[first + steps, None]))
        if window is not None:
            near = distance < window
            if chunk is not None:
                near &= distance <= (queries % chunk)[:, :, None]
            visible = visible & (near | (keys[:, None] < sinks))
    tokens = _as_slice((first + steps).flatten())
    starts = (first - position)[:, 0]
    return Group(tokens, queries, keys, None if visible.all() else visible, rows[:, 0], starts)


def _as_slice(tokens: Tensor) -> Tensor | slice:
    start = int(tokens[0])
    return slice(start, start + len(tokens)) if (tokens.diff() == 1).all() else tokens
