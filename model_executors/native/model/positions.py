"""What attention knows of positions: its window, and the tables that layers share."""

import math
from functools import cache

import torch
from torch import Tensor

from model_executors.native.kernels.protocol import Rotary
from model_executors.native.model.shard import ShardReader
from model_formats.spec.rope import LongRopeScaling, RopeSpec
from model_formats.spec.stack import RelativeSpec
from model_formats.spec.tower import TowerSpec


class Positions:
    def __init__(
        self,
        reader: ShardReader,
        max_positions: int,
        window: int | None = None,
        sinks: int = 0,
        tower: TowerSpec | None = None,
    ) -> None:
        """`window` and `sinks` are the load's own."""
        self._max_positions, self._window, self._sinks = max_positions, window, sinks
        spec, group, device = reader.shard.spec, reader.shard.group, reader.device
        self.rotary = cache(lambda rope: _rotary(rope, max_positions, device, tower.rope_axes if tower else ()))
        self.bidirectional_layers = tower.bidirectional_layers if tower else ()
        # Takes the heads of one rank.
        self.alibi_slopes = cache(
            lambda heads, scale: _alibi_slopes(heads * group.size, scale, device).chunk(group.size)[group.rank].clone()
        )
        self.relative_bias = None
        if relative := spec.relative:
            self.relative_bias = reader.part(
                "relative_bias", lambda: _relative_bias(reader.tensor("relative_bias.weight"), relative, spec.causal)
            )

    def window(self, own: int | None) -> tuple[int | None, int]:
        """The window and the sink tokens of a layer that the spec gives the window `own`."""
        window = min(own or self._max_positions, self._window or self._max_positions)
        return (window, self._sinks) if window < self._max_positions else (None, 0)


def _rotary(rope: RopeSpec, positions: int, device: torch.device, axes: tuple[int, ...]) -> Rotary:
    # Cached keys cannot be turned again as a sequence grows, so the longest allowed one picks LongRoPE's factors.
    long = isinstance(rope.scaling, LongRopeScaling) and positions > rope.scaling.original_max_positions
    frequencies = torch.tensor(rope.frequencies(long), dtype=torch.float32, device=device)
    angles = torch.arange(positions, device=device)[:, None] * frequencies
    table = torch.stack([angles.cos(), angles.sin()], 1) * rope.magnitude
    return Rotary(table, rope.style == "gptj", torch.tensor(axes, dtype=torch.int32, device=device) if axes else None)


def _alibi_slopes(heads: int, scale: float, device: torch.device) -> Tensor:
    """A geometric series over the largest power of two; further heads take the values in between."""
    whole = 2 ** int(math.log2(heads))
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return torch.tensor([scale * 2 ** (-4 * step / whole) for step in steps], dtype=torch.float32, device=device)


def _relative_bias(table: Tensor, relative: RelativeSpec, causal: bool) -> Tensor:
    """T5's [heads, buckets] table, spread over the offsets from -max_distance to max_distance."""
    offsets = torch.arange(-relative.max_distance, relative.max_distance + 1)
    side = relative.num_buckets if causal else relative.num_buckets // 2
    distance = (-offsets).clamp(min=0) if causal else offsets.abs()
    exact = side // 2
    # In float32 and in this order, as the model was trained: some distances lie right on a bucket's edge.
    far = torch.log(distance.clamp(min=exact) / exact) / math.log(relative.max_distance / exact) * (side - exact)
    buckets = torch.where(distance < exact, distance, (exact + far.long()).clamp(max=side - 1))
    if not causal:
        buckets += side * (offsets > 0)
    return table.float()[:, buckets.to(table.device)].contiguous()
