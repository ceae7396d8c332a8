"""The kernel of `matmul`: one tile of tokens, or of one expert's pairs, times some rows of a weight."""

import triton
import triton.language as tl

from model_executors.native.kernels.triton.byte_groups import expand_bytes
from model_executors.native.kernels.triton.four_bit import BLOCK, STRIP, first_lines, in_fours, load_blocks
from model_executors.native.kernels.triton.launch import await_inputs, narrow
from model_executors.native.kernels.triton.matvec import widen
from model_executors.native.kernels.triton.pointwise import nonlinear
from model_executors.native.kernels.triton.rounding import padded_rows

# This many tiles of tokens take their turns on the same rows, which meanwhile stay in L2.
_BAND = tl.constexpr(8)
# From this many tokens on, a step's products last long enough to hide the unpacking of the next.
_LONG_PRODUCTS = tl.constexpr(64)


@triton.jit(do_not_specialize=["products", "tiles"])
def multiply_tile(
    x_ptr, x_tiles, w_ptr, scale_ptr, bias_ptr, experts_ptr, shares_ptr, counts_ptr, pairs_ptr,
    groups_ptr, zeros_ptr, x_scales_ptr, out_ptr, products, tiles, width, columns, inverse_scale,
    CODING: tl.constexpr, GROUP: tl.constexpr, GROUPED_INPUTS: tl.constexpr, PAIRED: tl.constexpr, EVEN: tl.constexpr,
    TOP_K: tl.constexpr, EXPERTS: tl.constexpr, COUNT_STRIDE: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, HALVES: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, TOKENS_LEFT: tl.constexpr,
    PTX: tl.constexpr, WGMMA: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes the transpose: only the left operand may be unpacked in registers, and only the right one be narrow.

    Left alone, Triton 3.6 lets a step unpack into registers that the last step's `wgmma` still reads, which now and
    then gives garbage. So a step ends by waiting for its products, or waits for the last one's before it unpacks.
    """
    OUTPUTS: tl.constexpr = ROWS // HALVES
    WAITS_LATE: tl.constexpr = WGMMA and CODING is not None and TOKENS >= _LONG_PRODUCTS
    # With `Groups`, a weight is expanded before the product, unless the inputs are codes too.
    ON_CODES: tl.constexpr = groups_ptr is not None and x_ptr.dtype.element_ty.primitive_bitwidth == 8
    height, across = HALVES * width, tl.cdiv(width, OUTPUTS)
    band, within = tl.program_id(0) // (_BAND * across) * _BAND, tl.program_id(0) % (_BAND * across)
    tall = tl.minimum(tiles - band, _BAND)
    tile, output = band + within % tall, within // tall * OUTPUTS
    # Rows 8 apart are in one thread, so that is where a row's gate goes.
    lanes = tl.arange(0, ROWS)
    rows = tl.minimum(output + lanes // (8 * HALVES) * 8 + lanes % 8, width - 1) + lanes // 8 % HALVES * width
    steps, blocks = tl.cdiv(columns, DEPTH), tl.cdiv(columns, BLOCK)
    first, end = tl.program_id(1) * steps // tl.num_programs(1), (tl.program_id(1) + 1) * steps // tl.num_programs(1)
    await_inputs(OVERLAP)

    places = tl.arange(0, TOKENS)
    if experts_ptr is None:
        expert, targets = 0, tile * TOKENS + places
        real = targets < products
    elif counts_ptr is None:
        expert, targets, real = tl.load(experts_ptr + tile), tile + places, places == 0
    else:
        expert, start, count = _find_tile(counts_ptr, tile, EXPERTS, COUNT_STRIDE, EXPERT_BLOCK, TOKENS)
        if count == 0:
            return
        real = start + places < count
        targets = tl.load(pairs_ptr + expert * (products // TOP_K) + start + places, real, 0)
    sources = targets if PAIRED else targets // TOP_K
    x_ptr += sources.to(tl.int64)[None, :] * columns
    if groups_ptr is not None:
        groups = (expert * height + rows).to(tl.int64)[:, None]
        if GROUP is not None:
            groups *= tl.cdiv(columns, GROUP)
    if CODING is None:
        w_ptr += (expert * height + rows).to(tl.int64)[:, None] * columns
    else:
        lines = first_lines(rows, expert, height, blocks)[:, None]

    acc = tl.zeros([TOKENS, ROWS] if TOKENS_LEFT else [ROWS, TOKENS], tl.float32)
    if WAITS_LATE:
        tl.assume(first < end)  # where a loop may run no times, the assembler serializes its products
    for step in range(first, end):
        at = step * DEPTH + tl.arange(0, DEPTH)
        if x_tiles is not None:
            x = x_tiles.load([tile * TOKENS, step * DEPTH]).T
        else:
            x = tl.load(x_ptr + at[:, None], real[None, :] if EVEN else real[None, :] & (at[:, None] < columns), 0.0)
        if CODING is None:
            w = tl.load(w_ptr + at[None, :]) if EVEN else tl.load(w_ptr + at[None, :], at[None, :] < columns, 0.0)
            if groups_ptr is not None:
                group = 0 if GROUP is None else step * DEPTH // GROUP
                if not ON_CODES:
                    w = expand_bytes(w, groups_ptr, zeros_ptr, groups + group).to(x.dtype)
            elif w.dtype == tl.int8:
                w = widen(w).to(x.dtype)
        else:
            block = step * (DEPTH // BLOCK) + tl.arange(0, DEPTH // BLOCK)[None, :]
            block = block if EVEN else tl.minimum(block, blocks - 1)
            w = load_blocks(w_ptr, scale_ptr, lines + block * STRIP, x.dtype, CODING, GROUP, PTX, WAITS_LATE)
            if not WGMMA:
                w, x = in_fours(w), in_fours(x.T).T
        if ON_CODES and GROUP is not None:
            scales = tl.load(groups_ptr + groups + group)
            if GROUPED_INPUTS:
                stride = padded_rows(products if PAIRED else products // TOP_K)
                scales *= tl.load(x_scales_ptr + group * stride + sources, real, 0.0)[None, :]
            acc += tl.dot(w, x).to(tl.float32) * scales
        elif x.dtype == tl.int8:
            acc += tl.dot(w, x).to(tl.float32)
        elif TOKENS_LEFT:
            acc = tl.dot(x.T, w.T, acc, input_precision="ieee")
        else:
            acc = tl.dot(w, x, acc, input_precision="ieee")
        if WGMMA and w_ptr.dtype.element_ty.is_int() and not WAITS_LATE:
            acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, True, 1)  # reading waits
    if TOKENS_LEFT:
        acc = acc.T

    if CODING is None and scale_ptr is not None:
        acc *= tl.load(scale_ptr + expert * height + rows)[:, None]
    if ON_CODES and GROUP is None:
        acc *= tl.load(groups_ptr + groups)
    if x_scales_ptr is not None and not GROUPED_INPUTS:
        acc *= tl.load(x_scales_ptr + sources, real, 0.0)[None, :]
    if bias_ptr is not None:
        acc += tl.where(tl.program_id(1) == 0, tl.load(bias_ptr + expert * height + rows).to(tl.float32), 0.0)[:, None]
    gate = None
    if HALVES == 2:
        acc, gate = acc.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1).reshape(OUTPUTS, TOKENS, 2).split()
    acc = nonlinear(acc, gate, ACTIVATION, LIMIT, SHIFT)
    if shares_ptr is not None:
        acc *= tl.load(shares_ptr + targets, real, 0.0)[None, :]
        targets = targets % TOP_K * (products // TOP_K) + targets // TOP_K
    outputs = output + tl.arange(0, OUTPUTS)[:, None]
    out_ptr += (tl.program_id(1) * products + targets).to(tl.int64)[None, :] * width + outputs
    tl.store(out_ptr, narrow(acc, out_ptr, inverse_scale), real[None, :] & (outputs < width))


@triton.jit
def _find_tile(
    counts_ptr, tile, EXPERTS: tl.constexpr, STRIDE: tl.constexpr, EXPERT_BLOCK: tl.constexpr, TOKENS: tl.constexpr
):
    """A tile's expert, its start among that expert's pairs, and their count, which is 0 past the last tile."""
    experts = tl.arange(0, EXPERT_BLOCK)
    counts = tl.load(counts_ptr + experts * STRIDE, experts < EXPERTS, 0)
    tiles = tl.cdiv(counts, TOKENS)
    own = tile - (tl.cumsum(tiles, 0) - tiles)
    # All three in one sum, since each sum costs the warps two barriers.
    packed = counts.to(tl.int64) << 36 | own.to(tl.int64) << 16 | experts
    found = tl.sum(tl.where((own >= 0) & (own < tiles), packed, 0))
    return (found & 0xFFFF).to(tl.int32), (found >> 16 & 0xFFFFF).to(tl.int32) * TOKENS, (found >> 36).to(tl.int32)
