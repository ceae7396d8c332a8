"""A mixture of experts: a router sends each token through a few of many MLPs."""

import torch
from torch import Tensor

from model_executors.native.kernels.experts import Nonlinearity, Router
from model_executors.native.kernels.weight import dense_weight
from model_executors.native.model.blocks.mlp import Mlp
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec import feed_forward as specs


class Experts:
    def __init__(self, spec: specs.Experts, parameters: BlockParameters) -> None:
        router = parameters.tensor("router.weight")
        # A router that was trained in the model's type loses nothing in it, and can then use the tensor cores.
        narrow = router.to(parameters.stack.reader.dtype)
        weight = dense_weight(narrow if torch.equal(narrow.float(), router) else router)
        self._router = Router(
            weight,
            spec.top_k,
            spec.scoring,
            spec.renormalize,
            spec.scale,
            parameters.tensor("router.selection_bias") if spec.selection_bias else None,
            spec.groups,
            spec.top_groups,
            spec.group_scores,
        )
        self._nonlinearity = Nonlinearity(spec.activation, spec.gated)
        self._gate_up_proj = parameters.linear("gate_up_proj", *spec.inputs)
        self._down_proj = parameters.linear("down_proj", "down_proj")
        shared = spec.shared_expert
        self._shared_expert = Mlp(shared, parameters.within("shared_expert", shared)) if shared else None
        self._shared_gate = parameters.tensor("shared_gate.weight") if spec.shared_gate else None

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        routes, fp8_scale = context.kernels.route(x, self._router), self._down_proj.fp8_scale(context)
        inner = self._gate_up_proj.into_experts(x, routes, self._nonlinearity, fp8_scale, context)
        routed = self._down_proj.out_of_experts(inner, routes, context)
        if self._shared_expert is None:
            return routed
        shared = self._shared_expert(x, context)
        if self._shared_gate is None:
            return routed.add_(shared)
        return routed.addcmul_(shared, (x @ self._shared_gate.T).sigmoid_())

    def fp8_scale(self, context: ForwardContext) -> float | None:
        return None  # the router reads the same input
