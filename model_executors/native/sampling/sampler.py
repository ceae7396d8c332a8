"""Launches a step's draws.

The step before has been read by then, so the host knows every token that a penalty or a grammar depends on,
while the device is still busy with this step's forward pass.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from model_executors.native.cache.budget import COPIED_ROWS, HEAD_ROWS
from model_executors.native.kernels.draw import NOT_FINITE
from model_executors.native.kernels.transfer import download, upload
from model_executors.native.runner.model_runner import Forward, Runner
from model_executors.native.sampling.beam_choice import Choice, candidates_needed, choose, moves
from model_executors.native.sampling.beams import BeamDraws
from model_executors.native.sampling.counts import Counts
from model_executors.native.sampling.edits import Editor, RowErrors
from model_executors.native.sampling.scores import DrawScores
from model_executors.native.sampling.settings import draw_tokens
from model_executors.native.sampling.top_k import top_k
from model_executors.native.scheduling.job import DrawKind, Job, Sequence
from model_executors.processors import LogitsProcessor
from service_core.errors import ResourceExhausted

OUT_OF_MEMORY = ResourceExhausted(
    "OUT_OF_MEMORY", "The device has no memory left for this request's options. Try again, or lower memory_fraction."
)


@dataclass(slots=True)
class Draws:
    """Results for some sequences, a row each. Their tensors may be read once the step is done."""

    sequences: list[Sequence]
    # [rows, 1], or for beams [rows, candidates] with their `logprobs`, best first, which stay on the device.
    tokens: Tensor
    scores: DrawScores
    errors: RowErrors
    logprobs: Tensor | None = None
    # `tokens` as they lie on the device, for a drafter.
    drawn: Tensor | None = None


@dataclass(slots=True)
class LaunchedDraws:
    groups: list[Draws] = field(default_factory=list)
    # Each beam's best continuations, and what the searches have made of them.
    candidates: list[Draws] = field(default_factory=list)
    beams: list[BeamDraws] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def mark_done(self) -> None:
        """`wait` then covers all that has been launched so far."""
        if self.done is not None:
            self.done.record()

    def wait(self) -> "LaunchedDraws":
        if self.done is not None:
            self.done.synchronize()
        return self


class Sampler:
    def __init__(self, runner: Runner, processors: Mapping[str, LogitsProcessor], rows: int) -> None:
        self._runner = runner
        self._device = runner.model.device
        self._editor = Editor(Counts(rows, runner.model.vocab_size, self._device), processors)

    def launch(self, forward: Forward) -> LaunchedDraws:
        draws = sorted((draw for draw in forward.draws if not draw[0].ended), key=lambda draw: draw[0].job.draw_kind)
        plain, single = (
            bisect_right(draws, kind, key=lambda draw: draw[0].job.draw_kind)
            for kind in (DrawKind.PLAIN, DrawKind.SPECIAL)
        )
        beam_places = dict(draws[single:])
        searches = sorted(dict.fromkeys(beam.job for beam in beam_places), key=lambda job: job.width)
        draws[single:] = [(beam, beam_places[beam]) for job in searches for beam in job.sequences]
        count = min(
            max((candidates_needed(job.decoding) for job in searches), default=0), self._runner.model.vocab_size
        )
        self._editor.begin_step([sequence for sequence, _ in draws[plain:]])
        launched = LaunchedDraws()
        for start in range(0, len(draws), HEAD_ROWS):
            sequences = [sequence for sequence, _ in draws[start : start + HEAD_ROWS]]
            places = [place for _, place in draws[start : start + HEAD_ROWS]]
            at, rows = upload([places, [sequence.row for sequence in sequences]], self._device)
            logits = self._runner.model.logits(forward.hidden.index_select(0, at))
            for kind, part in _parts(sequences):
                if kind is DrawKind.BEAM:
                    launched.candidates.append(self._launch_part(logits[part], sequences[part], None, count))
                else:
                    launched.groups.append(self._launch_part(logits[part], sequences[part], rows[part], 1))
        if searches:
            launched.beams = self._choose_beams(searches, launched.candidates)
        if self._device.type == "cuda":
            launched.done = torch.cuda.Event()
            launched.done.record()
        return launched

    def _launch_part(self, logits: Tensor, sequences: list[Sequence], rows: Tensor | None, count: int) -> Draws:
        """A token for each of `rows`, or without them `count` candidates for each beam."""
        try:
            return self._extend_beams(logits, sequences, count) if rows is None else self._draw(logits, sequences, rows)
        except torch.OutOfMemoryError:
            tokens = torch.zeros(
                len(sequences), count, dtype=torch.int64, device=self._device if rows is None else "cpu"
            )
            errors: RowErrors = dict.fromkeys(range(len(sequences)), OUT_OF_MEMORY)
            return Draws(sequences, tokens, DrawScores(logits, [], tokens), errors, tokens.float())

    def _draw(self, logits: Tensor, sequences: list[Sequence], rows: Tensor) -> Draws:
        edited, errors = self._edit(logits, sequences)
        if edited is not logits:
            edited[:, 0] += _poison(logits)
        tokens = draw_tokens(edited, sequences)
        self._runner.remember(rows, tokens)
        tokens = tokens[:, None]
        return Draws(sequences, download(tokens), DrawScores(logits, sequences, tokens, edited), errors, drawn=tokens)

    def _extend_beams(self, logits: Tensor, sequences: list[Sequence], count: int) -> Draws:
        """Edits apply to log probabilities here, as they do in transformers' beam search."""
        logprobs, errors = self._edit(torch.log_softmax(logits, 1, dtype=torch.float32), sequences)
        best, tokens = top_k(logprobs, count)
        tokens = tokens.masked_fill(_poison(logits).isnan()[:, None], NOT_FINITE)
        return Draws(sequences, tokens, DrawScores(logits, sequences, tokens), errors, best)

    def _choose_beams(self, searches: list[Job], candidates: list[Draws]) -> list[BeamDraws]:
        """Leaves each beam's row ready for the next step: its parent's cache, and its token as the input."""
        tokens = torch.cat([draws.tokens for draws in candidates])
        logprobs = torch.cat([draws.logprobs for draws in candidates if draws.logprobs is not None])
        results, end = [], 0
        for width, group in groupby(searches, key=lambda job: job.width):
            jobs = list(group)
            start, end = end, end + width * len(jobs)
            try:
                choice = choose(jobs, tokens[start:end], logprobs[start:end])
            except torch.OutOfMemoryError:
                results.append(BeamDraws(jobs, None))
                continue
            moved = moves(jobs, choice)
            self._runner.remember(moved[0], choice.tokens[:, :width].flatten())
            self._runner.move_beams(moved, max(len(job.sequences[0].tokens) for job in jobs) - 1)
            results.append(BeamDraws(jobs, Choice(*map(download, choice))))
        return results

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
