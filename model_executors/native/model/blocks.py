"""The blocks of a layer. Each maps normed hidden states to its rank's part of what joins the residual."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.nn import functional

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.kernels.batch import LoraDeltas, Projection
from model_executors.native.kernels.protocol import Heads, Kernels, Pages, StepAttention
from model_executors.native.kernels.weight import Weight
from model_executors.native.model.group import Group
from model_formats.spec.stack import Activation, MoeSpec, Stack

# Sees the input of every linear map.
Observer = Callable[["Linear", Tensor], None]


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """What all layers of one forward pass work with."""

    kernels: Kernels
    attention: StepAttention
    cache: KvCache
    lora: LoraDeltas | None
    observer: Observer | None
    group: Group


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Weight
    stack: Stack
    layer: int
    projection: Projection
    maps: tuple[str, ...]  # the checkpoint's linear maps that the weight joins
    # Columns before this rank's inputs that the weight has too, since a group of int4 values cannot be cut.
    margin: int = 0

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        y = context.kernels.project(self._input(x, context), self.weight)
        if context.lora is not None and self._adapted(context):
            context.lora.add(self.stack, self.layer, self.projection, x, y, self.weight.bias)
        return y

    def activated(
        self, x: Tensor, activation: Activation, gated: bool, fp8_scale: float | None, context: ForwardContext
    ) -> Tensor:
        if self._adapted(context):
            return context.kernels.activate(self(x, context), activation, gated, fp8_scale)
        return context.kernels.project_activated(self._input(x, context), self.weight, activation, gated, fp8_scale)

    def through_experts(self, x: Tensor, experts: Tensor, context: ForwardContext) -> Tensor:
        return context.kernels.project_experts(self._input(x, context), self.weight, experts)

    def fp8_scale(self, context: ForwardContext) -> float | None:
        """The scale with which the kernel before may cast this input. Adapters need it uncast."""
        return None if self._adapted(context) else self.weight.input_scale

    def _adapted(self, context: ForwardContext) -> bool:
        return context.lora is not None and context.lora.targets(self.stack, self.projection)

    def _input(self, x: Tensor, context: ForwardContext) -> Tensor:
        if context.observer is not None:
            context.observer(self, x)
        return functional.pad(x, (self.margin, 0)) if self.margin else x


class Block(Protocol):
    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor: ...

    def fp8_scale(self, context: ForwardContext) -> float | None: ...


@dataclass(frozen=True, slots=True)
class SelfAttention:
    qkv: Linear
    dense: Linear
    heads: Heads
    kv_scale: float

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv, fp8_scale = self.qkv(x, context), self.dense.fp8_scale(context)
        if self.qkv.stack == "encoder":
            return self.dense(context.attention.bidirectional(qkv, self.heads, fp8_scale), context)
        pages = Pages(context.cache.layers[self.qkv.layer], self.kv_scale)
        return self.dense(context.attention.causal(qkv, self.heads, pages, fp8_scale), context)

    def fp8_scale(self, context: ForwardContext) -> float | None:
        return self.qkv.fp8_scale(context)


@dataclass(frozen=True, slots=True)
class CrossAttention:
    q: Linear
    kv: Linear
    dense: Linear
    heads: Heads
    kv_scale: float

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        attended = context.attention.cross(
            self.q(x, context), self.heads, self._pages(context), self.dense.fp8_scale(context)
        )
        return self.dense(attended, context)

    def fp8_scale(self, context: ForwardContext) -> float | None:
        return self.q.fp8_scale(context)

    def store(self, source: Tensor, context: ForwardContext) -> None:
        context.attention.store_source(self.kv(source, context), self.heads, self._pages(context))

    def _pages(self, context: ForwardContext) -> Pages:
        return Pages(context.cache.layers[self.q.layer], self.kv_scale)


@dataclass(frozen=True, slots=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Activation
    gated: bool

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.down(
            self.up.activated(x, self.activation, self.gated, self.down.fp8_scale(context), context), context
        )

    def fp8_scale(self, context: ForwardContext) -> float | None:
        return self.up.fp8_scale(context)


@dataclass(frozen=True, slots=True)
class Experts:
    router: Tensor  # float32
    up: Linear
    down: Linear
    activation: Activation
    gated: bool
    moe: MoeSpec

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        logits = x.float() @ self.router.T
        if self.moe.renormalize:
            chosen, experts = logits.topk(self.moe.top_k)
            shards = chosen.softmax(-1)
        else:
            shards, experts = logits.softmax(-1).topk(self.moe.top_k)
        inner = self.up.through_experts(x, experts, context)
        inner = context.kernels.activate(inner, self.activation, self.gated, self.down.weight.input_scale)
        answers = self.down.through_experts(inner, experts.view(-1, 1), context)
        return (answers.view(*shards.shape, -1) * shards[..., None].to(x.dtype)).sum(1)

    def fp8_scale(self, context: ForwardContext) -> float | None:
        return None  # the router reads the same input
