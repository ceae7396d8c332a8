"""Where a request's pictures lie in its prompt."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_executors.native.kernels.batch import AHEAD, OFFSET_COLUMNS
from service_core.errors import InvalidArgument


class Span(NamedTuple):
    """Consecutive placeholder tokens, which stand for a picture's rows from `first_row` on."""

    start: int
    stop: int
    picture: int
    first_row: int


class Spans:
    """`names` say what each picture shows, and `counts` how many rows it has."""

    def __init__(self, prompt: Sequence[int], placeholder: int | None, names: list[str], counts: list[int]) -> None:
        places = np.flatnonzero(np.asarray(prompt) == placeholder)
        if len(places) != sum(counts):
            raise InvalidArgument(
                "PICTURE_COUNT",
                f"The prompt has {len(places)} placeholders (token {placeholder}); its pictures need {sum(counts)}.",
            )
        self.names, self._prompt_len = names, len(prompt)
        self._spans = [
            Span(int(run[0]), int(run[-1]) + 1, picture, int(np.searchsorted(own, run[0])))
            for picture, own in enumerate(np.split(places, np.cumsum(counts)[:-1]))
            for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
        ]
        # The longest span that must be computed in one step; 0 if none must.
        self.whole = 0
        # Of the prompt's tokens, and then one row for all later ones.
        self._offsets = np.zeros((len(prompt) + 1, OFFSET_COLUMNS), np.int32)

    def see_each_other(self) -> None:
        for start, stop, *_ in self._spans:
            self._offsets[start:stop, AHEAD] = np.arange(stop - start)[::-1]
            self.whole = max(self.whole, stop - start)

    def place_on_grids(self, widths: list[int]) -> None:
        """M-RoPE: a picture's tokens count rows and columns from its start, and text goes on after the larger count."""
        if len(self._spans) != len(widths):
            raise InvalidArgument("INVALID_PROMPT", "This model needs each picture's placeholders in one unbroken run.")
        shift = 0
        for (start, stop, *_), width in zip(self._spans, widths, strict=True):
            cells = np.arange(stop - start)
            places = np.stack([0 * cells, *np.divmod(cells, width)], 1)
            self._offsets[start:stop, :AHEAD] = shift + places - cells[:, None]
            shift += int(places.max()) + 1 - len(cells)
            self._offsets[stop:, :AHEAD] = shift

    def offsets(self, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        """Rows of `Batch.offsets`."""
        return self._offsets[np.minimum(positions, self._prompt_len)]

    def within(self, start: int, stop: int) -> list[Span]:
        """Those that have a token in this range."""
        first = bisect_right(self._spans, start, key=attrgetter("stop"))
        return self._spans[first : bisect_left(self._spans, stop, key=attrgetter("start"))]

    def chunk_end(self, stop: int) -> int:
        """The first place from `stop` on where a chunk can end."""
        return cut[0].stop if self.whole and (cut := self.within(stop - 1, stop)) else stop
