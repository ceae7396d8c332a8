"""How kernels read int4 weights. `weight.py` describes the layout."""

import triton
import triton.language as tl

from model_executors.native.kernels import weight

GROUP = tl.constexpr(weight.GROUP)
GROUP_WORDS = tl.constexpr(weight.GROUP_WORDS)


@triton.jit
def step_and_offset(scale_ptr, rows, group, ITEMS: tl.constexpr):
    """Both in one load of 32 bits, the least that the compiler fetches ahead."""
    GROUPS: tl.constexpr = ITEMS // GROUP_WORDS
    both = tl.load(scale_ptr.to(tl.pointer_type(tl.int32)) + rows * GROUPS + tl.minimum(group, GROUPS - 1))
    step = both.to(tl.int16).to(tl.float16, bitcast=True)
    offset = (both >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return step.to(tl.float32), offset.to(tl.float32)


@triton.jit
def nibbles(words, shift):
    # Placed in the low bits of 2 ** 23, which is faster than the conversion unit.
    return ((words.to(tl.uint32) >> shift) & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
