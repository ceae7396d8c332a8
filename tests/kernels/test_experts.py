import pytest
import torch

from model_executors.native.kernels import reference
from model_executors.native.kernels.experts import Nonlinearity, Router
from model_executors.native.kernels.weight import dense_weight
from tests.kernels.formats import FORMATS, inputs, on_gpu

SWIGLU = Nonlinearity("silu", gated=True)
CLAMPED = Nonlinearity("quick_gelu", gated=True, limit=0.7, shift=1.0)
RULES = {
    "renormalized": {"top_k": 8},
    "plain": {"top_k": 3, "renormalize": False},
    "deepseek_v2": {"top_k": 6, "renormalize": False, "groups": 3, "top_groups": 2, "group_scores": 1, "scale": 16.0},
    "deepseek_v3": {"top_k": 4, "scoring": "sigmoid", "groups": 6, "top_groups": 2, "scale": 2.5},
}


def assert_sorted(routes):
    for expert, pairs in enumerate([] if routes.pairs is None else routes.pairs):
        own = (routes.experts.flatten() == expert).nonzero()[:, 0]
        assert sorted(pairs[: routes.counts[expert, 0]].tolist()) == own.tolist()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("tokens", [1, 7])
def test_route(bench, triton_kernels, rule, tokens):
    bias = bench.randn(30, spread=0.3).float() if rule == "deepseek_v3" else None
    weight = dense_weight(bench.randn(30, 1100, spread=0.03), bench.randn(30))
    router, x = Router(weight, selection_bias=bias, **RULES[rule]), bench.randn(tokens, 1100)
    actual, expected = triton_kernels.route(x, router), reference.route(x, router)
    assert torch.equal(actual.experts, expected.experts)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=1e-4, atol=1e-6)
    assert_sorted(actual)


@pytest.mark.parametrize("rule", ["renormalized", "deepseek_v3"])
def test_ties_and_nans_choose_distinct_experts_that_exist(bench, triton_kernels, rule):
    router, x = Router(dense_weight(bench.randn(30, 16).float()), **RULES[rule]), bench.randn(3, 16)
    x[0], x[1] = 0, torch.nan
    routes = triton_kernels.route(x, router)
    assert routes.experts[0].tolist() == list(range(router.top_k))
    assert len(set(routes.experts[1].tolist()) & set(range(30))) == router.top_k
    assert_sorted(routes)


@pytest.mark.parametrize("tokens", [1, 40])
def test_given_routes_are_sorted_by_expert(bench, triton_kernels, tokens):
    weights, experts = bench.randn(tokens, 30).float().topk(3)
    routes = triton_kernels.given_routes(experts, weights, 30)
    assert torch.equal(routes.experts.long(), experts) and (routes.pairs is None) == (tokens == 1)
    assert_sorted(routes)


def test_the_reference_routes_as_deepseek_v3_does():
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    config = DeepseekV3Config(hidden_size=16, n_routed_experts=30, num_experts_per_tok=4, n_group=6, topk_group=2)
    module, x = DeepseekV3TopkRouter(config).requires_grad_(False), torch.randn(50, 16)
    module.weight.normal_(0, 0.3)
    module.e_score_correction_bias.uniform_(0, 0.3)
    router = Router(dense_weight(module.weight), selection_bias=module.e_score_correction_bias, **RULES["deepseek_v3"])
    routes = reference.route(x, router)
    weights, experts = sorted(module(x)[-2:], key=lambda tensor: tensor.dtype == torch.int64)
    actual = torch.zeros(50, 30).scatter(1, routes.experts.long(), routes.weights)
    torch.testing.assert_close(actual, torch.zeros(50, 30).scatter(1, experts, weights))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "nonlinearity"),
    [
        ("float", SWIGLU),
        on_gpu("float", CLAMPED),
        ("fp8", SWIGLU),
        ("int8", Nonlinearity("squared_relu")),
        on_gpu("int4", SWIGLU),
        on_gpu("zero32", Nonlinearity("gelu")),
        ("mxfp4", CLAMPED),
    ],
)
@pytest.mark.parametrize("tokens", [1, 9, on_gpu(20), on_gpu(400), on_gpu(1000)])
def test_both_products(bench, triton_kernels, form, nonlinearity, tokens):
    """One expert gets nothing and one gets every token. Rows and columns end inside a tile."""
    rows = 48 * (1 + nonlinearity.gated)
    up = FORMATS[form](bench.randn(5, rows, 144, spread=0.1), bench.randn(5, rows))
    down = FORMATS[form](bench.randn(5, 24, 48, spread=0.1), bench.randn(5, 24))
    leaning = torch.tensor([0, -30, 0, 3, 0]).to(bench.device, bench.dtype)
    x, inner = inputs(bench, tokens, 144), inputs(bench, 3 * tokens, 48)
    routes = triton_kernels.route(x, Router(dense_weight(bench.randn(5, 144, spread=0.05), leaning), top_k=3))
    arguments = x, up, routes, nonlinearity, down.input_scale
    bench.assert_close(triton_kernels.experts_up(*arguments), reference.experts_up(*arguments))
    bench.assert_close(triton_kernels.experts_down(inner, down, routes), reference.experts_down(inner, down, routes))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float", on_gpu("int4")])
@pytest.mark.parametrize(("tokens", "count"), [(2, 16), (3, 3)])
def test_long_rows(bench, triton_kernels, form, tokens, count):
    """Several tokens that are not sorted, and sorted ones whose columns are split among programs."""
    weight = FORMATS[form](bench.randn(count, 32, 1100, spread=0.03), bench.randn(count, 32))
    x, inner = inputs(bench, tokens, 1100), inputs(bench, 2 * tokens, 1100)
    routes = triton_kernels.route(x, Router(dense_weight(bench.randn(count, 1100, spread=0.03)), top_k=2))
    assert (routes.pairs is None) == (count == 16)
    arguments = x, weight, routes, CLAMPED
    bench.assert_close(triton_kernels.experts_up(*arguments), reference.experts_up(*arguments))
    bench.assert_close(
        triton_kernels.experts_down(inner, weight, routes), reference.experts_down(inner, weight, routes)
    )
