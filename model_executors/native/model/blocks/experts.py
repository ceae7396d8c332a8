"""A mixture of experts: a router sends each token through a few of many MLPs."""

from dataclasses import replace

import torch
from torch import Tensor

from model_executors.native.kernels.batch import Projection
from model_executors.native.kernels.experts import Nonlinearity, Router, Routes
from model_executors.native.kernels.inputs import Cast
from model_executors.native.kernels.weight import dense_weight
from model_executors.native.model.blocks.mlp import Mlp
from model_executors.native.model.context import ForwardContext
from model_executors.native.model.linear import Linear
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec import feed_forward as specs


def by_expert(context: ForwardContext, routes: Routes, count: int, *maps: Linear) -> ForwardContext:
    """The context for the products of `count` experts, whose adapters go by pairs."""
    if (lora := context.lora) is None or not any(lora.targets("decoder", linear.projection) for linear in maps):
        return context
    return replace(context, lora=lora.by_expert(routes.experts, count))


class Experts:
    def __init__(self, spec: specs.Experts, parameters: BlockParameters) -> None:
        self._layer, self._count = parameters.layer, spec.num_experts
        router = [parameters.tensor(f"router.{name}") for name in ("weight", "bias")[: 1 + spec.router_bias]]
        # A router that was trained in the model's type loses nothing in it, and can then use the tensor cores.
        narrow = [tensor.to(parameters.stack.reader.dtype) for tensor in router]
        exact = all(torch.equal(ours.float(), stored) for ours, stored in zip(narrow, router, strict=True))
        self._router = Router(
            dense_weight(*(narrow if exact else router)),
            spec.top_k,
            spec.scoring,
            spec.renormalize,
            spec.scale,
            parameters.tensor("router.selection_bias") if spec.selection_bias else None,
            spec.groups,
            spec.top_groups,
            spec.group_scores,
        )
        self._nonlinearity = Nonlinearity(spec.activation, spec.gated, spec.limit, spec.shift)
        self._gate_up_proj = parameters.linear("experts_gate_up_proj", *spec.inputs)
        self._down_proj = parameters.linear("experts_down_proj", "down_proj")
        latent: tuple[Projection, ...] = ("latent_in_proj", "latent_out_proj") if spec.latent_size else ()
        self._latent = [parameters.linear(name, name) for name in latent]
        shared = spec.shared_expert
        self._shared_expert = Mlp(shared, parameters.within("shared_expert", shared)) if shared else None
        self._shared_gate = parameters.tensor("shared_gate.weight") if spec.shared_gate else None

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        routed = self._routed(x, self._route(x, context), context)
        if self._shared_expert is None:
            return routed
        shared = self._shared_expert(x, context)
        if self._shared_gate is None:
            return routed.add_(shared)
        gate = x @ self._shared_gate.T
        if context.lora is not None and context.lora.targets("decoder", "shared_gate"):
            context.lora.add("decoder", self._layer, "shared_gate", x, gate, None)
        return routed.addcmul_(shared, gate.sigmoid_())

    def input_cast(self, context: ForwardContext) -> Cast:
        return None  # the router reads the same input

    def _route(self, x: Tensor, context: ForwardContext) -> Routes:
        if context.lora is None or not context.lora.targets("decoder", "router"):
            return context.kernels.route(x, self._router)
        logits = self._router.logits(x)
        context.lora.add("decoder", self._layer, "router", x, logits, self._router.weight.bias)
        return context.kernels.route(x, self._router, logits)

    def _routed(self, x: Tensor, routes: Routes, context: ForwardContext) -> Tensor:
        if not self._latent:
            return self._through_experts(x, routes, context)
        in_proj, out_proj = self._latent
        return out_proj(self._through_experts(in_proj(x, context), routes, context), context)

    def _through_experts(self, x: Tensor, routes: Routes, context: ForwardContext) -> Tensor:
        context = by_expert(context, routes, self._count, self._gate_up_proj, self._down_proj)
        inner = self._gate_up_proj.into_experts(
            x, routes, self._nonlinearity, self._down_proj.fp8_scale(context), context
        )
        return self._down_proj.out_of_experts(inner, routes, context)


class NormedExperts(Experts):
    def __init__(self, spec: specs.NormedExperts, parameters: BlockParameters) -> None:
        super().__init__(spec, parameters)
        self._norms = {name: parameters.norm(f"{name}_norm") for name in spec.norms}
        self._gains = parameters.tensor("router.gains")

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        def norm(name: str, values: Tensor) -> Tensor:
            return context.kernels.add_norm(values, None, self._norms[name])[0]

        assert self._shared_expert
        routes = self._route(norm("router", x), context)
        routes.weights.mul_(self._gains[routes.experts])
        routed = norm("routed_output", context.group.sum(self._routed(norm("routed", x), routes, context)))
        shared = norm("shared_output", context.group.sum(self._shared_expert(norm("shared", x), context)))
        # The norms need whole sums, so every rank has the result, and one alone passes it on.
        return routed.add_(shared) if context.group.leads else routed.zero_()
