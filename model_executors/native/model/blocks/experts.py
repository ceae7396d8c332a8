"""A mixture of experts: a router sends each token through a few of many MLPs."""

from torch import Tensor

from model_executors.native.model.context import ForwardContext
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec import feed_forward as specs


class Experts:
    def __init__(self, spec: specs.Experts, parameters: BlockParameters) -> None:
        self._spec = spec
        self._router = parameters.tensor("router.weight")
        self._gate_up_proj = parameters.linear("gate_up_proj", *spec.inputs)
        self._down_proj = parameters.linear("down_proj", "down_proj")

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        spec, logits = self._spec, x.float() @ self._router.T
        if spec.renormalize:
            chosen, experts = logits.topk(spec.top_k)
            shares = chosen.softmax(-1)
        else:
            shares, experts = logits.softmax(-1).topk(spec.top_k)
        inner = self._gate_up_proj.through_experts(x, experts, context)
        inner = context.kernels.activate(inner, spec.activation, spec.gated, self._down_proj.fp8_scale(context))
        answers = self._down_proj.through_experts(inner, experts.view(-1, 1), context)
        return (answers.view(*shares.shape, -1) * shares[..., None].to(x.dtype)).sum(1)

    def fp8_scale(self, context: ForwardContext) -> float | None:
        return None  # the router reads the same input
