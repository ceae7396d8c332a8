"""The parts of attention that the decode kernel and the tile kernel share."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.protocol import Heads

_LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row which has seen no key yet gives 0 and not NaN.
NO_SCORE = tl.constexpr(-1e30)


def head_constants(heads: Heads) -> dict[str, Any]:
    return {
        "QUERIES": heads.queries,
        "KEYS": heads.keys,
        "SIZE": heads.size,
        "SIZE_BLOCK": max(triton.next_power_of_2(heads.size), 32),
        "SOFT_CAP": heads.soft_cap,
        "WINDOW": heads.window,
        "SINKS": heads.sinks,
        "CHUNK": heads.chunk,
        "REACH": 0 if heads.relative_bias is None else heads.relative_bias.shape[1] // 2,
    }


def position_bias(heads: Heads) -> Tensor | None:
    """The kernels tell the two kinds apart by `REACH`."""
    return heads.slopes if heads.relative_bias is None else heads.relative_bias


@triton.jit
def to_scores(products, scale, offsets, head, bias_ptr, SOFT_CAP: tl.constexpr, REACH: tl.constexpr):
    """Scores divided by `scale`, which the softmax applies for free. `offsets` are key minus query positions."""
    scores = products
    if SOFT_CAP is not None:
        scores = (2 * tl.sigmoid(products * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP / scale)
    if REACH > 0:
        clamped = tl.minimum(tl.maximum(offsets, -REACH), REACH)
        scores += tl.load(bias_ptr + head * (2 * REACH + 1) + REACH + clamped) * (1 / scale)
    elif bias_ptr is not None:
        scores += tl.load(bias_ptr + head) / scale * offsets
    return scores


@triton.jit
def in_window(visible, key, query, WINDOW: tl.constexpr, SINKS: tl.constexpr, CHUNK: tl.constexpr = None):
    if CHUNK is not None:
        visible = visible & ((key >= query // CHUNK * CHUNK) | (key < SINKS))
    if WINDOW is not None:
        visible = visible & ((key > query - WINDOW) | (key < SINKS))
    return visible


@triton.jit
def skipped_keys(query, WINDOW: tl.constexpr, SINKS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr = None):
    """How many keys, in whole blocks, lie between the sinks and the window of `query`."""
    skipped = 0
    if WINDOW is not None:
        first = query + 1 - WINDOW
        if CHUNK is not None:
            first = tl.maximum(first, query // CHUNK * CHUNK)
        skipped = tl.maximum(first - (SINKS + BLOCK - 1) // BLOCK * BLOCK, 0) // BLOCK * BLOCK
    return skipped


@triton.jit
def block_keys(start, skipped, SINKS: tl.constexpr, BLOCK: tl.constexpr):
    """The positions of a block of keys, where `start` does not count the skipped ones."""
    if SINKS > 0:
        skipped = tl.where(start < SINKS, 0, skipped)
    return tl.multiple_of(start + skipped, BLOCK) + tl.arange(0, BLOCK)


@triton.jit
def softmax_step(scores, scale, top, total):
    """One more block: its weights, the factor for what came before, and the new maximum (in base 2) and sum."""
    scale *= _LOG2_E
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    factor = tl.exp2(top - new_top)
    return weights, factor[:, None], new_top, total * factor + tl.sum(weights, 1)


@triton.jit
def null_key(null_ptr, head, counts, top, total):
    """The maximum and the sum of a softmax that has seen only each head's null logit, if it `counts`."""
    return tl.where(counts, tl.load(null_ptr + head) * _LOG2_E, top), tl.where(counts, 1.0, total)
