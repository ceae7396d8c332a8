"""Split-KV: several programs share a decoding token's keys, and one more kernel combines their results."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.protocol import Pages
from model_executors.native.kernels.triton.launch import await_inputs, inverse, narrow, overlap

# Contexts are split until this many programs are busy. Up to `_MOST_PROGRAMS`, spare ones stand by for contexts
# longer than `_LONG_SHARE`, so that one long sequence does not hold up a batch of short ones.
_BUSY_PROGRAMS = 512
_MOST_PROGRAMS = 2048
_LONG_SHARE = tl.constexpr(2048)
_MAX_SPLITS = 32


class Split(NamedTuple):
    splits: int
    # How many of them share a context that is not long.
    wanted: int
    parts: Tensor | None = None  # [tokens, heads, splits, size]: each split's result
    tops: Tensor | None = None  # [tokens, heads, splits]: the base-2 logarithm of its softmax's sum
    used: Tensor | None = None  # [tokens]: how many splits had keys


def split_kv(programs: int, block: int, pages: Pages, tokens: int, heads: int, size: int) -> Split:
    longest = pages.table.shape[1] * pages.data.shape[2]
    wanted = max(min(_BUSY_PROGRAMS // programs, triton.cdiv(longest, block), _MAX_SPLITS), 1)
    splits = max(min(_MOST_PROGRAMS // programs, triton.cdiv(longest, _LONG_SHARE.value), _MAX_SPLITS), wanted)
    if splits == 1:
        return Split(splits, wanted)
    parts = pages.table.new_empty(tokens, heads, splits, size, dtype=torch.float32)
    return Split(splits, wanted, parts, parts.new_empty(tokens, heads, splits), pages.table.new_empty(tokens))


def combine(split: Split, out: Tensor, fp8_scale: float | None = None) -> None:
    if split.parts is not None:
        tokens, heads, splits, size = split.parts.shape
        _combine[(tokens * heads,)](
            split.parts, split.tops, split.used, out, splits, inverse(fp8_scale),
            QUERIES=heads, SIZE=size, SIZE_BLOCK=max(triton.next_power_of_2(size), 32), SPLIT_BLOCK=_MAX_SPLITS,
            num_warps=2 if size <= 256 else 8, **overlap(out.device),
        )  # fmt: skip


@triton.jit
def keys_per_split(count, wanted, BLOCK: tl.constexpr):
    """The grid's second axis counts the splits."""
    share = tl.maximum(tl.cdiv(count, tl.num_programs(1)), tl.minimum(tl.cdiv(count, wanted), _LONG_SHARE))
    return tl.maximum(tl.cdiv(share, BLOCK), 1) * BLOCK


@triton.jit(do_not_specialize=["splits"])
def _combine(
    parts_ptr, tops_ptr, used_ptr, out_ptr, splits, inverse_scale,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, SPLIT_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0)
    split = tl.arange(0, SPLIT_BLOCK)[:, None]
    columns = tl.arange(0, SIZE_BLOCK)
    await_inputs(OVERLAP)
    used = tl.load(used_ptr + at // QUERIES)
    if used < 2:
        return
    tops = tl.load(tops_ptr + at * splits + split, split < used, -float("inf"))
    parts = tl.load(parts_ptr + (at * splits + split) * SIZE + columns, (split < used) & (columns < SIZE), 0.0)
    weights = tl.exp2(tops - tl.max(tops))
    result = narrow(tl.sum(parts * weights, 0) / tl.sum(weights), out_ptr, inverse_scale)
    tl.store(out_ptr + at * SIZE + columns, result, columns < SIZE)
