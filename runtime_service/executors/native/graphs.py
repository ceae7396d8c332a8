"""CUDA graphs of the decoder's forward pass, one for each of a ladder of shapes."""

from bisect import bisect_left
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from runtime_service.executors.native.inputs import Shape
from runtime_service.executors.native.model import Transformer

# A longer step keeps the device busy for longer than its kernels take to launch, and padding it costs more.
_LONGEST_MIXED_STEP = 2048
_RUNGS = (1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, 512, 32), *range(512, 2048, 64), 2048)
_MIXED_RUNGS = (16, 32, *range(64, 512, 32), *range(512, 1024, 64), *range(1024, 2048, 128), _LONGEST_MIXED_STEP)


class Graphs:
    def __init__(self, model: Transformer, rows: int, step_tokens: int) -> None:
        self._decode_shapes = [Shape(tokens, tokens, 0) for tokens in _ladder(_RUNGS, rows)]
        self._mixed_shapes = [
            Shape(tokens, min(tokens, rows), 2 + tokens // 32) for tokens in _ladder(_MIXED_RUNGS, step_tokens)
        ]
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        longest = self.shapes[0].tokens
        self._hidden = torch.empty(longest, model.hidden_size, dtype=model.dtype, device=model.device)

    @property
    def shapes(self) -> list[Shape]:
        """Largest first: captured in this order, later graphs fit in the memory of the first."""
        return sorted(self._decode_shapes + self._mixed_shapes, reverse=True)

    def shape_for(self, needed: Shape) -> Shape | None:
        shapes = self._mixed_shapes if needed.tiles else self._decode_shapes
        fitting = (shape for shape in shapes[bisect_left(shapes, (needed.tokens,)) :][:2] if shape.holds(needed))
        return next(fitting, None)

    def run(self, shape: Shape, variant: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        """Replay `forward`. The first time, run it for real, which also compiles its kernels, and capture it."""
        hidden = self._hidden[: shape.tokens]
        if graph := self._graphs.get((shape, variant)):
            graph.replay()
            return hidden
        hidden.copy_(forward())
        graph = torch.cuda.CUDAGraph()
        # Other threads may be copying adapters meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            hidden.copy_(forward())
        finally:
            graph.capture_end()
        self._graphs[shape, variant] = graph
        return hidden


def _ladder(rungs: tuple[int, ...], most: int) -> list[int]:
    return [*(rung for rung in rungs if rung < most), min(most, rungs[-1])][: len(rungs)]
