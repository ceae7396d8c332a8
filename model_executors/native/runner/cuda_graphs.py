"""CUDA graphs of forward passes, one for each of a ladder of shapes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Any

import torch

from model_executors.native.kernels.batch import LONGEST_GRAPH
from model_executors.native.runner.inputs import Shape
from model_formats.spec.stack import ModelSpec
from model_formats.spec.tensors import layer_tensors

_DECODE_RUNGS = (1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, 512, 32), *range(512, LONGEST_GRAPH, 64))
_MIXED_RUNGS = (16, 32, *range(64, 512, 32), *range(512, 1024, 64), *range(1024, LONGEST_GRAPH, 128))
# With so few weights in a layer, an encoder runs even a much longer pass in less time than the host takes to launch it.
_SMALL_LAYER, _LONGEST_SMALL_GRAPH = 2**24, 8192
_ENCODER_RUNGS = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, *range(LONGEST_GRAPH, _LONGEST_SMALL_GRAPH, 512))


def longest_graph(spec: ModelSpec) -> int:
    """In tokens. Only an encoder's may pass `LONGEST_GRAPH`."""
    if (encoder := spec.encoder) is None:
        return LONGEST_GRAPH
    weights = sum(math.prod(info.shape) for info in layer_tensors(encoder, encoder.layers[0]).values())
    return _LONGEST_SMALL_GRAPH if weights <= _SMALL_LAYER else LONGEST_GRAPH


class Graphs:
    def __init__(self, rows: int, step_tokens: int, longest: int = LONGEST_GRAPH) -> None:
        self._decode = [Shape(tokens, tokens, 0) for tokens in _ladder(_DECODE_RUNGS, rows)]
        self._mixed = [
            Shape(tokens, min(tokens, rows), _tiles(tokens)) for tokens in _ladder(_MIXED_RUNGS, step_tokens)
        ]
        encoded = _ladder(_ENCODER_RUNGS, step_tokens, longest)
        self.encoder_shapes = [Shape(tokens, 0, _tiles(tokens)) for tokens in encoded]
        # Largest first: captured in this order, later graphs fit in the memory of the first.
        self.decoder_shapes = sorted(self._decode + self._mixed, reverse=True)
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self.pool: Any = torch.cuda.graph_pool_handle()

    def decoder_shape(self, needed: Shape) -> Shape | None:
        return _fitting(self._mixed if needed.tiles else self._decode, needed)

    def encoder_shape(self, needed: Shape) -> Shape | None:
        return _fitting(self.encoder_shapes, needed)

    def run(self, key: Hashable, launch: Callable[[], object]) -> None:
        """Replay `launch`. The first time, run it for real, which also compiles its kernels, and capture it."""
        if graph := self._graphs.get(key):
            graph.replay()
            return
        launch()
        graph = torch.cuda.CUDAGraph()
        # Other threads may be copying adapters meanwhile.
        graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
        self._graphs[key] = graph


def _ladder(rungs: tuple[int, ...], most: int, longest: int = LONGEST_GRAPH) -> list[int]:
    last = min(most, longest)
    return [*(rung for rung in rungs if rung < last), last]


def _tiles(tokens: int) -> int:
    """Room for prompts of 32 tokens; a step of many shorter ones takes the next shape, or none."""
    return 2 + tokens // 32


def _fitting(shapes: list[Shape], needed: Shape) -> Shape | None:
    nearest = bisect_left(shapes, (needed.tokens,))
    return next((shape for shape in shapes[nearest : nearest + 2] if shape.holds(needed)), None)
