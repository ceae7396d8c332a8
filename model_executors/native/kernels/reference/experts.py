"""A mixture of experts, one expert at a time."""

import torch
from torch import Tensor

from model_executors.native.kernels.experts import Nonlinearity, Router, Routes
from model_executors.native.kernels.reference.matmul import project_experts
from model_executors.native.kernels.reference.pointwise import activate, maybe_fp8
from model_executors.native.kernels.weight import Weight


def route(x: Tensor, router: Router, logits: Tensor | None = None) -> Routes:
    logits = router.logits(x) if logits is None else logits
    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    merits = scores if router.selection_bias is None else scores + router.selection_bias
    if router.top_groups < router.groups:
        grouped = merits.unflatten(1, (router.groups, -1))
        ranked = grouped.topk(router.group_scores).values.sum(-1).argsort(dim=1, descending=True, stable=True)
        merits = grouped.masked_fill(ranked.argsort(1)[..., None] >= router.top_groups, -torch.inf).flatten(1)
    experts = merits.argsort(dim=1, descending=True, stable=True)[:, : router.top_k]
    weights = scores.gather(1, experts)
    if router.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return Routes(experts.int().contiguous(), weights * router.scale)


def given_routes(experts: Tensor, weights: Tensor, count: int) -> Routes:
    # The GPU's kernels have room for each token once, and cannot afford to look.
    if not experts.sort().values.diff().all():
        raise ValueError("a token was given one expert twice")
    return Routes(experts.int().contiguous(), weights.float().contiguous())


def experts_up(
    x: Tensor, weight: Weight, routes: Routes, nonlinearity: Nonlinearity, fp8_scale: float | None = None
) -> Tensor:
    y = project_experts(x, weight, routes.experts)
    activation, gated, limit, _ = nonlinearity
    first, second = y.chunk(2, 1) if gated else (y, None)
    if limit is not None:
        first.clamp_(max=limit)
    if activation is not None:
        first = activate(first, activation, False)
    return maybe_fp8(first if second is None else first * nonlinearity.second_factor(second), fp8_scale)


def experts_down(x: Tensor, weight: Weight, routes: Routes) -> Tensor:
    answers = project_experts(x, weight, routes.experts.view(-1, 1)).view(*routes.weights.shape, weight.rows)
    return (answers * routes.weights[..., None]).sum(1).to(weight.dtype)
