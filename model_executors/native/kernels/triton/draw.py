"""The draw as one Triton program for each row; `kernels/draw.py` has the method."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.draw import BLOCK, NOT_FINITE, NOTHING_ALLOWED

_NOT_FINITE = tl.constexpr(NOT_FINITE)
_NOTHING_ALLOWED = tl.constexpr(NOTHING_ALLOWED)
_INFINITY = tl.constexpr(float("inf"))
# Blocks read at once, to keep enough loads in flight for one program.
_GROUP = 4


def draw(logits: Tensor, settings: Tensor | None = None, keys: Tensor | None = None) -> Tensor:
    rows, vocab = logits.shape
    tokens = torch.empty(rows, dtype=torch.int64, device=logits.device)
    groups = triton.next_power_of_2(triton.cdiv(vocab, _GROUP * BLOCK))
    _draw[(rows,)](
        logits, logits.stride(0), settings, keys, tokens,
        VOCAB=vocab, BLOCK=BLOCK, GROUP=_GROUP, GROUPS=groups, num_warps=16,
    )  # fmt: skip
    return tokens


@triton.jit
def _draw(
    logits_ptr, stride, settings_ptr, keys_ptr, tokens_ptr,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride
    top, token = _likeliest(logits_ptr, VOCAB, GROUP * BLOCK // 2)
    token = tl.where(top == _INFINITY, _NOT_FINITE, tl.where(top == -_INFINITY, _NOTHING_ALLOWED, token))
    if settings_ptr is not None:
        settings_ptr += row * 4
        if (tl.load(settings_ptr) > 0) & (token >= 0):
            token = _sample(logits_ptr, settings_ptr, tl.load(keys_ptr + row), top, VOCAB, BLOCK, GROUP, GROUPS)
    tl.store(tokens_ptr + row, token)


@triton.jit
def _likeliest(logits_ptr, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    lanes = tl.arange(0, WIDTH)
    best = tl.full([WIDTH], -_INFINITY, tl.float32)
    best_start = tl.zeros([WIDTH], tl.int32)
    for start in tl.range(0, VOCAB, WIDTH, loop_unroll_factor=4):
        x = tl.load(logits_ptr + start + lanes, start + lanes < VOCAB, -_INFINITY).to(tl.float32)
        x = tl.where(x != x, _INFINITY, x)
        best_start = tl.where(x > best, start, best_start)
        best = tl.maximum(x, best)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, best_start + lanes, VOCAB))


@triton.jit
def _sample(
    logits_ptr, settings_ptr, key, top,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    # A temperature so small that its inverse overflows still leaves the likeliest token at 0.
    sharpness = tl.minimum(1 / tl.load(settings_ptr), 1e30)
    top_p, min_p, floor = tl.load(settings_ptr + 1), tl.load(settings_ptr + 2), tl.load(settings_ptr + 3)
    lanes = tl.arange(0, BLOCK)
    drawn = tl.full([], -_INFINITY, tl.float32)
    masses = _block_masses(logits_ptr, top, sharpness, floor, drawn, VOCAB, BLOCK, GROUP, GROUPS)
    limit = top_p * tl.sum(masses)
    token = tl.full([], -1, tl.int32)
    attempt = tl.full([], 0, tl.int32)
    while token < 0:
        noise = _gumbel(key, 2 * attempt * BLOCK + tl.arange(0, GROUPS * GROUP))
        start = tl.argmax(tl.log(masses) + noise, 0) * BLOCK
        x = tl.load(logits_ptr + start + lanes, start + lanes < VOCAB, -_INFINITY).to(tl.float32)
        scaled = tl.where((x >= floor) & (x > drawn), (x - top) * sharpness, -_INFINITY)
        candidate = start + tl.argmax(scaled + _gumbel(key, (2 * attempt + 1) * BLOCK + lanes), 0)
        drawn = tl.load(logits_ptr + candidate).to(tl.float32)
        kept = tl.exp((drawn - top) * sharpness) >= min_p
        if (top_p < 1) | (kept == 0):
            masses = _block_masses(logits_ptr, top, sharpness, floor, drawn, VOCAB, BLOCK, GROUP, GROUPS)
            kept = kept & ((top_p >= 1) | (tl.sum(masses) < limit))
        token = tl.where(kept | (drawn == top), candidate, -1)
        attempt += 1
    return token


@triton.jit
def _block_masses(
    logits_ptr, top, sharpness, floor, above,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Each block's unnormalised probability, counting only logits over `above`."""
    at = tl.arange(0, GROUP)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    masses = tl.zeros([GROUPS, GROUP], tl.float32)
    for start in range(0, VOCAB, GROUP * BLOCK):
        x = tl.load(logits_ptr + start + at, start + at < VOCAB, -_INFINITY).to(tl.float32)
        sums = tl.sum(tl.where((x >= floor) & (x > above), tl.exp((x - top) * sharpness), 0.0), 1)
        masses = tl.where(tl.arange(0, GROUPS)[:, None] == start // (GROUP * BLOCK), sums[None, :], masses)
    return tl.reshape(masses, [GROUPS * GROUP])


@triton.jit
def _gumbel(key, counters):
    bits = _mix(_mix(counters.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = ((bits >> 9).to(tl.float32) + 0.5) / 8388608
    return -tl.log(-tl.log(uniform))


@triton.jit
def _mix(word):
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)
