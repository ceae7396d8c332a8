"""FlashAttention-3's schedule for the long runs of a large step, on Hopper.

Their keys are first gathered from the cache, so that one warp can fetch them by TMA into a ring of slots. Two warp
groups read those, each at its own pace, which takes Gluon. One block's softmax runs while the tensor cores weigh the
values of the block before.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from model_executors.native.kernels.protocol import Heads, Pages
from model_executors.native.kernels.triton.attention_scores import NO_SCORE, softmax_step
from model_executors.native.kernels.triton.flash_attention import widen
from model_executors.native.kernels.triton.launch import await_inputs, inverse, multiprocessors, narrow, overlap
from model_executors.native.kernels.triton.prompt_plan import BLOCK, Prompts

_BLOCK, _HALF = gl.constexpr(BLOCK), gl.constexpr(BLOCK // 2)
# A slot holds a block of queries, keys or values.
_SLOTS = gl.constexpr(6)
_SHARED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
_GATHERED_ROWS = 32
# Later versions have another name for it.
_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


def attend_prompts(
    x: Tensor, out: Tensor, prompts: Prompts, heads: Heads, pages: Pages, fp8_scale: float | None
) -> None:
    """`x` begins with the final q. Without any tile, this only compiles the kernels."""
    blocks, items = len(prompts.blocks), len(prompts.tiles) * heads.queries
    gathered = x.new_empty(max(blocks, 1) * 2 * heads.keys * BLOCK, BLOCK)
    _gather[(blocks * BLOCK // _GATHERED_ROWS, 2 * heads.keys)](
        pages.data, pages.table, prompts.blocks, gathered, pages.table.stride(0), pages.data.shape[1],
        PAGE=pages.data.shape[2], PAGE_STRIDE=pages.page_stride, ROWS=_GATHERED_ROWS, **overlap(x.device),
    )  # fmt: skip
    _attend_prompts[(min(items, multiprocessors(x.device)),)](
        TensorDescriptor.from_tensor(x, [BLOCK, BLOCK], _SHARED),
        TensorDescriptor.from_tensor(gathered, [BLOCK, BLOCK], _SHARED),
        prompts.tiles, out, items, heads.scale * pages.scale, pages.scale, inverse(fp8_scale),
        QUERIES=heads.queries, KEYS=heads.keys, num_warps=4, **overlap(x.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_ptr", "table_stride", "page_count"])
def _gather(
    cache_ptr, table_ptr, blocks_ptr, out_ptr, table_stride, page_count,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Into [blocks, keys and values, positions, size]. The rest of a block is zero, since masks do not stop a NaN."""
    PARTS: tl.constexpr = _BLOCK // ROWS
    block, vector = tl.program_id(0) // PARTS, tl.program_id(1).to(tl.int64)
    steps, columns = tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, _BLOCK)[None, :]
    await_inputs(OVERLAP)
    blocks_ptr += 3 * block
    row, start, count = tl.load(blocks_ptr), tl.load(blocks_ptr + 1), tl.load(blocks_ptr + 2)
    page = tl.load(table_ptr + row * table_stride + (start + steps) // PAGE, steps < count, 0)
    slots = (vector * page_count + page) * PAGE_STRIDE + (start + steps) % PAGE
    values = widen(tl.load(cache_ptr + slots * _BLOCK + columns, steps < count, 0.0), out_ptr.dtype.element_ty)
    tl.store(out_ptr + ((block * tl.num_programs(1) + vector) * _BLOCK + steps) * _BLOCK + columns, values)


@gluon.jit(do_not_specialize=["items"])
def _attend_prompts(
    q_tiles, kv_tiles, tiles_ptr, out_ptr, items, scale, value_scale, inverse_scale,
    QUERIES: gl.constexpr, KEYS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """An item is one head of one tile."""
    ring = gl.allocate_shared_memory(q_tiles.dtype, [_SLOTS, _BLOCK, _BLOCK], q_tiles.layout)
    barriers, scales = _new_barriers(), (scale, value_scale, inverse_scale)
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_attend, (ring, barriers, tiles_ptr, out_ptr, items, scales, gl.constexpr(0), QUERIES)),
            (_attend, (ring, barriers, tiles_ptr, out_ptr, items, scales, gl.constexpr(1), QUERIES)),
            (_fetch, (ring, barriers, q_tiles, kv_tiles, tiles_ptr, items, QUERIES, KEYS)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _fetch(ring, barriers, q_tiles, kv_tiles, tiles_ptr, items, QUERIES: gl.constexpr, KEYS: gl.constexpr):
    """The queries, and then keys and values by turns, from the last block to the first."""
    turn = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        tile_ptr, head = tiles_ptr + item // QUERIES * 4, item % QUERIES
        last, first, token = gl.load(tile_ptr), gl.load(tile_ptr + 1), gl.load(tile_ptr + 2)
        slot, arrived = _await_free(barriers, turn, q_tiles.block_type.nbytes)
        _load(q_tiles, [token, head * _BLOCK], arrived, ring.index(slot))
        turn += 1
        for step in range(2 * (last - first + 1)):
            slot, arrived = _await_free(barriers, turn, kv_tiles.block_type.nbytes)
            vector = (2 * (last - step // 2) + step % 2) * KEYS + head // (QUERIES // KEYS)
            _load(kv_tiles, [vector * _BLOCK, 0], arrived, ring.index(slot))
            turn += 1


@gluon.jit
def _attend(ring, barriers, tiles_ptr, out_ptr, items, scales, HALF: gl.constexpr, QUERIES: gl.constexpr):
    scale, value_scale, inverse_scale = scales
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _BLOCK, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    ROWS: gl.constexpr = gl.SliceLayout(1, SUMS)
    zeros, turn = gl.zeros([_HALF, _BLOCK], gl.float32, SUMS), 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        tile_ptr = tiles_ptr + item // QUERIES * 4
        earlier = gl.load(tile_ptr) - gl.load(tile_ptr + 1)
        token, existing = gl.load(tile_ptr + 2), gl.load(tile_ptr + 3)
        slot = _await_full(barriers, turn)
        q = ring.index(slot).slice(HALF * _HALF, _HALF).load(LEFT)
        keys = _await_full(barriers, turn + 1)
        scoring = warpgroup_mma(q, ring.index(keys).permute((1, 0)), zeros, use_acc=False, is_async=True)
        scores = warpgroup_mma_wait(0, deps=[scoring])
        _release(barriers, slot)
        _release(barriers, keys)
        queries = HALF * _HALF + gl.arange(0, _HALF, ROWS)
        seen = gl.arange(0, _BLOCK, gl.SliceLayout(0, SUMS))[None, :] <= queries[:, None]
        top, total = gl.full([_HALF], NO_SCORE, gl.float32, ROWS), gl.zeros([_HALF], gl.float32, ROWS)
        found, factor, top, total = softmax_step(gl.where(seen, scores, -float("inf")), scale, top, total)
        weights, acc = gl.convert_layout(found.to(ring.dtype), LEFT), zeros
        values = _await_full(barriers, turn + 2)
        turn += 3
        for _ in range(earlier):
            keys = _await_full(barriers, turn)
            scoring = warpgroup_mma(q, ring.index(keys).permute((1, 0)), zeros, use_acc=False, is_async=True)
            weighing = warpgroup_mma(weights, ring.index(values), acc, is_async=True)
            scores = warpgroup_mma_wait(1, deps=[scoring])
            _release(barriers, keys)
            found, factor, top, total = softmax_step(scores, scale, top, total)
            # Here, since the assembler would otherwise put the softmax after the wait for the tensor cores.
            next_values = _await_full(barriers, turn + 1)
            acc, weights, found = warpgroup_mma_wait(0, deps=[weighing, weights, found])
            _release(barriers, values)
            weights, acc = gl.convert_layout(found.to(ring.dtype), LEFT), acc * factor
            values, turn = next_values, turn + 2
        weighing = warpgroup_mma(weights, ring.index(values), acc, is_async=True)
        acc, weights = warpgroup_mma_wait(0, deps=[weighing, weights])
        _release(barriers, values)
        result = narrow(acc * (value_scale / total)[:, None], out_ptr, inverse_scale)
        _store(out_ptr + (token.to(gl.int64) * QUERIES + item % QUERIES) * _BLOCK, result, existing, HALF, QUERIES)


@gluon.jit
def _store(out_ptr, result, existing, HALF: gl.constexpr, QUERIES: gl.constexpr):
    LINES: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    steps = HALF * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, LINES))[:, None]
    columns = gl.arange(0, _BLOCK, gl.SliceLayout(0, LINES))[None, :]
    inside = (steps >= existing >> 8) & (steps < (existing & 255))
    gl.store(out_ptr + steps * (QUERIES * _BLOCK) + columns, gl.convert_layout(result, LINES), inside)


@gluon.jit
def _new_barriers():
    full = gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(_SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=2)
    return full, free


@gluon.jit
def _await_free(barriers, turn, BYTES: gl.constexpr):
    """Returns the slot of this turn, and the barrier to which its loads report."""
    full, free = barriers
    slot = turn % _SLOTS
    mbarrier.wait(free.index(slot), (turn // _SLOTS + 1) % 2)
    mbarrier.expect(full.index(slot), BYTES)
    return slot, full.index(slot)


@gluon.jit
def _await_full(barriers, turn):
    full, _ = barriers
    slot = turn % _SLOTS
    mbarrier.wait(full.index(slot), turn // _SLOTS % 2)
    return slot


@gluon.jit
def _release(barriers, slot):
    mbarrier.arrive(barriers[1].index(slot))
