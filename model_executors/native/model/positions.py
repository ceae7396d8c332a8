"""Tables for the three ways in which attention learns of positions."""

import math

import torch
from torch import Tensor

from model_executors.native.kernels.protocol import Rotary
from model_formats.spec.rope import LongRopeScaling, RopeSpec
from model_formats.spec.stack import RelativeSpec


def rotary(rope: RopeSpec, positions: int, device: torch.device) -> Rotary:
    # Cached keys cannot be turned again as a sequence grows, so the longest allowed one picks LongRoPE's factors.
    long = isinstance(rope.scaling, LongRopeScaling) and positions > rope.scaling.original_max_positions
    frequencies = torch.tensor(rope.frequencies(long), dtype=torch.float32, device=device)
    angles = torch.arange(positions, device=device)[:, None] * frequencies
    return Rotary(torch.stack([angles.cos(), angles.sin()], 1) * rope.magnitude, rope.style == "gptj")


def alibi_slopes(heads: int, scale: float, device: torch.device) -> Tensor:
    """A geometric series over the largest power of two; further heads take the values in between."""
    whole = 2 ** int(math.log2(heads))
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return torch.tensor([scale * 2 ** (-4 * step / whole) for step in steps], dtype=torch.float32, device=device)


def relative_bias(table: Tensor, relative: RelativeSpec, causal: bool) -> Tensor:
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
