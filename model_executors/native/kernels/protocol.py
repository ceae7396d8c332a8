"""What the Triton kernels and the reference kernels both implement.

Wherever a function takes `fp8_scale`, a number asks for the result divided by it and cast to FP8, ready for
the FP8 product that follows. A `cast` is such a number, or a dynamic rounding that the kernel may do for that product.
A result that has been rounded so can only be passed on to it, as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from model_executors.native.kernels.batch import Batch
from model_executors.native.kernels.experts import Nonlinearity, Router, Routes
from model_executors.native.kernels.inputs import Cast
from model_executors.native.kernels.lora import LoraBank, Plan
from model_executors.native.kernels.recurrence import StepRecurrence
from model_executors.native.kernels.weight import Weight
from model_formats.spec.feed_forward import Activation

# The most tokens in one of a batch's tiles.
TILE_SIZE = 128


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centered: bool  # LayerNorm rather than RMSNorm


@dataclass(frozen=True, slots=True)
class Rotary:
    table: Tensor  # [positions, 2, pairs] in float32: cosines and sines
    interleaved: bool = False  # pairs are neighbours (GPT-J), not half a width apart
    axes: Tensor | None = None  # M-RoPE: [pairs] in int32, each pair's column of `Batch.offsets`


@dataclass(frozen=True, slots=True)
class Heads:
    """How one layer attends."""

    queries: int
    keys: int
    size: int
    scale: float
    soft_cap: float | None = None
    # A token sees the last `window` tokens, itself included, and the first `sinks`. Without a window that is 0.
    window: int | None = None
    sinks: int = 0
    # With a `window` no longer than this: of that window, a token sees only its own run of this many positions.
    chunk: int | None = None
    slopes: Tensor | None = None  # ALiBi: [queries] in float32
    # [queries, 2 * reach + 1] in float32, by key position minus query position, clamped to the reach.
    relative_bias: Tensor | None = None
    rotary: Rotary | None = None
    qk_norms: tuple[Norm, Norm] | None = None  # RMSNorms of each query head and each key head
    v_norm: bool = False  # with `qk_norms`: value heads are normed too, without a weight
    null_logits: Tensor | None = None  # [queries] in float32: the score of one more key, whose value is zero
    shared_kv: bool = False  # another layer has stored this step's keys and values, so `qkv` is q alone
    sees_ahead: bool = False  # as far as `Batch.offsets` says


@dataclass(frozen=True, slots=True)
class Pages:
    """One layer's share of the cache."""

    # [2 * key heads, pages, page size, head size]: all keys, then all values. Other layers may lie between its pages.
    data: Tensor
    table: Tensor  # [rows, columns]: each sequence's pages, or for cross-attention its source's
    scale: float = 1.0  # the real value is the stored one times this

    @property
    def page_stride(self) -> int:
        """From one page to the next, in vectors of head size."""
        return self.data.stride(1) // self.data.shape[3]


class StepAttention(Protocol):
    """Attention over one batch. Inputs may be overwritten, and a result lasts until the next call."""

    def causal(self, qkv: Tensor, heads: Heads, pages: Pages, fp8_scale: float | None = None) -> Tensor:
        """Store each token's key and value, then attend to its sequence so far."""

    def latent(self, q: Tensor, q_rotary: Tensor, kv: Tensor, norm: Norm, heads: Heads, pages: Pages) -> Tensor:
        """`causal` for MLA. A token's key is `kv`, its start normed and the rest turned; its value is that start.

        `q` meets the start and `q_rotary` the rest. They and the result are [tokens, heads, channels].
        """

    def cross(self, q: Tensor, heads: Heads, pages: Pages, fp8_scale: float | None = None) -> Tensor:
        """Attend to what `store_source` kept."""

    def bidirectional(self, qkv: Tensor, heads: Heads, fp8_scale: float | None = None) -> Tensor:
        """Attend within each source, which lies whole in the batch."""

    def store_source(self, kv: Tensor, heads: Heads, pages: Pages) -> None: ...


class Kernels(Protocol):
    def attention(self, batch: Batch, page_size: int, dtype: torch.dtype) -> StepAttention: ...

    def recurrence(self, batch: Batch) -> StepRecurrence: ...

    def gated_norm(
        self, y: Tensor, z: Tensor, norm: Norm, size: int, gate_first: bool, fp8_scale: float | None = None
    ) -> Tensor:
        """An RMSNorm of each `size` columns of `y`, times `silu(z)` before or after."""

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, cast: Cast = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum. `residual` may be overwritten."""

    def activate(self, x: Tensor, activation: Activation, gated: bool, cast: Cast = None) -> Tensor:
        """With `gated`, the activation of each row's first half times its second half."""

    def prepare(self, weight: Weight) -> Weight:
        """The same weight, in the form that `project` is fastest with."""

    def project(self, x: Tensor, weight: Weight) -> Tensor:
        """`x @ weight.T + bias`. `x` may come already rounded by the weight's `input_cast`."""

    def project_activated(
        self, x: Tensor, weight: Weight, activation: Activation, gated: bool, cast: Cast = None
    ) -> Tensor:
        """`project`, then `activate`."""

    def route(self, x: Tensor, router: Router, logits: Tensor | None = None) -> Routes:
        """Each token's experts. Of two that score the same, the first is chosen. `logits` replace the router's own."""

    def given_routes(self, experts: Tensor, weights: Tensor, count: int) -> Routes:
        """For a choice among `count` experts that was made elsewhere. No token has an expert twice."""

    def experts_up(
        self, x: Tensor, weight: Weight, routes: Routes, nonlinearity: Nonlinearity, fp8_scale: float | None = None
    ) -> Tensor:
        """Each token through each of its experts and the nonlinearity, as [tokens * top_k, width]."""

    def experts_down(self, x: Tensor, weight: Weight, routes: Routes) -> Tensor:
        """Each row of `experts_up` through its expert, and each token's weighted sum of those."""

    def add_lora(
        self, x: Tensor, y: Tensor, bias: Tensor | None, bank: LoraBank, plan: Plan, row: int, widths: Sequence[int]
    ) -> None:
        """Adapt `y = x @ W.T + bias` in place. Its columns are modules of `widths`, with index rows from `row` on."""

    def copy_blocks(self, memory: Tensor, sources: Tensor, targets: Tensor) -> None:
        """In the cache's [lanes, blocks, lane bytes]. No block is a source and a target, unless its own."""

    def penalize(self, logits: Tensor, counts: Tensor, sources: Tensor, penalties: Tensor) -> Tensor:
        """New float32 logits, under each row's repetition, presence and frequency `penalties`.

        A row of the int64 `sources` is its row of `counts`, or -1 for no penalties; then draft tokens that `counts`
        lacks; then -1. `kernels/logits.py` says how tokens are counted.
        """

    def mask_logits(self, logits: Tensor, masks: Tensor, choices: Tensor) -> None:
        """Set float32 logits to minus infinity where the bits of `masks[choices[row]]` are 0. -1 chooses none."""

    def summarize_blocks(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """For each block of each row, in float32: its largest logit, and the sum of `exp(logit - largest)`."""

    def draw(self, logits: Tensor, settings: Tensor | None = None, keys: Tensor | None = None) -> Tensor:
        """Int64 tokens; the likeliest where there are no settings or the temperature is 0. Keys are 64-bit."""
