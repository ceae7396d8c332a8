"""The product that opens an MLP, with its activation and gate, for Hopper's TMA and tensor cores.

The product itself is the widest tensor of a layer, and here it never leaves the registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model_executors.native.kernels.triton.launch import (
    await_inputs,
    inverse,
    is_hopper,
    multiprocessors,
    narrow_to,
    overlap,
)
from model_executors.native.kernels.triton.pointwise import activated
from model_executors.native.kernels.weight import FP8, Weight
from model_formats.spec.feed_forward import Activation

# A tile's tokens, its rows of the weight, and how much of each row one step takes.
_TOKENS, _ROWS, _DEPTH_BYTES = 128, 256, 128
# This many tiles of tokens take their turns on one tile of the weight, which meanwhile stays in L2.
_BAND = 16
# TMA loads move rows in multiples of 16 bytes.
_ALIGNMENT = 16
# With fewer tokens, or fewer tiles for each multiprocessor, cuBLAS's smaller tiles waste less.
_LEAST_TOKENS = 448
_LEAST_WAVES = 2


def suits(tokens: int, weight: Weight, gated: bool) -> bool:
    device = weight.values.device
    return (
        tokens >= _LEAST_TOKENS
        and is_hopper(device)
        and weight.groups is None
        and weight.dtype != torch.float32
        and weight.values.dtype in (FP8, weight.dtype)
        and weight.columns % _ALIGNMENT == weight.rows // (1 + gated) % _ALIGNMENT == 0
        and _tiles(tokens, weight) >= _LEAST_WAVES * multiprocessors(device)
    )


def activated_product(
    x: Tensor, weight: Weight, activation: Activation, gated: bool, fp8_scale: float | None = None
) -> Tensor:
    halves = 1 + gated
    width, outputs, depth = weight.rows // halves, _ROWS // halves, _DEPTH_BYTES // x.element_size()
    out = x.new_empty(len(x), width, dtype=weight.dtype if fp8_scale is None else FP8)
    _activated_product[(min(_tiles(len(x), weight), multiprocessors(x.device)),)](
        TensorDescriptor.from_tensor(x, [_TOKENS, depth]),
        TensorDescriptor.from_tensor(weight.values.view(halves, width, -1), [halves, outputs, depth]),
        TensorDescriptor.from_tensor(out, [_TOKENS, outputs]),
        weight.scale, weight.bias, len(x), inverse(fp8_scale),
        WIDTH=width, COLUMNS=weight.columns, ACTIVATION=activation, HALVES=halves,
        TOKENS=_TOKENS, OUTPUTS=outputs, DEPTH=depth, BAND=_BAND, num_warps=8, num_stages=3, **overlap(x.device),
    )  # fmt: skip
    return out


def _tiles(tokens: int, weight: Weight) -> int:
    return -(-tokens // _TOKENS) * -(-weight.rows // _ROWS)


@triton.jit(do_not_specialize=["tokens"])
def _activated_product(
    x_tiles, w_tiles, out_tiles, scale_ptr, bias_ptr, tokens, inverse_scale,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, HALVES: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A tile holds some outputs and their gates. Each program takes many, so that one's loads hide behind another."""
    ACROSS: tl.constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    down = tl.cdiv(tokens, TOKENS)
    scale = 1.0 if scale_ptr is None else tl.load(scale_ptr)
    await_inputs(OVERLAP)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        band, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
        height = tl.minimum(down - band, BAND)
        token, output = (band + within % height) * TOKENS, within // height * OUTPUTS
        acc = tl.zeros([TOKENS, HALVES * OUTPUTS], tl.float32)
        for column in range(0, COLUMNS, DEPTH):
            w = w_tiles.load([0, output, column]).reshape(HALVES * OUTPUTS, DEPTH)
            acc = tl.dot(x_tiles.load([token, column]), w.T, acc)
        acc *= scale
        if bias_ptr is not None:
            rows = tl.arange(0, HALVES * OUTPUTS)[None, :]
            outputs = output + rows % OUTPUTS
            acc += tl.load(bias_ptr + rows // OUTPUTS * WIDTH + outputs, outputs < WIDTH, 0.0).to(tl.float32)
        if HALVES == 2:
            value, gate = acc.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1).split()
            result = activated(value, ACTIVATION) * gate
        else:
            result = activated(acc, ACTIVATION)
        out_tiles.store([token, output], narrow_to(result, out_tiles.dtype, inverse_scale))
