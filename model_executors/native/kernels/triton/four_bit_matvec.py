"""One token times a 4-bit matrix, straight from memory through the tensor cores.

Every tensor here has one element for each thread, so that `mma.sync` can be written by hand. Its 8 columns, which one
token would waste, each take 16 of a block's 128 inputs. So every thread ends with the sum of one quarter of a block,
and applies that quarter's scale in float32: a code costs only a shift and a mask.
"""

# Tuples grow in unrolled loops, and Triton takes an annotation for a constant.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.experts import Nonlinearity, Routes
from model_executors.native.kernels.triton.four_bit import BLOCK, BLOCK_WORDS, STRIP, decode_pairs, step_and_other
from model_executors.native.kernels.triton.launch import await_inputs, inverse, narrow, overlap
from model_executors.native.kernels.triton.pointwise import nonlinear
from model_executors.native.kernels.weight import Weight

_FEW_PROGRAMS = 1024
_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
_MMA_FLOAT16, _MMA_BFLOAT16 = tl.constexpr(_MMA.replace("TYPE", "f16")), tl.constexpr(_MMA.replace("TYPE", "bf16"))


def suits(weight: Weight, gated: bool) -> bool:
    if weight.four_bit is None or weight.four_bit.coding == "nvfp4" or not weight.values.is_cuda:
        return False
    dtypes = [torch.bfloat16] if weight.four_bit.coding == "mxfp4" else [torch.bfloat16, torch.float16]
    return weight.dtype in dtypes and weight.columns % 2 == 0 and (not gated or weight.rows % (2 * STRIP.value) == 0)


def tuning(weight: Weight, programs: int) -> tuple[int, int]:
    """Warps, which take the blocks in turn, and how many blocks each loads ahead."""
    return (16, 1) if weight.columns >= 32 * BLOCK.value and programs <= _FEW_PROGRAMS else (8, 2)


def product(
    x: Tensor,
    weight: Weight,
    out: Tensor,
    nonlinearity: Nonlinearity,
    fp8_scale: float | None,
    routes: Routes | None = None,
    mixed: bool = False,
) -> Tensor:
    """With `routes`, each pair reads its own expert. If `mixed`, `out` is [top_k, tokens, rows], and weighted."""
    assert weight.four_bit is not None
    grid = triton.cdiv(out.shape[-1], STRIP.value), out.shape[:-1].numel()
    warps, ahead = tuning(weight, grid[0] * grid[1])
    _four_bit_matvec[grid](
        x, weight.values, weight.scale, weight.bias, routes and routes.experts,
        routes.weights if routes and mixed else None, out, inverse(fp8_scale),
        WIDTH=out.shape[-1], COLUMNS=weight.columns, TOP_K=routes.experts.shape[1] if routes else 1,
        CODING=weight.four_bit.coding, GROUP=weight.four_bit.group,
        ACTIVATION=nonlinearity.activation, HALVES=1 + nonlinearity.gated,
        LIMIT=nonlinearity.limit, SHIFT=nonlinearity.shift,
        WARPS=warps, AHEAD=ahead, num_warps=warps, **overlap(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _four_bit_matvec(
    x_ptr, w_ptr, scale_ptr, bias_ptr, experts_ptr, shares_ptr, out_ptr, inverse_scale,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TOP_K: tl.constexpr, CODING: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, HALVES: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    WARPS: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one strip and its gate. A thread has rows `row` and `row + 8` of it."""
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    STEPS: tl.constexpr = (BLOCKS + WARPS - 1) // WARPS
    STRIPS: tl.constexpr = (WIDTH + STRIP - 1) // STRIP
    SHARED: tl.constexpr = 1 if CODING == "mxfp4" else BLOCK // GROUP
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    threads, pair = tl.arange(0, 32 * WARPS), tl.program_id(1)
    warp, row, quarter = threads // 32, threads % 32 // 4, threads % 4
    expert = 0
    if experts_ptr is not None:
        await_inputs(OVERLAP)
        expert = tl.load(experts_ptr + pair)
        x_ptr += (pair // TOP_K if shares_ptr is None else pair) * COLUMNS
    line = (expert * HALVES * STRIPS + tl.program_id(0)).to(tl.int64) * (BLOCKS * STRIP) + warp * STRIP + row
    w_ptr += line * BLOCK_WORDS + 4 * quarter
    scale_ptr += line * SHARED + quarter * SHARED // 4
    loaded = ()
    for step in tl.static_range(min(AHEAD, STEPS)):
        loaded += (_load_step(w_ptr, scale_ptr, warp, step * WARPS, WARPS, BLOCKS, STRIPS, HALVES, SHARED),)
    if experts_ptr is None:
        await_inputs(OVERLAP)
    inputs = ()
    for step in tl.static_range(STEPS):
        at = (step * WARPS + warp) * (BLOCK // 2) + 8 * row + quarter
        twos = x_ptr.to(tl.pointer_type(tl.int32)) + at
        inputs += ((tl.load(twos, at < COLUMNS // 2, 0), tl.load(twos + 4, at + 4 < COLUMNS // 2, 0)),)

    zero = tl.zeros([32 * WARPS], tl.float32)
    totals, gates = (zero, zero), (zero, zero)
    for step in tl.static_range(STEPS):
        if step + AHEAD < STEPS:
            loaded += (
                _load_step(w_ptr, scale_ptr, warp, (step + AHEAD) * WARPS, WARPS, BLOCKS, STRIPS, HALVES, SHARED),
            )
        ones = tl.full([32 * WARPS], 0x3F803F80 if dtype == tl.bfloat16 else 0x3C003C00, tl.int32)
        sums = _mma((ones, ones, ones, ones), inputs[step], (zero, zero, zero, zero), dtype)
        totals = _add_block(totals, loaded[step][0], inputs[step], sums[0] + sums[1], row, quarter, dtype, CODING)
        if HALVES == 2:
            gates = _add_block(gates, loaded[step][1], inputs[step], sums[0] + sums[1], row, quarter, dtype, CODING)

    both = tl.join(tl.join(totals[0], totals[1]), tl.join(gates[0], gates[1]))
    both = tl.sum(tl.sum(both.reshape(WARPS, 8, 4, 2, 2), 2), 0)
    total, gate = both.permute(1, 0, 2).reshape(STRIP, 2).split()
    outputs = tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    if bias_ptr is not None:
        bias_ptr += expert * HALVES * WIDTH + outputs
        total += tl.load(bias_ptr, outputs < WIDTH).to(tl.float32)
        gate += tl.load(bias_ptr + (HALVES - 1) * WIDTH, outputs < WIDTH).to(tl.float32)
    result = nonlinear(total, gate if HALVES == 2 else None, ACTIVATION, LIMIT, SHIFT)
    if shares_ptr is not None:
        result *= tl.load(shares_ptr + pair)
        pair = pair % TOP_K * (tl.num_programs(1) // TOP_K) + pair // TOP_K
    tl.store(out_ptr + pair * WIDTH + outputs, narrow(result, out_ptr, inverse_scale), outputs < WIDTH)


@triton.jit
def _load_step(
    w_ptr, scale_ptr, warp, FIRST: tl.constexpr, WARPS: tl.constexpr,
    BLOCKS: tl.constexpr, STRIPS: tl.constexpr, HALVES: tl.constexpr, SHARED: tl.constexpr,
):  # fmt: skip
    """For each half, the words and the group of both rows. A warp past the last block reads it again, times zero."""
    block = FIRST if FIRST + WARPS <= BLOCKS else tl.minimum(FIRST, BLOCKS - 1 - warp)
    halves = ()
    for half in tl.static_range(HALVES):
        upper = (half * STRIPS * BLOCKS + block) * STRIP
        lower = upper + 8
        words = _load_words(w_ptr + upper * BLOCK_WORDS), _load_words(w_ptr + lower * BLOCK_WORDS)
        halves += ((words, (tl.load(scale_ptr + upper * SHARED), tl.load(scale_ptr + lower * SHARED))),)
    return halves


@triton.jit
def _load_words(pointers):
    LOAD: tl.constexpr = "ld.global.L1::no_allocate.v4.b32 {$0,$1,$2,$3}, [$4];"
    return tl.inline_asm_elementwise(
        LOAD, "=r,=r,=r,=r,l", [pointers], (tl.int32, tl.int32, tl.int32, tl.int32), False, 1
    )


@triton.jit
def _add_block(totals, block, x, x_sum, row, quarter, dtype: tl.constexpr, CODING: tl.constexpr):
    """Adds the products of the thread's two rows with its quarter of the block."""
    upper, lower, groups = block[0][0], block[0][1], block[1]
    zero = tl.zeros(x_sum.shape, tl.float32)
    sums = zero, zero, zero, zero
    for column in tl.static_range(8):
        first, second = upper[column // 2] >> column % 2 * 8, lower[column // 2] >> column % 2 * 8
        codes = (
            _unscaled(first, dtype, CODING), _unscaled(second, dtype, CODING),
            _unscaled(first >> 4, dtype, CODING), _unscaled(second >> 4, dtype, CODING),
        )  # fmt: skip
        sums = _mma(codes, (tl.where(row == column, x[0], 0), tl.where(row == column, x[1], 0)), sums, dtype)
    return (
        totals[0] + _scaled(sums[0] + sums[1], groups[0], x_sum, quarter, dtype, CODING),
        totals[1] + _scaled(sums[2] + sums[3], groups[1], x_sum, quarter, dtype, CODING),
    )


@triton.jit
def _scaled(products, groups, x_sum, quarter, dtype: tl.constexpr, CODING: tl.constexpr):
    if CODING == "mxfp4":
        products *= ((groups >> 8 * quarter & 255) << 23).to(tl.float32, bitcast=True)
    else:
        step, other = step_and_other(groups)
        products -= (128.0 if dtype == tl.bfloat16 else 1024.0) * x_sum
        products = products * step + other * x_sum if CODING == "offset" else (products - other * x_sum) * step
    return products


@triton.jit
def _unscaled(words, dtype: tl.constexpr, CODING: tl.constexpr):
    """Two floats: E2M1 numbers, or codes plus 128 in bfloat16 and plus 1024 in float16."""
    if CODING == "mxfp4":
        pairs = decode_pairs(words, tl.full(words.shape, 127, tl.int32), dtype, CODING)
    else:
        base = tl.full(words.shape, 0x43004300 if dtype == tl.bfloat16 else 0x64006400, tl.int32)
        MASK: tl.constexpr = "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;"
        pairs = tl.inline_asm_elementwise(MASK, "=r,r,r", [words, base], tl.int32, True, 1)
    return pairs


@triton.jit
def _mma(a, b, c, dtype: tl.constexpr):
    return tl.inline_asm_elementwise(
        _MMA_BFLOAT16 if dtype == tl.bfloat16 else _MMA_FLOAT16, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]],
        (tl.float32, tl.float32, tl.float32, tl.float32), False, 1,
    )  # fmt: skip
