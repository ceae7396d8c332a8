"""Our grouped products, in place of a module of experts. The model's own router has chosen."""

from torch import Tensor

from model_executors.native.kernels.experts import Nonlinearity
from model_executors.native.model.blocks.experts import by_expert
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.hf_modules.linear import joined_linear
from model_executors.native.model.hf_modules.operator import Inserted
from model_executors.native.model.parameters import BlockParameters
from model_formats.hf_modules.experts import ExpertsForm
from model_formats.spec.hf_modules import Projection


class GroupedExperts(Inserted):
    def __init__(self, form: ExpertsForm, projections: list[Projection], parameters: BlockParameters) -> None:
        super().__init__(parameters.stack.reader.dtype)
        self._count = projections[0].experts or 1
        self._gate_up_proj = joined_linear(projections[:-1], parameters)
        self._down_proj = joined_linear(projections[-1:], parameters)
        # The kernel applies the usual activation itself, and the module's own code any other.
        self._fused = type(form.plain_activation).__name__ in ("SiLU", "SiLUActivation")
        self._form = form

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if self._form.repeats:
            shares = weights.new_zeros(len(weights), self._count).scatter_add(1, experts, weights)
            experts = shares.abs().topk(min(experts.shape[1], self._count)).indices
            weights = shares.gather(1, experts)
        return self.run([x.reshape(-1, x.shape[-1]).to(self.dtype), experts, weights], x.shape[-1]).view(x.shape)

    def compute(self, inputs: list[Tensor], context: ForwardContext, earlier_calls: int) -> Tensor:
        x, experts, weights = inputs
        routes = context.kernels.given_routes(experts, weights, self._count)
        context = by_expert(context, routes, self._count, self._gate_up_proj, self._down_proj)
        nonlinearity = Nonlinearity("silu", gated=True) if self._fused else Nonlinearity()
        inner = self._gate_up_proj.into_experts(x, routes, nonlinearity, None, context)
        inner = inner if self._fused else self._form.activate(inner).to(self.dtype).contiguous()
        return context.group.sum(self._down_proj.out_of_experts(inner, routes, context))
