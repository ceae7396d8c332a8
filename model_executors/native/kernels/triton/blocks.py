"""Copies between blocks of the cache that only the device knows."""

import triton
import triton.language as tl
from torch import Tensor

_LANES, _BYTES = 8, 1024


def copy_blocks(memory: Tensor, sources: Tensor, targets: Tensor) -> None:
    lanes, blocks, lane_bytes = memory.shape
    _copy_blocks[(len(sources), triton.cdiv(lanes, _LANES))](
        memory, sources, targets, lanes, blocks, LANE_BYTES=lane_bytes, LANES=_LANES, BYTES=_BYTES
    )


@triton.jit(do_not_specialize=["lanes", "blocks"])
def _copy_blocks(
    memory_ptr, sources_ptr, targets_ptr, lanes, blocks,
    LANE_BYTES: tl.constexpr, LANES: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    source, target = tl.load(sources_ptr + tl.program_id(0)), tl.load(targets_ptr + tl.program_id(0))
    if source != target:
        lane = (tl.program_id(1) * LANES + tl.arange(0, LANES))[:, None]
        first = lane.to(tl.int64) * blocks
        for start in range(0, LANE_BYTES, BYTES):
            at = start + tl.arange(0, BYTES)[None, :]
            inside = (lane < lanes) & (at < LANE_BYTES)
            values = tl.load(memory_ptr + (first + source) * LANE_BYTES + at, inside)
            tl.store(memory_ptr + (first + target) * LANE_BYTES + at, values, inside)
