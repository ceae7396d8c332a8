"""The tile that `matmul` gives each product, from timings on Hopper. Other GPUs get what fits their shared memory."""

from typing import NamedTuple

import torch
import triton

from model_executors.native.kernels.triton.launch import is_hopper
from model_executors.native.kernels.weight import FP8, Weight

# What sm86, sm89 and sm120 allow a program, less room for the compiler's own use.
_SMALL_SHARED_BYTES = 92 * 1024
# A matrix of this many rows keeps all multiprocessors busy with the tallest tile.
_TALL = 24 * 1024
_LARGE = 4096 * 4096


class Tiling(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    programs: int = 1  # columns are split until there are about this many
    tokens_left: bool = False  # the tokens are the left operand, and not the rows
    tma: bool = False  # the tokens come by TMA


def tiling(tokens: int, weight: Weight, routed: bool) -> Tiling:
    """With experts, `tokens` is how many each gets on average. The busier ones should still fit one tile."""
    if weight.groups:
        return _byte_groups(2 * tokens if routed else tokens, weight)
    if weight.dtype == torch.float32:
        return Tiling(16, 32, 128 if weight.four_bit else 32, 4, 2, 64)
    if weight.four_bit:
        tile = _four_bit(2 * tokens if routed else tokens, weight, routed)
    else:
        tile = _experts(tokens, weight) if routed else _dense(tokens, weight)
    return tile if is_hopper(weight.values.device) else _shrunk(tile, weight)


def expands(tokens: int, weight: Weight) -> bool:
    """Whether so many tokens repay a pass that turns an int8 or 4-bit matrix into floats for cuBLAS."""
    return tokens > (128 if weight.four_bit is None else 4096 if _takes_tma(weight) else 256)


def streams(tokens: int, weight: Weight) -> bool:
    """A few tokens times a large 16-bit matrix, where overlapped launches keep the memory busier than cuBLAS does."""
    floats = weight.values.dtype in (torch.bfloat16, torch.float16) and weight.columns % 128 == 0
    return 1 < tokens <= 16 and floats and weight.values.numel() >= _LARGE and is_hopper(weight.values.device)


def _takes_tma(weight: Weight) -> bool:
    return is_hopper(weight.values.device) and weight.dtype != torch.float32 and weight.columns % 8 == 0


def _four_bit(tokens: int, weight: Weight, routed: bool) -> Tiling:
    tma = not routed and _takes_tma(weight)
    if tokens <= 16:
        return Tiling(16, 64, 256, 4, 3, 924)
    if tokens <= 32:
        return Tiling(32, 128, 256, 4, 3, 264)
    if tokens <= 64:
        return Tiling(64, 128, 128, 4, 4, 264, tma=tma)
    if tokens <= 128 or 256 < tokens <= 384 or (routed and tokens <= 1024):
        return Tiling(128, 256 if tma and weight.rows >= _TALL else 128, 128, 8, 4, 132, tma=tma)
    return Tiling(256, 128, 128, 8, 3, 132, tma=tma)


def _byte_groups(tokens: int, weight: Weight) -> Tiling:
    """Those of int8, not timed anew. A step stays within one group, and may need a second accumulator."""
    if weight.dtype == torch.float32:
        tile = Tiling(16, 32, 32, 4, 2, 64)
    elif tokens <= 128:
        tile = Tiling(16, 64, 128, 4, 4, 512) if tokens <= 16 else Tiling(64, 64, 128, 4, 3, 256)
    else:
        tile = Tiling(128, 128, 128 if weight.rounds_inputs else 64, 8, 3)
    return tile._replace(depth=min(tile.depth, (weight.groups and weight.groups.size) or tile.depth))


def _experts(tokens: int, weight: Weight) -> Tiling:
    depth = 128 if weight.values.dtype == FP8 else 64
    if tokens <= 8:
        return Tiling(16, 128, 2 * depth, 4, 3, 264)
    if tokens <= 48:
        return Tiling(64, 128, depth, 4, 4)
    return Tiling(128, 256, depth, 8, 4, tokens_left=weight.values.dtype != torch.int8)


def _dense(tokens: int, weight: Weight) -> Tiling:
    """Routers, int8, what `streams`, and the shapes of FP8 that cuBLAS refuses."""
    if streams(tokens, weight):
        return Tiling(16, 64, 128, 4, 6 if weight.rows >= _TALL else 4, 264)
    if tokens > 128 and weight.values.dtype == FP8:
        return Tiling(128, 128, 64, 8, 3)
    rows = min(max(triton.next_power_of_2(weight.rows), 16), 64)
    return Tiling(16, rows, 128, 4, 4, 512) if tokens <= 16 else Tiling(64, rows, 128, 4, 3, 256)


def _shrunk(tile: Tiling, weight: Weight) -> Tiling:
    tile = tile._replace(tokens=min(tile.tokens, 128), rows=min(tile.rows, 128))
    row_bytes = 0.625 if weight.four_bit else weight.values.element_size()
    stage_bytes = tile.depth * (tile.rows * row_bytes + tile.tokens * (1 if weight.values.dtype == FP8 else 2))
    # One stage is in registers.
    return tile._replace(stages=min(tile.stages, 1 + int(_SMALL_SHARED_BYTES // stage_bytes)))
