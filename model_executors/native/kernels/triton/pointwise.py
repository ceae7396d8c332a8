"""Residual add with norm, and activation with gate; each can round its result for the product after it."""

import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.experts import Nonlinearity
from model_executors.native.kernels.inputs import Cast, Inputs, static_scale
from model_executors.native.kernels.protocol import Norm
from model_executors.native.kernels.triton.launch import await_inputs, inverse, narrow, new_result, overlap, warps_for
from model_executors.native.kernels.triton.rounding import new_codes, rounding_arguments, to_codes
from model_executors.native.kernels.weight import FP8, Weight
from model_formats.spec.feed_forward import Activation

_ACTIVATION_BLOCK = 2048
_SUM_BLOCK = 512


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, cast: Cast = None) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    out, dynamic = _new_result(x, width, cast)
    block = max(triton.next_power_of_2(width), (dynamic and dynamic.group) or 1)
    _add_norm[(tokens,)](
        x, residual, norm.weight, norm.bias, out, norm.epsilon, inverse(static_scale(cast)),
        WIDTH=width, CENTERED=norm.centered, BLOCK=block,
        num_warps=warps_for(block), **rounding_arguments(out, dynamic, block), **overlap(x.device),
    )  # fmt: skip
    return out, x if residual is None else residual


def activate(x: Tensor, activation: Activation | None, gated: bool, cast: Cast = None) -> Tensor:
    """Without an activation, this only casts."""
    width = x.shape[1] // 2 if gated else x.shape[1]
    out, dynamic = _new_result(x, width, cast)
    # One program must see all the columns that share a scale.
    block = max(_ACTIVATION_BLOCK, triton.next_power_of_2(dynamic.group or width) if dynamic else 1)
    _activate[(len(x) * triton.cdiv(width, block),)](
        x, out, inverse(static_scale(cast)), WIDTH=width, ACTIVATION=activation, GATED=gated, BLOCK=block,
        num_warps=warps_for(block), **rounding_arguments(out, dynamic, block), **overlap(x.device),
    )  # fmt: skip
    return out


def _new_result(like: Tensor, width: int, cast: Cast) -> tuple[Tensor, Inputs | None]:
    """Its memory, and the cast if that is dynamic."""
    if isinstance(cast, Inputs):
        return new_codes(like, width, cast), cast
    return new_result(like, width, cast), None


def operand(x: Tensor, weight: Weight, experts: Tensor | None = None) -> Tensor:
    """`x` as the weight's product reads it. The product itself does what rounding `weight.inputs` asks for."""
    x = (x if weight.inputs is None else weight.inputs.arranged(x, experts)).contiguous()
    return x if weight.input_scale is None or x.dtype == FP8 else activate(x, None, False, weight.input_scale)


def sum_parts(parts: Tensor, out: Tensor, nonlinearity: Nonlinearity, fp8_scale: float | None) -> Tensor:
    """Finish a product that several programs shared, from [parts, tokens, rows]."""
    tokens, width = out.shape
    _sum_parts[(tokens * triton.cdiv(width, _SUM_BLOCK),)](
        parts, out, len(parts), tokens, inverse(fp8_scale),
        WIDTH=width, ACTIVATION=nonlinearity.activation, HALVES=1 + nonlinearity.gated,
        LIMIT=nonlinearity.limit, SHIFT=nonlinearity.shift, BLOCK=_SUM_BLOCK,
        num_warps=parts.element_size(), **overlap(out.device),
    )  # fmt: skip
    return out


@triton.jit
def _add_norm(
    x_ptr, residual_ptr, weight_ptr, bias_ptr, out_ptr, epsilon, inverse_scale, scales_ptr,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, BLOCK: tl.constexpr,
    GROUP: tl.constexpr, LARGEST: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside)
    await_inputs(OVERLAP)
    x = tl.load(x_ptr + at, inside, 0.0)
    if residual_ptr is not None:
        x = (x.to(tl.float32) + tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual_ptr + at, x, inside)
    x = x.to(tl.float32)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * weight.to(tl.float32)
    if bias_ptr is not None:
        normed += tl.load(bias_ptr + columns, inside).to(tl.float32)
    if scales_ptr is None:
        tl.store(out_ptr + at, narrow(normed, out_ptr, inverse_scale), inside)
    else:
        # Through the model's type, so that the codes are those that the product would make of it.
        normed = tl.where(inside, normed, 0.0).to(x_ptr.dtype.element_ty)
        token, tokens = tl.program_id(0), tl.num_programs(0)
        codes = to_codes(normed, None, out_ptr, scales_ptr, token, tokens, 0, WIDTH, GROUP, LARGEST)
        tl.store(out_ptr + at, codes, inside)


@triton.jit
def _activate(
    x_ptr, out_ptr, inverse_scale, scales_ptr,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
    GROUP: tl.constexpr, LARGEST: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    first = tl.program_id(0) % BLOCKS * BLOCK
    columns = first + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x_ptr += token * (2 * WIDTH if GATED else WIDTH) + columns
    await_inputs(OVERLAP)
    x = activated(tl.load(x_ptr, inside, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        x *= tl.load(x_ptr + WIDTH, inside, 0.0).to(tl.float32)
    if scales_ptr is None:
        tl.store(out_ptr + token * WIDTH + columns, narrow(x, out_ptr, inverse_scale), inside)
    else:
        x, tokens = x.to(x_ptr.dtype.element_ty), tl.num_programs(0) // BLOCKS
        codes = to_codes(x, None, out_ptr, scales_ptr, token, tokens, first, WIDTH, GROUP, LARGEST)
        tl.store(out_ptr + token * WIDTH + columns, codes, inside)


@triton.jit(do_not_specialize=["parts", "tokens"])
def _sum_parts(
    parts_ptr, out_ptr, parts, tokens, inverse_scale,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, HALVES: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros([BLOCK], tl.float32)
    gate = tl.zeros([BLOCK], tl.float32)
    await_inputs(OVERLAP)
    for first in range(0, parts, 8):
        for ahead in tl.static_range(8):
            at = parts_ptr + ((first + ahead) * tokens + token) * (HALVES * WIDTH) + columns
            present = columns < tl.where(first + ahead < parts, WIDTH, 0)
            total += tl.load(at, present, 0.0).to(tl.float32)
            if HALVES == 2:
                gate += tl.load(at + WIDTH, present, 0.0).to(tl.float32)
    result = nonlinear(total, gate if HALVES == 2 else None, ACTIVATION, LIMIT, SHIFT)
    tl.store(out_ptr + token * WIDTH + columns, narrow(result, out_ptr, inverse_scale), inside)


@triton.jit
def nonlinear(x, gate, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr):
    """As `Nonlinearity` describes."""
    if LIMIT is not None:
        x = tl.minimum(x, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    x = activated(x, ACTIVATION)
    if gate is not None:
        if LIMIT is not None:
            gate = tl.clamp(gate, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        x *= gate if SHIFT == 0 else gate + SHIFT
    return x


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION is not None:
        x = tl.where(x < 0, 0.0, x)
        if ACTIVATION == "squared_relu":
            x *= x
    return x
