"""How kernels turn 4-bit weights into floats, in registers. `kernels/four_bit.py` describes the layout."""

import triton
import triton.language as tl

from model_executors.native.kernels import four_bit

STRIP = tl.constexpr(four_bit.STRIP)
BLOCK = tl.constexpr(four_bit.BLOCK)
BLOCK_WORDS = tl.constexpr(four_bit.BLOCK_WORDS)

# Each program below takes two codes, at bits 0 and 16 of $1, and their group's word in $2, and gives two 16-bit floats.
# A code put into the low bits of 1024 (float16) or 128 (bfloat16) is that number plus the code. The assembler does
# the work on $2 once for all the codes of a group.
_OPEN = "{ .reg .b32 q, s, t, z, high, low, rest; .reg .b16 step, other; .reg .f32 a, b, c;"
_HALVES = "mov.b32 {step, other}, $2; mov.b32 s, {step, step}; mov.b32 t, {other, other};"
_FLOAT16 = f"{_OPEN} {_HALVES} lop3.b32 q, $1, 0x000F000F, 0x64006400, 0xEA; mov.b32 z, 0x64006400;"
_FLOAT16_OFFSET = tl.constexpr(f"{_FLOAT16} sub.f16x2 q, q, z; fma.rn.f16x2 $0, q, s, t; }}")
_FLOAT16_ZERO = tl.constexpr(f"{_FLOAT16} add.f16x2 z, z, t; sub.f16x2 q, q, z; mul.f16x2 $0, q, s; }}")
# bfloat16 has too few bits for a step, so the step is the sum of two. An offset becomes the nearest whole zero point
# and a small rest.
_BFLOAT16 = f"""{_OPEN} {_HALVES} cvt.f32.f16 a, step; cvt.f32.f16 b, other;
    cvt.rn.bf16x2.f32 high, a, a; shl.b32 low, high, 16; mov.b32 c, low; sub.f32 c, a, c; cvt.rn.bf16x2.f32 low, c, c;
    lop3.b32 q, $1, 0x000F000F, 0x43004300, 0xEA; mov.b32 s, 0x3F803F80;"""
_SCALED = "fma.rn.bf16x2 q, q, s, z; fma.rn.bf16x2 rest, q, low, rest; fma.rn.bf16x2 $0, q, high, rest; }"
_BFLOAT16_OFFSET = tl.constexpr(
    f"""{_BFLOAT16} rcp.approx.ftz.f32 c, a; fma.rn.f32 c, b, c, -128.0; max.f32 c, c, -143.0; min.f32 c, c, -128.0;
    cvt.rn.bf16x2.f32 z, c, c; shl.b32 t, z, 16; mov.b32 c, t; sub.f32 c, -128.0, c; fma.rn.f32 b, a, c, b;
    cvt.rn.bf16x2.f32 rest, b, b; {_SCALED}"""
)
_BFLOAT16_ZERO = tl.constexpr(
    f"{_BFLOAT16} sub.f32 b, -128.0, b; cvt.rn.bf16x2.f32 z, b, b; mov.b32 rest, 0; {_SCALED}"
)
# With its sign on top and its other bits around the point, an E2M1 code is its number times 2 ** -126.
_BFLOAT16_MXFP4 = tl.constexpr(
    f"""{_OPEN} and.b32 q, $1, 0x000F000F; mul.lo.u32 q, q, 0x1040; and.b32 q, q, 0x81C081C0;
    mov.b32 t, 0x7E807E80; mov.b32 z, 0x80008000; mul.lo.u32 s, $2, 0x00800080;
    fma.rn.bf16x2 q, q, t, z; fma.rn.bf16x2 $0, q, s, z; }}"""
)


@triton.jit
def first_lines(rows, expert, height, blocks):
    """A line is one row of one block. Each of a row's lines lies `STRIP` after the one before."""
    return (expert * tl.cdiv(height, STRIP) + rows // STRIP).to(tl.int64) * (blocks * STRIP) + rows % STRIP


@triton.jit
def load_blocks(
    w_ptr, scale_ptr, lines, dtype: tl.constexpr, CODING: tl.constexpr, GROUP: tl.constexpr, PTX: tl.constexpr,
    AFTER_WGMMA: tl.constexpr = False,
):  # fmt: skip
    """`lines` [rows, blocks] as floats [rows, blocks * BLOCK].

    Only through joins and changes of shape does the compiler trace the layout of `tl.dot` back to the loads.
    """
    ROWS: tl.constexpr = lines.shape[0]
    COUNT: tl.constexpr = lines.shape[1]
    SHARED: tl.constexpr = 1 if CODING == "mxfp4" else BLOCK // GROUP
    words = tl.load(w_ptr + lines[:, :, None] * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)[None, None, :])
    groups = tl.load(scale_ptr + lines[:, :, None] * SHARED + tl.arange(0, SHARED)[None, None, :])
    if AFTER_WGMMA:
        WAIT: tl.constexpr = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, $1;"
        words = tl.inline_asm_elementwise(WAIT, "=r,r", [words], tl.int32, True, 1)
    if CODING == "mxfp4":
        groups = tl.join(tl.join(groups, groups >> 16), tl.join(groups >> 8, groups >> 24)) & 255
    else:
        for _ in tl.static_range(2 - SHARED // 2):
            groups = tl.join(groups, groups)
    words, groups = tl.broadcast(words.reshape(ROWS, COUNT, 4, 4), groups.reshape(ROWS, COUNT, 1, 4))
    later = groups >> 16 if CODING == "nvfp4" else groups  # for a word's second 16 columns
    even = tl.join(_pair(words, groups, dtype, CODING, PTX), _pair(words >> 8, later, dtype, CODING, PTX))
    odd = tl.join(_pair(words >> 4, groups, dtype, CODING, PTX), _pair(words >> 12, later, dtype, CODING, PTX))
    # From rows, blocks, c, i, h, j // 2, j % 2.
    return tl.join(even, odd).permute(0, 1, 3, 5, 6, 2, 4).reshape(ROWS, COUNT * BLOCK)


@triton.jit
def in_fours(matrix):
    """Reorders columns so that each thread has four adjacent ones, as the compiler wants for `mma.sync`."""
    return matrix.reshape(matrix.shape[0], matrix.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(matrix.shape)


@triton.jit
def step_and_other(groups):
    step = groups.to(tl.int16).to(tl.float16, bitcast=True)
    return step.to(tl.float32), (groups >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _pair(words, groups, dtype: tl.constexpr, CODING: tl.constexpr, PTX: tl.constexpr):
    """The codes at bits 0 and 16, along a new axis."""
    if PTX and CODING != "nvfp4" and (dtype == tl.bfloat16 or (dtype == tl.float16 and CODING != "mxfp4")):
        both = decode_pairs(words, groups, dtype, CODING)
        pair = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(dtype, bitcast=True)
    else:
        pair = tl.join(_decode(words & 15, groups, CODING), _decode(words >> 16 & 15, groups, CODING)).to(dtype)
    return pair


@triton.jit
def _decode(codes, groups, CODING: tl.constexpr):
    if CODING == "mxfp4":
        size = (codes & 7).to(tl.int32)
        number = tl.where(size < 2, size, (2 + size % 2) << tl.maximum(size // 2 - 1, 0)).to(tl.float32) * 0.5
        floats = tl.where(codes < 8, number, -number) * (groups << 23).to(tl.float32, bitcast=True)
    elif CODING == "nvfp4":
        # With its sign on top and its other bits around the point, a code is its number times 2 ** -14 in float16.
        number = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True)
        floats = number.to(tl.float32) * (step_and_other(groups)[0] * 16384.0)
    else:
        step, other = step_and_other(groups)
        floats = codes.to(tl.float32) * step + other if CODING == "offset" else (codes.to(tl.float32) - other) * step
    return floats


@triton.jit
def decode_pairs(codes, groups, dtype: tl.constexpr, CODING: tl.constexpr):
    OFFSET: tl.constexpr = _FLOAT16_OFFSET if dtype == tl.float16 else _BFLOAT16_OFFSET
    ZERO: tl.constexpr = _FLOAT16_ZERO if dtype == tl.float16 else _BFLOAT16_ZERO
    PROGRAM: tl.constexpr = _BFLOAT16_MXFP4 if CODING == "mxfp4" else OFFSET if CODING == "offset" else ZERO
    return tl.inline_asm_elementwise(PROGRAM, "=r,r,r", [codes, groups], tl.uint32, True, 1)
