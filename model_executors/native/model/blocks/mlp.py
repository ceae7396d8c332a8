"""A dense feed-forward block, with or without a gate."""

from torch import Tensor

from model_executors.native.kernels.inputs import Cast
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec import feed_forward as specs


class Mlp:
    def __init__(self, spec: specs.Mlp, parameters: BlockParameters) -> None:
        self._activation, self._gated = spec.activation, spec.gated
        self._gate_up_proj = parameters.linear("gate_up_proj", *spec.inputs)
        self._down_proj = parameters.linear("down_proj", "down_proj")

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        cast = self._down_proj.input_cast(context)
        inner = self._gate_up_proj.activated(x, self._activation, self._gated, cast, context)
        return self._down_proj(inner, context)

    def input_cast(self, context: ForwardContext) -> Cast:
        return self._gate_up_proj.input_cast(context)
