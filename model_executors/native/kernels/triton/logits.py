"""Penalties, bit masks and block summaries of logits, each in one pass over them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.logits import OCCURRENCE, SUMMARY_BLOCK

_OCCURRENCE = tl.constexpr(OCCURRENCE)
_INFINITY = tl.constexpr(float("inf"))
# Logits for one program.
_WIDTH = 4096


def penalize(logits: Tensor, counts: Tensor, sources: Tensor, penalties: Tensor) -> Tensor:
    rows, vocab = logits.shape
    result = logits.new_empty(rows, vocab, dtype=torch.float32)
    # Without fused multiply-adds it rounds exactly as the reference does.
    _penalize[(triton.cdiv(vocab, _WIDTH), rows)](
        logits, logits.stride(0), counts, sources, sources.stride(0), penalties, result,
        VOCAB=vocab, WIDTH=_WIDTH, num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    return result


def mask_logits(logits: Tensor, masks: Tensor, choices: Tensor) -> None:
    rows, vocab = logits.shape
    _mask[(triton.cdiv(vocab, _WIDTH), rows)](
        logits, logits.stride(0), masks, masks.stride(0), choices, VOCAB=vocab, WIDTH=_WIDTH, num_warps=8
    )


def summarize_blocks(logits: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    maxima, sums = (logits.new_empty(rows, triton.cdiv(vocab, SUMMARY_BLOCK), dtype=torch.float32) for _ in range(2))
    _summarize[(triton.cdiv(vocab, _WIDTH), rows)](
        logits, logits.stride(0), maxima, sums,
        VOCAB=vocab, BLOCKS=maxima.shape[1], BLOCK=SUMMARY_BLOCK, GROUP=_WIDTH // SUMMARY_BLOCK, num_warps=4,
    )  # fmt: skip
    return maxima, sums


@triton.jit(do_not_specialize=["sources_stride"])
def _penalize(
    logits_ptr, stride, counts_ptr, sources_ptr, sources_stride, penalties_ptr, result_ptr,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    x = tl.load(logits_ptr + row * stride + tokens, tokens < VOCAB, 0.0).to(tl.float32)
    first = row * sources_stride
    source = tl.load(sources_ptr + first)
    if source >= 0:
        counts = tl.load(counts_ptr + source * VOCAB + tokens, tokens < VOCAB, 0).to(tl.int32)
        place = first + 1
        draft = tl.load(sources_ptr + place).to(tl.int32)
        while draft >= 0:
            counts += (tokens == draft).to(tl.int32) * _OCCURRENCE
            place += 1
            draft = tl.load(sources_ptr + place).to(tl.int32)
        repetition = tl.load(penalties_ptr + 3 * row) + tl.zeros([WIDTH], tl.float32)
        presence, frequency = tl.load(penalties_ptr + 3 * row + 1), tl.load(penalties_ptr + 3 * row + 2)
        times = (counts // _OCCURRENCE).to(tl.float32)
        repeated = tl.where(x < 0, x * repetition, tl.div_rn(x, repetition))
        x = tl.where(counts > 0, repeated - tl.where(times > 0, presence, 0.0) - frequency * times, x)
    tl.store(result_ptr + row * VOCAB + tokens, x, tokens < VOCAB)


@triton.jit(do_not_specialize=["masks_stride"])
def _mask(logits_ptr, stride, masks_ptr, masks_stride, choices_ptr, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(1).to(tl.int64)
    choice = tl.load(choices_ptr + row)
    if choice >= 0:
        tokens = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        at = logits_ptr + row * stride + tokens
        bits = tl.load(masks_ptr + choice * masks_stride + (tokens >> 3), tokens < VOCAB, 0).to(tl.int32)
        x = tl.load(at, tokens < VOCAB, 0.0)
        tl.store(at, tl.where(((bits >> (tokens & 7)) & 1) != 0, x, -_INFINITY), tokens < VOCAB)


@triton.jit
def _summarize(
    logits_ptr, stride, maxima_ptr, sums_ptr,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    blocks = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits_ptr + row * stride + tokens, tokens < VOCAB, -_INFINITY).to(tl.float32)
    maxima = tl.max(x, 1)
    sums = tl.sum(tl.exp(x - tl.where(maxima == -_INFINITY, 0.0, maxima)[:, None]), 1)
    tl.store(maxima_ptr + row * BLOCKS + blocks, maxima, blocks < BLOCKS)
    tl.store(sums_ptr + row * BLOCKS + blocks, sums, blocks < BLOCKS)
