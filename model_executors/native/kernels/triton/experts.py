"""The two products of a mixture of experts. Sorted pairs go to `matmul`; a few unsorted ones need no tensor cores."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.experts import Nonlinearity, Routes
from model_executors.native.kernels.triton.launch import await_inputs, inverse, narrow, overlap
from model_executors.native.kernels.triton.matmul import matmul, matmul_mixed
from model_executors.native.kernels.triton.matvec import widen
from model_executors.native.kernels.triton.pointwise import nonlinear, operand
from model_executors.native.kernels.weight import FP8, Weight


class Tuning(NamedTuple):
    rows: int
    lanes: int
    warps: int
    unroll: int


def experts_up(
    x: Tensor, weight: Weight, routes: Routes, nonlinearity: Nonlinearity, fp8_scale: float | None = None
) -> Tensor:
    if _tiled(weight, routes):
        return matmul(operand(x, weight, routes.experts), weight, routes, nonlinearity, fp8_scale)
    width = weight.rows // (1 + nonlinearity.gated)
    out = x.new_empty(routes.experts.numel(), width, dtype=weight.dtype if fp8_scale is None else FP8)
    return _few(x, weight, routes, False, out, nonlinearity, fp8_scale)


def experts_down(x: Tensor, weight: Weight, routes: Routes) -> Tensor:
    if _tiled(weight, routes):
        return matmul_mixed(operand(x, weight, routes.experts), weight, routes)
    out = x.new_empty(len(routes.experts), weight.rows, dtype=weight.dtype)
    return _few(x, weight, routes, True, out, Nonlinearity(), None)


def tuning(weight: Weight, streams: int, mixed: bool) -> Tuning:
    """A lane takes 16 bytes of a row at a time. Rows that are summed over experts are short, and take three turns."""
    item_bytes = weight.values.element_size()
    pieces = triton.cdiv(weight.columns * item_bytes, 16)
    if not mixed:
        return Tuning(4 if item_bytes == 1 else 2, min(triton.next_power_of_2(pieces), 128), 4, 2)
    lanes = min(triton.next_power_of_2(triton.cdiv(pieces, 3)), max(256 // streams, 1), 128)
    return Tuning(4 if lanes < 128 else 2, lanes, max(lanes * streams // 32, 1), 4 if lanes < 128 else 2)


def _tiled(weight: Weight, routes: Routes) -> bool:
    return routes.counts is not None or weight.four_bit is not None or weight.groups is not None


def _few(
    x: Tensor,
    weight: Weight,
    routes: Routes,
    mixed: bool,
    out: Tensor,
    nonlinearity: Nonlinearity,
    fp8_scale: float | None,
) -> Tensor:
    top_k = routes.experts.shape[1]
    streams = triton.next_power_of_2(top_k) if mixed else 1 + nonlinearity.gated
    tuned = tuning(weight, streams, mixed)
    _expert_matvec[(triton.cdiv(out.shape[1], tuned.rows), len(out))](
        x.contiguous(), weight.values, weight.scale, weight.bias, routes.experts, routes.weights if mixed else None,
        out, inverse(weight.input_scale), inverse(fp8_scale),
        HEIGHT=weight.rows, WIDTH=out.shape[1], COLUMNS=weight.columns, TOP_K=top_k, STREAMS=streams,
        ACTIVATION=nonlinearity.activation, LIMIT=nonlinearity.limit, SHIFT=nonlinearity.shift,
        ROWS=tuned.rows, LANES=tuned.lanes, LANE_ITEMS=16 // weight.values.element_size(), UNROLL=tuned.unroll,
        num_warps=tuned.warps, **overlap(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _expert_matvec(
    x_ptr, w_ptr, scale_ptr, bias_ptr, experts_ptr, shares_ptr, out_ptr, inverse_input_scale, inverse_scale,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TOP_K: tl.constexpr, STREAMS: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, LANE_ITEMS: tl.constexpr, UNROLL: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program reads the streams of rows that meet in its outputs: a pair's two halves, or a token's experts."""
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    streams, target = tl.arange(0, STREAMS)[:, None], tl.program_id(1)
    rows = tl.minimum(outputs, WIDTH - 1)[None, :]
    stripe = tl.arange(0, LANES)[:, None, None, None] * LANE_ITEMS + tl.arange(0, LANE_ITEMS)[None, None, None, :]
    await_inputs(OVERLAP)
    if shares_ptr is None:
        rows += tl.load(experts_ptr + target) * HEIGHT + streams * WIDTH
        x_ptr += target // TOP_K * COLUMNS
    else:
        pairs = target * TOP_K + tl.minimum(streams, TOP_K - 1)
        rows += tl.load(experts_ptr + pairs) * HEIGHT
        shares = tl.load(shares_ptr + pairs, streams < TOP_K, 0.0)
        x_ptr += (pairs * COLUMNS)[None, :, :, None]
    w_ptr += rows.to(tl.int64)[None, :, :, None] * COLUMNS
    scale = 1.0 if scale_ptr is None else tl.load(scale_ptr + rows)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + rows).to(tl.float32)

    sums = tl.zeros([LANES, STREAMS, ROWS, 1], tl.float32)
    for start in tl.range(0, COLUMNS, LANES * LANE_ITEMS, loop_unroll_factor=UNROLL):
        items = start + stripe
        w = tl.load(w_ptr + items, items < COLUMNS, 0.0, eviction_policy="evict_first")
        x = tl.load(x_ptr + items, items < COLUMNS, 0.0)
        if w.dtype == tl.float8e4nv and x.dtype != w.dtype:
            x = narrow(x.to(tl.float32), w_ptr, inverse_input_scale)
        sums += tl.sum(widen(w) * x.to(tl.float32), 3, keep_dims=True)

    products = tl.sum(sums, 0).reshape(STREAMS, ROWS) * scale + bias
    if shares_ptr is not None:
        result = tl.sum(products * shares, 0)
    elif STREAMS == 2:
        value, gate = products.T.split()
        result = nonlinear(value, gate, ACTIVATION, LIMIT, SHIFT)
    else:
        result = nonlinear(products.reshape(ROWS), None, ACTIVATION, LIMIT, SHIFT)
    tl.store(out_ptr + target * WIDTH + outputs, narrow(result, out_ptr, inverse_scale), outputs < WIDTH)
