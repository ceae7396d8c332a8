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
class Step:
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

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        y = step.kernels.project(self._input(x, step), self.weight)
        if step.lora is not None and self._adapted(step):
            step.lora.add(self.stack, self.layer, self.projection, x, y, self.weight.bias)
        return y

    def activated(self, x: Tensor, activation: Activation, gated: bool, fp8_scale: float | None, step: Step) -> Tensor:
        if self._adapted(step):
            return step.kernels.activate(self(x, step), activation, gated, fp8_scale)
        return step.kernels.project_activated(self._input(x, step), self.weight, activation, gated, fp8_scale)

    def through_experts(self, x: Tensor, experts: Tensor, step: Step) -> Tensor:
        return step.kernels.project_experts(self._input(x, step), self.weight, experts)

    def fp8_scale(self, step: Step) -> float | None:
        """The scale with which the kernel before may cast this input. Adapters need it uncast."""
        return None if self._adapted(step) else self.weight.input_scale

    def _adapted(self, step: Step) -> bool:
        return step.lora is not None and step.lora.targets(self.stack, self.projection)

    def _input(self, x: Tensor, step: Step) -> Tensor:
        if step.observer is not None:
            step.observer(self, x)
        return functional.pad(x, (self.margin, 0)) if self.margin else x


class Block(Protocol):
    def __call__(self, x: Tensor, step: Step) -> Tensor: ...

    def fp8_scale(self, step: Step) -> float | None: ...


@dataclass(frozen=True, slots=True)
class SelfAttention:
    qkv: Linear
    dense: Linear
    heads: Heads
    kv_scale: float

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        qkv, fp8_scale = self.qkv(x, step), self.dense.fp8_scale(step)
        if self.qkv.stack == "encoder":
            return self.dense(step.attention.bidirectional(qkv, self.heads, fp8_scale), step)
        pages = Pages(step.cache.layers[self.qkv.layer], self.kv_scale)
        return self.dense(step.attention.causal(qkv, self.heads, pages, fp8_scale), step)

    def fp8_scale(self, step: Step) -> float | None:
        return self.qkv.fp8_scale(step)


@dataclass(frozen=True, slots=True)
class CrossAttention:
    q: Linear
    kv: Linear
    dense: Linear
    heads: Heads
    kv_scale: float

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        attended = step.attention.cross(self.q(x, step), self.heads, self._pages(step), self.dense.fp8_scale(step))
        return self.dense(attended, step)

    def fp8_scale(self, step: Step) -> float | None:
        return self.q.fp8_scale(step)

    def store(self, source: Tensor, step: Step) -> None:
        step.attention.store_source(self.kv(source, step), self.heads, self._pages(step))

    def _pages(self, step: Step) -> Pages:
        return Pages(step.cache.layers[self.q.layer], self.kv_scale)


@dataclass(frozen=True, slots=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Activation
    gated: bool

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.down(self.up.activated(x, self.activation, self.gated, self.down.fp8_scale(step), step), step)

    def fp8_scale(self, step: Step) -> float | None:
        return self.up.fp8_scale(step)


@dataclass(frozen=True, slots=True)
class Experts:
    router: Tensor  # float32
    up: Linear
    down: Linear
    activation: Activation
    gated: bool
    moe: MoeSpec

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        logits = x.float() @ self.router.T
        if self.moe.renormalize:
            chosen, experts = logits.topk(self.moe.top_k)
            shares = chosen.softmax(-1)
        else:
            shares, experts = logits.softmax(-1).topk(self.moe.top_k)
        inner = self.up.through_experts(x, experts, step)
        inner = step.kernels.activate(inner, self.activation, self.gated, self.down.weight.input_scale)
        answers = self.down.through_experts(inner, experts.view(-1, 1), step)
        return (answers.view(*shares.shape, -1) * shares[..., None].to(x.dtype)).sum(1)

    def fp8_scale(self, step: Step) -> float | None:
        return None  # the router reads the same input
