"""Launches a step's draws.

The step before has been read by then, so the host knows every token that a penalty or a grammar depends on,
while the device is still busy with this step's forward pass.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from model_executors.native.cache.budget import COPIED_ROWS, HEAD_ROWS
from model_executors.native.kernels.draw import NOT_FINITE
from model_executors.native.kernels.transfer import download, upload
from model_executors.native.runner.model_runner import Forward, Runner
from model_executors.native.sampling.beams import candidates_needed
from model_executors.native.sampling.counts import Counts
from model_executors.native.sampling.edits import Editor, RowErrors
from model_executors.native.sampling.scores import DrawScores
from model_executors.native.sampling.settings import draw_tokens
from model_executors.native.sampling.top_k import top_k
from model_executors.native.scheduling.job import DrawKind, Sequence
from model_executors.processors import LogitsProcessor
from service_core.errors import ResourceExhausted

OUT_OF_MEMORY = ResourceExhausted(
    "OUT_OF_MEMORY", "The device has no memory left for this request's options. Try again, or lower memory_fraction."
)


@dataclass(slots=True)
class Draws:
    """Results for some sequences, a row each. Their tensors may be read once the step is done."""

    sequences: list[Sequence]
    # [rows, 1], or for beams [rows, candidates] with their `logprobs`, best first.
    tokens: Tensor
    scores: DrawScores
    errors: RowErrors
    logprobs: Tensor | None = None
    # `tokens` as they lie on the device, for a drafter.
    drawn: Tensor | None = None


@dataclass(slots=True)
class LaunchedDraws:
    groups: list[Draws] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def mark_done(self) -> None:
        """`wait` then covers all that has been launched so far."""
        if self.done is not None:
            self.done.record()

    def wait(self) -> list[Draws]:
        if self.done is not None:
            self.done.synchronize()
        return self.groups


class Sampler:
    def __init__(self, runner: Runner, processors: Mapping[str, LogitsProcessor], rows: int) -> None:
        self._runner = runner
        self._device = runner.model.device
        self._editor = Editor(Counts(rows, runner.model.vocab_size, self._device), processors)

    def launch(self, forward: Forward) -> LaunchedDraws:
        draws = sorted((draw for draw in forward.draws if not draw[0].ended), key=lambda draw: draw[0].job.draw_kind)
        plain = bisect_right(draws, DrawKind.PLAIN, key=lambda draw: draw[0].job.draw_kind)
        self._editor.begin_step([sequence for sequence, _ in draws[plain:]])
        launched = LaunchedDraws()
        for start in range(0, len(draws), HEAD_ROWS):
            sequences = [sequence for sequence, _ in draws[start : start + HEAD_ROWS]]
            places = [place for _, place in draws[start : start + HEAD_ROWS]]
            at, rows = upload([places, [sequence.row for sequence in sequences]], self._device)
            logits = self._runner.model.logits(forward.hidden.index_select(0, at))
            launched.groups += [
                self._launch_part(kind, logits[part], sequences[part], rows[part]) for kind, part in _parts(sequences)
            ]
        if self._device.type == "cuda":
            launched.done = torch.cuda.Event()
            launched.done.record()
        return launched

    def _launch_part(self, kind: DrawKind, logits: Tensor, sequences: list[Sequence], rows: Tensor) -> Draws:
        try:
            return (
                self._extend_beams(logits, sequences) if kind is DrawKind.BEAM else self._draw(logits, sequences, rows)
            )
        except torch.OutOfMemoryError:
            tokens = torch.zeros(len(sequences), 1, dtype=torch.int64)
            errors: RowErrors = dict.fromkeys(range(len(sequences)), OUT_OF_MEMORY)
            return Draws(sequences, tokens, DrawScores(logits, [], tokens), errors)

    def _draw(self, logits: Tensor, sequences: list[Sequence], rows: Tensor) -> Draws:
        edited, errors = self._edit(logits, sequences)
        if edited is not logits:
            edited[:, 0] += _poison(logits)
        tokens = draw_tokens(edited, sequences)
        self._runner.remember(rows, tokens)
        tokens = tokens[:, None]
        return Draws(sequences, download(tokens), DrawScores(logits, sequences, tokens, edited), errors, drawn=tokens)

    def _extend_beams(self, logits: Tensor, sequences: list[Sequence]) -> Draws:
        """Edits apply to log probabilities here, as they do in transformers' beam search."""
        logprobs, errors = self._edit(torch.log_softmax(logits, 1, dtype=torch.float32), sequences)
        count = max(candidates_needed(sequence.job.decoding) for sequence in sequences)
        best, tokens = top_k(logprobs, min(count, logits.shape[1]))
        tokens = tokens.masked_fill(_poison(logits).isnan()[:, None], NOT_FINITE)
        return Draws(sequences, download(tokens), DrawScores(logits, sequences, tokens), errors, download(best))

    def _edit(self, logits: Tensor, sequences: list[Sequence]) -> tuple[Tensor, RowErrors]:
        if any(sequence.job.edits_logits for sequence in sequences):
            return self._editor.edit(logits, sequences)
        return logits, {}


def _parts(sequences: list[Sequence]) -> Iterator[tuple[DrawKind, slice]]:
    """Runs of one kind among sequences that are sorted by it, so that none pays for another's options."""
    start = 0
    for kind in DrawKind:
        end = bisect_right(sequences, kind, key=lambda sequence: sequence.job.draw_kind)
        size = HEAD_ROWS if kind is DrawKind.PLAIN else COPIED_ROWS
        yield from ((kind, slice(first, min(first + size, end))) for first in range(start, end, size))
        start = end


def _poison(logits: Tensor) -> Tensor:
    """0 for a sound row and NaN for one that overflowed, which a ban or a forced token would otherwise hide."""
    return logits.amax(1) * 0
