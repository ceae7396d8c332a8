"""Norms and activations of float32 rows."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from model_executors.native.kernels import reference
from model_executors.native.kernels.inputs import Cast, static_scale
from model_executors.native.kernels.llvm import compiler
from model_executors.native.kernels.llvm.compiler import Kernel, Target, compile_kernel, threads_for
from model_executors.native.kernels.llvm.language import F32, I32, Pointer, Value, Variable
from model_executors.native.kernels.llvm.team import TeamProgram
from model_executors.native.kernels.protocol import Norm
from model_formats.spec.feed_forward import Activation

# Two registers, where they are narrower.
LANES = 16
# Adding this rounds a float32 to an integer, which is then its lowest bits.
_ROUNDER = 1.5 * 2**23
# The logarithm of 2 in two parts. The first has so few bits that its multiples are exact.
_LN2 = (355 / 512, math.log(2) - 355 / 512)
_EXP_RANGE = 80
_EXP_DEGREE = 7


def exp(x: Value) -> Value:
    """`2 ** n` times a Taylor series of the rest. It is 0 below its range, since subnormal numbers are slow."""
    clamped = x.at_least(-_EXP_RANGE).at_most(_EXP_RANGE)
    shifted = clamped.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = n.fma(-_LN2[1], n.fma(-_LN2[0], clamped))
    series = x.like(1 / math.factorial(_EXP_DEGREE))
    for power in reversed(range(_EXP_DEGREE)):
        series = series.fma(rest, 1 / math.factorial(power))
    return (series * ((shifted.view(I32) + 127) << 23).view(F32)).replaced(x < -_EXP_RANGE, 0)


def _times_sigmoid(x: Value, of: Value) -> Value:
    return x / (exp(of * -1) + 1)


_ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "silu": lambda x: _times_sigmoid(x, x),
    "gelu_tanh": lambda x: _times_sigmoid(x, (x * x).fma(0.044715, 1) * x * math.sqrt(8 / math.pi)),
    "relu": lambda x: x.at_least(0),
}


def is_plain(x: Tensor) -> bool:
    """Whether a kernel can walk it by its address alone."""
    return x.dtype is torch.float32 and x.is_contiguous()


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, cast: Cast = None) -> tuple[Tensor, Tensor]:
    shape, total, bias = x.shape, x if residual is None else residual, norm.bias
    plain = is_plain(x) and is_plain(total) and is_plain(norm.weight) and (bias is None or is_plain(bias))
    if not plain or static_scale(cast) is not None or shape[-1] % LANES or total.shape != shape:
        return reference.add_norm(x, residual, norm, cast)
    out, size = torch.empty_like(x), x.numel()
    kernel = _add_norm(compiler.host(), shape[-1], norm.epsilon, norm.centered, residual is not None, bias is not None)
    kernel(threads_for(size), x, total, norm.weight, bias, out, size // shape[-1])
    return out, total


def activate(x: Tensor, activation: Activation, gated: bool, cast: Cast = None) -> Tensor:
    tokens, columns = x.shape
    width = columns // 2 if gated else columns
    if not is_plain(x) or static_scale(cast) is not None or width % LANES or activation not in _ACTIVATIONS:
        return reference.activate(x, activation, gated, cast)
    out = torch.empty(tokens, width, dtype=torch.float32)
    kernel = _activate(compiler.host(), activation, gated)
    kernel(threads_for(tokens * columns), x, out, tokens, width)
    return out


@cache
def _add_norm(target: Target, width: int, epsilon: float, centered: bool, adds: bool, biased: bool) -> Kernel:
    def write(
        program: TeamProgram, x: Pointer, total: Pointer, weight: Pointer, bias: Pointer, out: Pointer, tokens: Value
    ) -> None:
        def mean(term: Callable[[Value], Value]) -> Value:
            sums = Variable(program.constant(0, F32, LANES))
            with program.loop(0, width, LANES) as column:
                sums.value += term(column)
            return sums.value.sum() / width

        with program.share(tokens) as token:
            first = token * width
            row = total + first
            if adds:
                with program.loop(0, width, LANES) as column:
                    (row + column).store((row + column).load(LANES) + (x + first + column).load(LANES))
            center = mean(lambda column: (row + column).load(LANES)) if centered else 0

            def deviation(column: Value) -> Value:
                return (row + column).load(LANES) - center

            spread = (mean(lambda column: deviation(column) * deviation(column)) + epsilon).intrinsic("sqrt")
            factor = spread.like(1) / spread
            with program.loop(0, width, LANES) as column:
                normed = deviation(column) * factor * (weight + column).load(LANES)
                (out + first + column).store(normed + (bias + column).load(LANES) if biased else normed)

    return compile_kernel(target, (F32, F32, F32, F32, F32, int), write)


@cache
def _activate(target: Target, activation: Activation, gated: bool) -> Kernel:
    def write(program: TeamProgram, x: Pointer, out: Pointer, tokens: Value, width: Value) -> None:
        with program.share(tokens) as token, program.loop(0, width, LANES) as column:
            source = x + token * width * (1 + gated) + column
            result = _ACTIVATIONS[activation](source.load(LANES))
            (out + token * width + column).store(result * (source + width).load(LANES) if gated else result)

    return compile_kernel(target, (F32, F32, int, int), write)
