"""Recurrences against their formulas, token by token."""

import pytest
import torch
from torch.nn import functional

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.cache.layout import lay_out
from model_executors.native.cache.needs import CacheNeed, StateNeed, earlier_tokens
from model_executors.native.kernels import reference
from model_executors.native.kernels.protocol import Norm
from model_executors.native.kernels.recurrence import NO_DRAFT, Recurrence
from tests.support.batches import make_batch

# Each step's decodes, runs, and the first draft of some rows. A row's short chunk lies among the decodes.
STEPS = [
    ([(2, 0), (2, 1)], [(1, 0, 5)], {}),
    ([(1, 5), (1, 6)], [(2, 2, 21)], {1: 6, 2: 19}),
    ([(1, 6), (2, 19)], [], {}),
]
LONG_STEPS = [([], [(1, 0, 700), (2, 0, 130)], {}), ([(2, 130)], [(1, 700, 1000)], {}), ([(1, 1000), (2, 131)], [], {})]


def make_layer(bench, delta, heads, groups, key_size, value_size):
    channels = heads * value_size + 2 * groups * key_size
    rate, dt_bias, skip = torch.randn(3, heads, device=bench.device)
    bias = None if delta else bench.randn(channels)
    taps = bench.randn(4, channels, spread=0.5)
    return Recurrence(
        heads, groups, key_size, value_size, taps, bias, -(rate - 2).exp(), dt_bias, None if delta else skip
    )


def by_formula(vqk, gates, layer):
    padded = functional.pad(vqk.float().T, (len(layer.taps) - 1, 0))
    mixed = (padded.unfold(1, len(layer.taps), 1) * layer.taps.T[:, None]).sum(-1).T
    mixed = functional.silu(mixed if layer.conv_bias is None else mixed + layer.conv_bias)
    values, keys = mixed[:, : layer.values], mixed[:, layer.values :].unflatten(1, (2 * layer.groups, -1))
    if layer.skip is None:
        keys = keys / (keys.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    values, keys = values.to(vqk.dtype).float(), keys.to(vqk.dtype).float()
    state, out = values.new_zeros(layer.heads, layer.value_size, layer.key_size), []
    for v, qk, gate in zip(
        values.unflatten(1, (layer.heads, -1, 1)), keys, gates.float()[..., None, None], strict=True
    ):
        q, k = qk.repeat_interleave(layer.heads // layer.groups, 0)[..., None].chunk(2)
        dt = functional.softplus(gate[: layer.heads] + layer.dt_bias[:, None, None])
        state = state * (dt * layer.rate[:, None, None]).exp()
        if layer.skip is None:
            state = state + gate[layer.heads :].sigmoid() * (v - state @ k) @ k.mT
            out.append(state @ q / layer.key_size**0.5)
        else:
            state = state + dt * v @ k.mT
            out.append(state @ q + layer.skip[:, None, None] * v)
    return torch.stack(out).flatten(1).to(vqk.dtype)


def check(bench, kernels, layer, steps, spread=1.0):
    length = 1 + max(place[-1] for decodes, runs, _ in steps for place in decodes + runs)
    # With a small spread, a sequence's keys are nearly alike, which is the hardest case for the delta rule's chunks.
    vqk = bench.randn(3, 1, layer.taps.shape[1]) + bench.randn(3, length, layer.taps.shape[1], spread=spread)
    gates = bench.randn(3, length, 2 * layer.heads) + 1
    expected = torch.stack([by_formula(*own, layer) for own in zip(vqk, gates, strict=True)])
    needs = [StateNeed(layer.state_vectors, layer.key_size) for _ in range(2)]
    layout = lay_out([CacheNeed(earlier_tokens(), 3, layer.key_size, torch.float32)], 4, needs)
    cache = KvCache.reserved(layout, 3, 4, 0, torch.device(bench.device))
    cache.memory.fill_(255)
    states = cache.states(needs[1])
    for decodes, runs, drafts in steps:
        states.table[:, 0] = torch.tensor([drafts.get(row, NO_DRAFT) for row in range(4)])
        batch = make_batch(cache, decodes, runs, padding=1)
        real, places = batch.rows > 0, (batch.rows - 1, batch.positions)
        out = kernels.recurrence(batch).scan(vqk[places], gates[places], layer, states)
        bench.assert_close(out[real], expected[places][real])
        assert not out[~real].any()


@pytest.mark.parametrize("delta", [pytest.param(False, marks=pytest.mark.slow), True], ids=["mamba2", "delta"])
def test_scans_follow_the_formulas_and_leave_drafts_out_of_the_state(bench, triton_kernels, delta):
    layer = make_layer(bench, delta, heads=2, groups=1 + delta, key_size=12, value_size=20)
    for kernels in (reference, triton_kernels):
        check(bench, kernels, layer, STEPS)


@pytest.mark.parametrize(
    ("delta", "sizes"), [(True, (4, 2, 128, 128)), (False, (4, 1, 128, 64))], ids=["qwen3.5", "granite4"]
)
def test_published_head_sizes_over_long_runs_of_similar_tokens(bench, triton_kernels, delta, sizes):
    if bench.device == "cpu":
        pytest.skip("too slow for the interpreter")
    check(bench, triton_kernels, make_layer(bench, delta, *sizes), LONG_STEPS, spread=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize("delta", [False, True], ids=["mamba2", "delta"])
def test_the_longer_chunks_of_bfloat16(interpreted_bfloat16, triton_kernels, monkeypatch, delta, hopper):
    monkeypatch.setattr("model_executors.native.kernels.triton.recurrence.is_hopper", lambda device: hopper)
    steps = [([], [(1, 0, 134)], {1: 126}), ([], [(1, 126, 140)], {}), ([(1, 140)], [], {})]
    layer = make_layer(interpreted_bfloat16, delta, heads=2, groups=1, key_size=32, value_size=24)
    check(interpreted_bfloat16, triton_kernels, layer, steps, spread=0.1)


@pytest.mark.parametrize(
    ("size", "gate_first", "fp8_scale"), [(24, False, None), (2400, True, None), (120, True, 0.02)]
)
def test_gated_norm(bench, triton_kernels, size, gate_first, fp8_scale):
    y, z = bench.randn(2, 2400), bench.randn(2, 2410)[:, :2400]
    arguments = y, z, Norm(bench.randn(2400), None, 1e-5, False), size, gate_first, fp8_scale
    bench.assert_close(triton_kernels.gated_norm(*arguments), reference.gated_norm(*arguments))
