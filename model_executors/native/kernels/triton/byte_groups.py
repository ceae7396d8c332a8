"""How kernels expand weights of one byte that have scales by rows or by groups."""

import triton
import triton.language as tl

from model_executors.native.kernels.triton.matvec import widen


@triton.jit
def expand_bytes(w, scales_ptr, zeros_ptr, groups):
    """In float32. Unsigned bytes are E4M3 numbers, taken apart by hand since Ampere has no such type."""
    if w.dtype == tl.uint8:
        bits = w.to(tl.uint16)
        numbers = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        numbers = widen(w)
    if zeros_ptr is not None:
        numbers -= tl.load(zeros_ptr + groups).to(tl.float32)
    return numbers * tl.load(scales_ptr + groups)
