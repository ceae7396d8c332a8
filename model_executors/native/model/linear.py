"""Matrices that read the same input, run as one product, with each token's LoRA adapter added."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from model_executors.native.kernels.batch import Projection
from model_executors.native.kernels.experts import Nonlinearity, Routes
from model_executors.native.kernels.inputs import Cast, static_scale
from model_executors.native.kernels.weight import Weight
from model_executors.native.model.context import ForwardContext
from model_formats.spec.feed_forward import Activation
from model_formats.spec.stack import Stack


@dataclass(frozen=True, slots=True)
class Linear:
    # One, unless the matrices differ in their format.
    weights: tuple[Weight, ...]
    # The biases of all weights, side by side.
    bias: Tensor | None
    stack: Stack
    layer: int
    projection: Projection
    matrices: tuple[str, ...]  # by their names in the checkpoint
    # Columns before this rank's inputs that the weight has too, since a group of int4 values cannot be cut.
    margin: int = 0

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        padded = self._input(x, context)
        y = _side_by_side([context.kernels.project(padded, weight) for weight in self.weights])
        if context.lora is not None and self._adapted(context):
            context.lora.add(self.stack, self.layer, self.projection, x, y, self.bias)
        return y

    def activated(self, x: Tensor, activation: Activation, gated: bool, cast: Cast, context: ForwardContext) -> Tensor:
        if not self._fusible(context):
            return context.kernels.activate(self(x, context), activation, gated, cast)
        return context.kernels.project_activated(self._input(x, context), self.weights[0], activation, gated, cast)

    def into_experts(
        self, x: Tensor, routes: Routes, nonlinearity: Nonlinearity, fp8_scale: float | None, context: ForwardContext
    ) -> Tensor:
        kernels, padded = context.kernels, self._input(x, context)
        if self._fusible(context):
            return kernels.experts_up(padded, self.weights[0], routes, nonlinearity, fp8_scale)
        y = _side_by_side([kernels.experts_up(padded, weight, routes, Nonlinearity()) for weight in self.weights])
        if context.lora is not None and self._adapted(context):
            context.lora.add(self.stack, self.layer, self.projection, x, y, None)
        if nonlinearity.activation is None:
            return y
        return kernels.activate(nonlinearity.limited(y), nonlinearity.activation, nonlinearity.gated, fp8_scale)

    def out_of_experts(self, x: Tensor, routes: Routes, context: ForwardContext) -> Tensor:
        y = context.kernels.experts_down(self._input(x, context), self.weights[0], routes)
        if context.lora is not None and self._adapted(context):
            deltas = y.new_zeros(*routes.weights.shape, y.shape[1])
            context.lora.add(self.stack, self.layer, self.projection, x, deltas.flatten(0, 1), None)
            y[:, None].baddbmm_(routes.weights[:, None].to(y.dtype), deltas)
        return y

    def input_cast(self, context: ForwardContext) -> Cast:
        """How the kernel before may round this input."""
        return self.weights[0].input_cast if self._fusible(context) else None

    def shared_input_cast(self, other: "Linear", context: ForwardContext) -> Cast:
        """For an input that `other` reads too."""
        cast = self.input_cast(context)
        return cast if cast == other.input_cast(context) else None

    def fp8_scale(self, context: ForwardContext) -> float | None:
        """`input_cast`, for a kernel that can only apply a static scale."""
        return static_scale(self.input_cast(context))

    def _fusible(self, context: ForwardContext) -> bool:
        """Whether one product alone reads the input and makes the output."""
        return len(self.weights) == 1 and not self._adapted(context)

    def _adapted(self, context: ForwardContext) -> bool:
        return context.lora is not None and context.lora.targets(self.stack, self.projection)

    def _input(self, x: Tensor, context: ForwardContext) -> Tensor:
        if context.observer is not None:
            context.observer(self.stack, self.matrices, x)
        return functional.pad(x, (self.margin, 0)) if self.margin else x


def _side_by_side(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
