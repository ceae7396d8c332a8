"""The matrix products that cuBLAS lacks: int8, 4-bit and grouped weights, and all experts in one launch."""

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model_executors.native.kernels.experts import Nonlinearity, Routes
from model_executors.native.kernels.triton import four_bit_matvec
from model_executors.native.kernels.triton.launch import inverse, is_hopper, overlap
from model_executors.native.kernels.triton.matmul_tile import multiply_tile
from model_executors.native.kernels.triton.pointwise import sum_parts
from model_executors.native.kernels.triton.rounding import round_inputs
from model_executors.native.kernels.triton.tiling import tiling
from model_executors.native.kernels.weight import FP8, Weight

_LINEAR = Nonlinearity()
_LEAST_SPLIT_COLUMNS = 512


def matmul(
    x: Tensor,
    weight: Weight,
    routes: Routes | None = None,
    nonlinearity: Nonlinearity = _LINEAR,
    fp8_scale: float | None = None,
) -> Tensor:
    """A row for each token; with `routes`, for each pair."""
    product, dtype = _Product(x, weight, routes), weight.dtype if fp8_scale is None else FP8
    out = x.new_empty(product.count, weight.rows // (1 + nonlinearity.gated), dtype=dtype)
    if product.one_by_one and not product.paired and four_bit_matvec.suits(weight, nonlinearity.gated):
        return four_bit_matvec.product(x, weight, out, nonlinearity, fp8_scale, routes)
    if product.splits == 1:
        return product.into(out, nonlinearity, fp8_scale)
    return sum_parts(product.parts(), out, nonlinearity, fp8_scale)


def matmul_parts(x: Tensor, weight: Weight) -> Tensor:
    """Float32 [parts, tokens, rows], whose sum is the product."""
    return _Product(x, weight, None).parts()


def matmul_mixed(x: Tensor, weight: Weight, routes: Routes) -> Tensor:
    """`x` has a row for each pair. Each token gets the weighted sum of its pairs' products."""
    product, (tokens, top_k) = _Product(x, weight, routes), routes.experts.shape
    if product.one_by_one and four_bit_matvec.suits(weight, False):
        parts = x.new_empty(top_k, tokens, weight.rows, dtype=torch.float32)
        four_bit_matvec.product(x, weight, parts, _LINEAR, None, routes, mixed=True)
    else:
        dtype = weight.dtype if product.splits == 1 else torch.float32
        parts = product.into(x.new_empty(product.splits * top_k, tokens, weight.rows, dtype=dtype), mixed=True)
    return sum_parts(parts, x.new_empty(tokens, weight.rows, dtype=weight.dtype), _LINEAR, None)


class _Product:
    """How one product is shared among programs: by tiles, and where those are too few by columns too (split-K)."""

    def __init__(self, x: Tensor, weight: Weight, routes: Routes | None) -> None:
        self._weight, self._routes = weight, routes
        self._x, self._x_scales = round_inputs(x, weight, routes.experts if routes else None)
        # Whether `x` has a row for each pair, even on the way into the experts.
        self.paired = weight.inputs is not None and weight.inputs.by_expert
        self.count, self._experts = (routes.experts.numel(), len(weight.values)) if routes else (len(x), 1)
        self.one_by_one = routes.counts is None if routes else len(x) == 1
        tile = self._tile = tiling(triton.cdiv(self.count, self._experts), weight, routes is not None)
        # Each expert may end in a part-filled tile.
        most_tiles = triton.cdiv(self.count, tile.tokens) + self._experts - 1
        self._tiles = self.count if self.one_by_one else min(most_tiles, self.count)
        self._programs = self._tiles * triton.cdiv(weight.rows, tile.rows)
        self.splits: int = max(min(tile.programs // self._programs, weight.columns // _LEAST_SPLIT_COLUMNS), 1)

    def parts(self) -> Tensor:
        return self.into(self._x.new_empty(self.splits, self.count, self._weight.rows, dtype=torch.float32))

    def into(
        self, out: Tensor, nonlinearity: Nonlinearity = _LINEAR, fp8_scale: float | None = None, mixed: bool = False
    ) -> Tensor:
        x, weight, tile, form = self._x, self._weight, self._tile, self._weight.four_bit
        experts, shares, counts, pairs = self._routes or (None, None, None, None)
        x_tiles = TensorDescriptor.from_tensor(x, [tile.tokens, tile.depth]) if tile.tma else None
        groups, values = weight.groups, weight.values.view(FP8) if x.dtype == FP8 else weight.values
        multiply_tile[(self._programs, self.splits)](
            x, x_tiles, values, weight.scale, weight.bias, experts, shares if mixed else None, counts, pairs,
            groups and groups.scales, groups and groups.zeros, self._x_scales,
            out, self.count, self._tiles, out.shape[-1], weight.columns, inverse(fp8_scale),
            CODING=form and form.coding, GROUP=groups.size if groups else form and form.group,
            GROUPED_INPUTS=bool(weight.inputs and weight.inputs.group), PAIRED=mixed or self.paired,
            EVEN=weight.columns % tile.depth == 0,
            TOP_K=1 if experts is None else experts.shape[1], EXPERTS=self._experts,
            COUNT_STRIDE=0 if counts is None else counts.stride(0), EXPERT_BLOCK=triton.next_power_of_2(self._experts),
            ACTIVATION=nonlinearity.activation, HALVES=1 + nonlinearity.gated,
            LIMIT=nonlinearity.limit, SHIFT=nonlinearity.shift,
            TOKENS=tile.tokens, ROWS=tile.rows, DEPTH=tile.depth, TOKENS_LEFT=tile.tokens_left,
            PTX=x.is_cuda, WGMMA=is_hopper(x.device) and weight.dtype != torch.float32,
            num_warps=tile.warps, num_stages=tile.stages, **overlap(x.device),
        )  # fmt: skip
        return out
