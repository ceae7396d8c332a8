"""A long chunk's attention to a long past, by cuDNN, which on Hopper is made for it.

cuDNN builds a plan for each shape, which takes a good part of a second, so it only gets blocks of a few fixed sizes.
They hold keys that all of the chunk sees, so there is no mask. Their results are merged by their log-sum-exp, and the
tile kernel goes on from there with the remaining keys.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.batch import Batch, TokenRun
from model_executors.native.kernels.protocol import Heads, Pages
from model_executors.native.kernels.triton.flash_attention import Past, widen
from model_executors.native.kernels.triton.launch import is_hopper

log = logging.getLogger(__name__)

# A chunk with fewer tokens before it is left to the tile kernel.
LEAST_PAST = 8192
QUERY_BLOCK = 2048
# Largest first. Each is a multiple of the tile kernel's block of keys.
KEY_BLOCKS = (16384, 4096)
_ROWS = 32
# Then it is never called again: PyTorch keeps a null pointer for a plan that it could not build.
cudnn_failed = False


class LongRuns(NamedTuple):
    runs: list[TokenRun]
    # For each token of the batch: how many of its first keys are attended to here.
    keys: Tensor


def long_runs(batch: Batch) -> LongRuns | None:
    runs = [run for run in batch.runs if run.tokens >= QUERY_BLOCK and run.position >= LEAST_PAST]
    if not runs:
        return None
    keys = torch.zeros_like(batch.positions)
    for run in runs:
        keys[run.first : run.first + run.tokens] = run.position - run.position % KEY_BLOCKS[-1]
    return LongRuns(runs, keys)


def takes(heads: Heads) -> bool:
    plain = all(each is None for each in (heads.window, heads.soft_cap, heads.slopes, heads.relative_bias))
    return plain and heads.size in (64, 128)


def has_cudnn(x: Tensor) -> bool:
    return x.element_size() == 2 and is_hopper(x.device)


def attend_past(x: Tensor, long: LongRuns, heads: Heads, pages: Pages) -> Past | None:
    """`x` begins with the final q. Values are as they are stored, without the cache's scale.

    None where cuDNN does not work, which must not end the worker and its requests: the tile kernel needs no help.
    """
    global cudnn_failed
    if cudnn_failed:
        return None
    queries, size = heads.queries, heads.size
    result = x.new_empty(len(x), queries, size, dtype=torch.float32)
    log_sums = result.new_empty(len(x), queries)
    for run in long.runs:
        for start, count in _key_blocks(run.position):
            k, v = _gathered(pages, run.row, start, count, x.dtype)
            for first in range(run.first, end := run.first + run.tokens, QUERY_BLOCK):
                # The last block reaches back over tokens that are done, so that it has the same shape.
                done = max(0, first + QUERY_BLOCK - end)
                q = x[first - done : first - done + QUERY_BLOCK][None, :, : queries * size]
                q = q.unflatten(2, (queries, size)).transpose(1, 2)
                try:
                    part, sums = cudnn_attention(q, k, v, heads.scale * pages.scale)
                except RuntimeError:
                    cudnn_failed = True
                    log.exception("cuDNN's attention failed, so long prompts are read without it, more slowly")
                    return None
                _merge[(triton.cdiv(QUERY_BLOCK - done, _ROWS), queries)](
                    part, sums, result, log_sums, part.stride(1), part.stride(2), sums.stride(1), sums.stride(2),
                    first - done, done, QUERY_BLOCK, start, QUERIES=queries, SIZE=size, ROWS=_ROWS,
                )  # fmt: skip
    return Past(long.keys, result, log_sums)


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """All are [1, heads, tokens, size], with GQA. `scaled_dot_product_attention` would not give the log-sum-exp."""
    result, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, scale=scale)
    return result, log_sums


def _key_blocks(position: int) -> Iterator[tuple[int, int]]:
    start = 0
    for count in KEY_BLOCKS:
        while start + count <= position:
            yield start, count
            start += count


def _gathered(pages: Pages, row: int, start: int, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    vectors, page_count, page_size, size = pages.data.shape
    both = torch.empty(2, 1, vectors // 2, count, size, dtype=dtype, device=pages.data.device)
    _gather[(count // _ROWS, vectors)](
        pages.data, pages.table[row], both, page_count, start, count,
        SIZE=size, PAGE=page_size, PAGE_STRIDE=pages.page_stride, ROWS=_ROWS,
    )  # fmt: skip
    return both[0], both[1]


@triton.jit(do_not_specialize=["table_ptr", "page_count", "start", "count"])
def _gather(
    cache_ptr, table_ptr, out_ptr, page_count, start, count,
    SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    vector, steps = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    keys, columns = start + steps, tl.arange(0, SIZE)[None, :]
    slots = (vector * page_count + tl.load(table_ptr + keys // PAGE)) * PAGE_STRIDE + keys % PAGE
    values = widen(tl.load(cache_ptr + slots[:, None] * SIZE + columns), out_ptr.dtype.element_ty)
    tl.store(out_ptr + (vector * count + steps)[:, None] * SIZE + columns, values)


@triton.jit(do_not_specialize=["first", "done", "count", "earlier_keys"])
def _merge(
    part_ptr, sums_ptr, result_ptr, log_sums_ptr, part_head, part_token, sums_head, sums_token,
    first, done, count, earlier_keys, QUERIES: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head, steps = tl.program_id(1), (done + tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns, inside = tl.arange(0, SIZE)[None, :], steps < count
    places = (first + steps).to(tl.int64) * QUERIES + head
    part = tl.load(part_ptr + head * part_head + steps * part_token + columns, inside, 0.0).to(tl.float32)
    new = tl.load(sums_ptr + head * sums_head + steps * sums_token, inside, 0.0)
    begun = steps < tl.where(earlier_keys > 0, count, 0)
    old = tl.load(log_sums_ptr + places, begun, -float("inf"))
    result = tl.load(result_ptr + places * SIZE + columns, begun, 0.0)
    top = tl.maximum(old, new)
    old, new = tl.exp(old - top), tl.exp(new - top)
    tl.store(result_ptr + places * SIZE + columns, (result * old + part * new) / (old + new), inside)
    # Other warps read the same sums, and must have done so.
    tl.debug_barrier()
    tl.store(log_sums_ptr + places, top + tl.log(old + new), inside)
