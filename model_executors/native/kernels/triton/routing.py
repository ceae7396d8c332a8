"""Chooses each token's experts and, in the same launch, sorts the pairs by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executors.native.kernels.experts import Router, Routes
from model_executors.native.kernels.triton.launch import await_inputs, overlap
from model_executors.native.kernels.triton.matmul import matmul_parts
from model_executors.native.kernels.triton.matvec import matvec

# Each expert's count has a sector of memory to itself, or the atomic additions would queue.
_COUNT_STRIDE = 8
_NEVER = tl.constexpr(-(2**31))


def _sorts(tokens: int, top_k: int, experts: int) -> bool:
    """With few pairs, hardly two share an expert, and each can read its own."""
    return tokens > 1 and 4 * tokens * top_k > experts


def route(x: Tensor, router: Router, logits: Tensor | None = None) -> Routes:
    tokens, count = len(x), router.weight.rows
    experts = x.new_empty(tokens, router.top_k, dtype=torch.int32)
    routes = Routes(experts, torch.empty_like(experts, dtype=torch.float32))
    if _sorts(tokens, router.top_k, count):
        routes = routes._replace(counts=experts.new_zeros(count, _COUNT_STRIDE), pairs=experts.new_empty(count, tokens))
    parts = _logits(x.contiguous(), router) if logits is None else logits[None]
    groups = router.groups if router.top_groups < router.groups else 1
    _choose[(tokens,)](
        parts, router.selection_bias, *routes, len(parts), router.scale,
        TOP_K=router.top_k, SIGMOID=router.scoring == "sigmoid", RENORMALIZE=router.renormalize,
        GROUPS=groups, MEMBERS=count // groups, TOP_GROUPS=router.top_groups, GROUP_SCORES=router.group_scores,
        GROUP_BLOCK=triton.next_power_of_2(groups),
        MEMBER_BLOCK=triton.next_power_of_2(count // groups), COUNT_STRIDE=_COUNT_STRIDE,
        num_warps=1, **overlap(x.device),
    )  # fmt: skip
    return routes


def given_routes(experts: Tensor, weights: Tensor, count: int) -> Routes:
    routes, tokens = Routes(experts.int().contiguous(), weights.float().contiguous()), len(experts)
    if not _sorts(tokens, experts.shape[1], count):
        return routes
    chosen, order = routes.experts.flatten().sort()
    steps = torch.arange(max(count + 1, tokens), dtype=torch.int32, device=experts.device)
    starts = torch.searchsorted(chosen, steps[: count + 1], out_int32=True)
    counts = starts.diff()[:, None].repeat(1, _COUNT_STRIDE)
    places = (starts[:-1, None] + steps[:tokens]).clamp_(max=len(order) - 1)
    return routes._replace(counts=counts, pairs=order.int()[places])


def _logits(x: Tensor, router: Router) -> Tensor:
    """Float32 [parts, tokens, experts], to be summed."""
    weight = router.weight
    if len(x) == 1:
        return matvec(x, weight, torch.float32)[None]
    if weight.dtype == x.dtype:
        return matmul_parts(x, weight)
    return torch.nn.functional.linear(x.float(), weight.values, weight.bias)[None]


@triton.jit(do_not_specialize=["parts"])
def _choose(
    logits_ptr, bias_ptr, experts_ptr, weights_ptr, counts_ptr, pairs_ptr, parts, scale,
    TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_SCORES: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, MEMBER_BLOCK: tl.constexpr, COUNT_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """One warp takes one token."""
    token, tokens = tl.program_id(0), tl.num_programs(0)
    places = tl.arange(0, GROUP_BLOCK * MEMBER_BLOCK)
    experts = places // MEMBER_BLOCK * MEMBERS + places % MEMBER_BLOCK
    real = (places % MEMBER_BLOCK < MEMBERS) & (experts < GROUPS * MEMBERS)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + experts, real, 0.0)
    logits = tl.where(real, 0.0, -float("inf"))
    await_inputs(OVERLAP)
    for part in tl.range(parts, loop_unroll_factor=4):
        logits += tl.load(logits_ptr + (part * tokens + token) * (GROUPS * MEMBERS) + experts, real, 0.0)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merits = tl.where(real, scores + bias, -float("inf"))
    if GROUPS > 1:
        real &= _in_best_groups(merits, TOP_GROUPS, GROUP_SCORES, GROUP_BLOCK, MEMBER_BLOCK)

    # As integers, a warp finds the greatest in one instruction, and even a NaN yields an expert that exists.
    bits = merits.to(tl.int32, bitcast=True)
    keys = tl.where(real, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _NEVER + 1), _NEVER)
    ranks = tl.full(places.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = places == tl.min(tl.where(keys == tl.max(keys), places, GROUP_BLOCK * MEMBER_BLOCK))
        ranks, keys = tl.where(best, rank, ranks), tl.where(best, _NEVER, keys)
    chosen, pairs = ranks < TOP_K, token * TOP_K + ranks
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    tl.store(experts_ptr + pairs, experts, chosen)
    tl.store(weights_ptr + pairs, scores * scale, chosen)
    if counts_ptr is not None:
        # The order in which tokens arrive varies, and changes no result: a pair's product is the same in any tile.
        place = tl.atomic_add(counts_ptr + experts * COUNT_STRIDE, 1, chosen, sem="relaxed")
        tl.store(pairs_ptr + experts * tokens + place, pairs, chosen)


@triton.jit
def _in_best_groups(
    merits, TOP_GROUPS: tl.constexpr, GROUP_SCORES: tl.constexpr, GROUP_BLOCK: tl.constexpr, MEMBER_BLOCK: tl.constexpr
):
    grouped = tl.where(merits == merits, merits, 0.0).reshape(GROUP_BLOCK, MEMBER_BLOCK)
    totals, first = tl.max(grouped, 1, return_indices=True)
    if GROUP_SCORES == 2:
        totals += tl.max(tl.where(tl.arange(0, MEMBER_BLOCK)[None, :] == first[:, None], -float("inf"), grouped), 1)
    groups = tl.arange(0, GROUP_BLOCK)
    ties = (totals[None, :] == totals[:, None]) & (groups[None, :] < groups[:, None])
    kept = tl.sum(((totals[None, :] > totals[:, None]) | ties).to(tl.int32), 1) < TOP_GROUPS
    return kept[:, None].broadcast_to(GROUP_BLOCK, MEMBER_BLOCK).reshape(GROUP_BLOCK * MEMBER_BLOCK)
