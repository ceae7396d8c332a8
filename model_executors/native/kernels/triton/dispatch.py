"""The operations on CUDA: which kernel, or which library call, each shape goes to."""

from dataclasses import replace
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.experts import Nonlinearity
from model_executors.native.kernels.inputs import Cast, static_scale
from model_executors.native.kernels.protocol import Heads, Norm, Pages
from model_executors.native.kernels.triton import long_attention, prompt_plan
from model_executors.native.kernels.triton.blocks import copy_blocks
from model_executors.native.kernels.triton.cache_write import write_cache
from model_executors.native.kernels.triton.decode_attention import attend_decodes
from model_executors.native.kernels.triton.draw import draw
from model_executors.native.kernels.triton.expand import expand
from model_executors.native.kernels.triton.experts import experts_down, experts_up
from model_executors.native.kernels.triton.flash_attention import attend_tiles
from model_executors.native.kernels.triton.latent_attention import attend_latents, write_latents
from model_executors.native.kernels.triton.logits import mask_logits, penalize, summarize_blocks
from model_executors.native.kernels.triton.lora import add_lora
from model_executors.native.kernels.triton.matmul import matmul
from model_executors.native.kernels.triton.matmul_activation import activated_product, suits
from model_executors.native.kernels.triton.matvec import matvec
from model_executors.native.kernels.triton.packed import project_groups, repack
from model_executors.native.kernels.triton.pointwise import activate, add_norm, operand
from model_executors.native.kernels.triton.recurrence import TritonRecurrence, gated_norm
from model_executors.native.kernels.triton.routing import given_routes, route
from model_executors.native.kernels.triton.split_kv import SplitKv
from model_executors.native.kernels.triton.tiling import expands, streams
from model_executors.native.kernels.weight import FP8, Weight
from model_formats.spec.feed_forward import Activation

__all__ = [
    "activate",
    "add_lora",
    "add_norm",
    "attention",
    "copy_blocks",
    "draw",
    "experts_down",
    "experts_up",
    "gated_norm",
    "given_routes",
    "mask_logits",
    "penalize",
    "prepare",
    "project",
    "project_activated",
    "recurrence",
    "route",
    "summarize_blocks",
]


class TritonAttention:
    def __init__(self, batch: Batch, page_size: int, dtype: torch.dtype) -> None:
        self._batch, self._splits = batch, SplitKv(batch)
        self._results: dict[tuple[int, torch.dtype], Tensor] = {}
        self._prompts: dict[int, prompt_plan.Prompts] = {}

    def causal(self, qkv: Tensor, heads: Heads, pages: Pages, fp8_scale: float | None = None) -> Tensor:
        batch, out = self._batch, self._result(qkv, heads, fp8_scale)
        write_cache(qkv, batch, heads, pages)
        if len(batch.decode_lens):
            attend_decodes(qkv, out, self._splits, heads, pages, False, fp8_scale)
        if len(batch.tiles) and prompt_plan.takes(qkv, heads):
            from model_executors.native.kernels.triton.prompt_attention import attend_prompts

            if (prompts := self._prompts.get(heads.keys)) is None:
                prompts = self._prompts[heads.keys] = prompt_plan.plan(batch, heads.keys)
            attend_prompts(qkv, out, prompts, heads, pages, fp8_scale)
            batch = replace(batch, tiles=prompts.others)
        if len(batch.tiles):
            past = None
            if self._long_runs and long_attention.takes(heads) and long_attention.has_cudnn(qkv):
                past = long_attention.attend_past(qkv, self._long_runs, heads, pages)
            attend_tiles(qkv, out, batch, heads, pages, self._run_starts, fp8_scale, past)
        return out

    def latent(self, q: Tensor, q_rotary: Tensor, kv: Tensor, norm: Norm, heads: Heads, pages: Pages) -> Tensor:
        out = self._result(q, replace(heads, size=q.shape[2]), None)
        write_latents(q_rotary, kv, norm, self._batch, heads, pages)
        attend_latents(q, q_rotary, out, self._batch, self._splits, heads, pages)
        return out.view(q.shape)

    def cross(self, q: Tensor, heads: Heads, pages: Pages, fp8_scale: float | None = None) -> Tensor:
        batch, out = self._batch, self._result(q, heads, fp8_scale)
        if len(batch.decode_lens):
            attend_decodes(q, out, self._splits, heads, pages, True, fp8_scale)
        if len(batch.tiles):
            attend_tiles(q, out, batch, heads, pages, None, fp8_scale)
        return out

    def bidirectional(self, qkv: Tensor, heads: Heads, fp8_scale: float | None = None) -> Tensor:
        out = self._result(qkv, heads, fp8_scale)
        attend_tiles(qkv, out, self._batch, heads, None, None, fp8_scale)
        return out

    def store_source(self, kv: Tensor, heads: Heads, pages: Pages) -> None:
        write_cache(kv, self._batch, heads, pages)

    def _result(self, x: Tensor, heads: Heads, fp8_scale: float | None) -> Tensor:
        """One buffer for all layers. No kernel writes the rows of padding, so they stay zero."""
        key = width, dtype = heads.queries * heads.size, x.dtype if fp8_scale is None else FP8
        if key not in self._results:
            self._results[key] = x.new_zeros(len(x), width, dtype=dtype)
        return self._results[key]

    @cached_property
    def _long_runs(self) -> long_attention.LongRuns | None:
        return long_attention.long_runs(self._batch)

    @cached_property
    def _run_starts(self) -> Tensor:
        rows, positions = self._batch.rows, self._batch.positions
        follows = (rows == rows.roll(1)) & (positions == positions.roll(1) + 1)
        tokens = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        return tokens.masked_fill_(follows, 0).cummax(0).values


attention = TritonAttention
recurrence = TritonRecurrence


def prepare(weight: Weight) -> Weight:
    weight = repack(weight)
    if weight.input_scale is not None:
        _one(weight.values.device)  # made now, so that it does not land in a graph's memory
    return weight


def project(x: Tensor, weight: Weight) -> Tensor:
    x = operand(x, weight)
    if weight.groups is not None:
        return project_groups(x, weight)
    if _is_tiled(len(x), weight):
        return matmul(x, weight)
    if len(x) == 1:
        return matvec(x, weight)
    if weight.scale is None:
        return functional.linear(x, weight.values, weight.bias)
    if weight.input_scale is None:
        return functional.linear(x, expand(weight), weight.bias)
    if weight.rows % 16 or weight.columns % 16 or weight.dtype == torch.float32 or not x.is_cuda:
        return matmul(x, weight)
    return torch._scaled_mm(
        x, weight.values.T, weight.scale[0], _one(x.device), weight.bias, out_dtype=weight.dtype, use_fast_accum=True
    )


def project_activated(x: Tensor, weight: Weight, activation: Activation, gated: bool, cast: Cast = None) -> Tensor:
    if _is_tiled(len(x), weight):
        return matmul(operand(x, weight), weight, None, Nonlinearity(activation, gated), static_scale(cast))
    if suits(len(x), weight, gated):
        return activated_product(operand(x, weight), weight, activation, gated, static_scale(cast))
    return activate(project(x, weight), activation, gated, cast)


def _is_tiled(tokens: int, weight: Weight) -> bool:
    """Whether `matmul` is fastest: for what `streams`, and for int8 or 4-bit weights, which it unpacks on the way."""
    if streams(tokens, weight):
        return True
    weight_only = weight.scale is not None and weight.input_scale is None
    return weight_only and not expands(tokens, weight) and (tokens > 1 or weight.four_bit is not None)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
