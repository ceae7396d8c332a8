"""Prefixes that come back from host memory give what computing them gives."""

import random

import pytest
import torch

from model_executors.native.cache import host_cache
from model_executors.native.cache.host_cache import HostCache
from model_executors.native.prefixes import forget_prefixes, offload_prefixes
from model_executors.native.scheduling.step import Transfer, Transfers
from model_executors.protocol import Decoding, Request
from service_core.errors import ResourceExhausted
from tests.native.cache_audit import audit, audit_pool
from tests.native.driving import Driver, convert
from tests.native.oracle import random_prompts
from tests.speculation import support as speculation
from tests.speculation.heads import with_mtp_layer

HOST = {"kv_host_bytes": 1 << 23}
PROMPTS = random_prompts([65, 66, 67, 68, 69], seed=24)


def ask(driver, prompt, **decoding):
    """The answer, and how many tokens were found in the cache."""
    before, decoding = driver.executor.stats().cached_tokens, Decoding(max_tokens=8, logprobs=0, **decoding)
    (answer,) = driver.run(Request(id=len(driver.answers), prompt=prompt, decoding=decoding))
    audit(driver.executor._scheduler)
    return answer, driver.executor.stats().cached_tokens - before


def on_all_prefixes(executor, action):
    with executor._rank.active():
        action(executor._cache, executor._rank)
        executor._runner._cache.memory.zero_()
        if drafter := executor._rank.drafter:
            drafter._cache.memory.zero_()


@pytest.mark.parametrize(
    "family, cached", [("llama", 64), pytest.param("qwen3.5", 48, marks=pytest.mark.slow)], ids=["pages", "states"]
)
def test_evicted_prefixes_come_back_until_they_are_forgotten(source, oracle, device, tmp_path, family, cached):
    driver = Driver(convert(source(family), tmp_path)(device=device, overlap=True, kv_cache_tokens=96, **HOST))
    computed, *_ = (ask(driver, prompt)[0] for prompt in PROMPTS)
    assert computed.tokens[0] == oracle(family).tokens(PROMPTS[0], 8, eos_token_id=[10**6])
    for action, expected in [(None, cached), (offload_prefixes, cached), (forget_prefixes, 0)]:
        before = driver.executor.stats().restored_pages
        if action:
            on_all_prefixes(driver.executor, action)
        answer, found = ask(driver, PROMPTS[0])
        assert (answer.tokens, found) == (computed.tokens, expected)
        assert answer.logprobs[0] == pytest.approx(computed.logprobs[0], abs=1e-4)
        assert (driver.executor.stats().restored_pages > before) == bool(expected)
    assert ask(driver, PROMPTS[1])[1] == 0
    on_all_prefixes(driver.executor, offload_prefixes)
    assert ask(driver, PROMPTS[1], cache_salt="another")[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3.5"], ids=["model", "mtp"])
def test_a_drafters_pages_come_back_too(source, device, tmp_path, family):
    folder = with_mtp_layer(family, source(family), tmp_path) if family == "qwen3.5" else source(family)
    start = speculation.convert(folder, "mtp" if family == "qwen3.5" else folder, tmp_path / "artifact")
    driver = start(device=device, kv_cache_tokens=256, **HOST)
    drafter, proposals = driver.executor._rank.drafter, []
    propose = drafter.propose
    drafter.propose = lambda *arguments: proposals.append(drafts := propose(*arguments)) or drafts

    def run():
        proposals.clear()
        answer, cached = ask(driver, PROMPTS[4])
        return answer.tokens, [drafts.tolist() for drafts in proposals if drafts.numel()], cached

    run()
    on_device = run()
    on_all_prefixes(driver.executor, offload_prefixes)
    assert run() == on_device and all(on_device)
    assert drafter.pages.pool.restored_blocks > 0
    audit_pool(drafter.pages.pool, {})
    on_all_prefixes(driver.executor, forget_prefixes)
    assert drafter.pages.pool.used_blocks == drafter.pages.pool.host.used_blocks == 0


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_through_the_service(client, serve, oracle, ranks):
    artifact = serve("llama").artifact.reference
    # The load check, which runs if any test has verified these weights, would leave pages of its own.
    load = {"device": "cpu", "ranks": ranks, "overlap": True, "kv_cache_tokens": 96, "load_check": False}
    client.load("tiered", artifact, **load, **HOST)
    try:
        results = [
            client.generate("tiered", prompt, max_tokens=4, temperature=0, ignore_eos=True)
            for prompt in PROMPTS[:3] * 2
        ]
        model = client.get_model("tiered")
    finally:
        client.unload("tiered")
    assert [result.summary.cached_tokens for result in results] == [0, 0, 0, 64, 64, 64]
    for prompt, result in zip(PROMPTS, results[3:], strict=False):
        assert result.token_ids == oracle("llama").tokens(prompt, 4, eos_token_id=[10**6])
    assert model.stats.host_pages > model.stats.used_host_pages == model.stats.offloaded_pages == 12
    assert model.stats.restored_pages > 8
    assert not model.unapplied_options


def test_a_tier_that_cannot_be_had_is_named(source, tmp_path):
    start = convert(source("llama"), tmp_path)
    for load in ({"kv_host_bytes": 100}, {"prefix_reuse": False, **HOST}):
        executor = start(device="cpu", **load)
        assert (list(executor.capabilities.unapplied_options), executor.stats().host_pages) == (["kv_host_bytes"], 0)
    with pytest.raises(ResourceExhausted, match="kv_host_bytes"):
        start(device="cpu", kv_host_bytes=1 << 50)


@torch.inference_mode()
def test_transfers_keep_their_order_beside_a_busy_stream(device, monkeypatch):
    """On a GPU, the main stream lags far behind the host, and overwrites blocks as soon as it may."""
    monkeypatch.setattr(host_cache, "_PIECE_BYTES", 5 * 8 * 512 * 8)
    monkeypatch.setattr(host_cache, "_SLAB_BYTES", 7 * 8 * 512 * 8)
    rng, memory = random.Random(0), torch.zeros(8, 41, 512, dtype=torch.int64, device=device)
    cache, expected, nothing = HostCache(memory, 30), [], ([], [])
    for number in range(0, 60, 6):
        blocks, targets, places = (rng.sample(range(1, top), 20) for top in (41, 41, 31))
        if device == "cuda":
            torch.cuda._sleep(20_000_000)
        written = memory.random_()[:, blocks]
        evict = Transfer(number + 1, blocks, places), Transfer(number + 2, *nothing), Transfer(number + 3, *nothing)
        with cache.around(Transfers(*evict, number + 1)):
            memory.zero_()
        restore = Transfer(number + 4, *nothing), Transfer(number + 5, targets, places), Transfer(number + 6, *nothing)
        with cache.around(Transfers(*restore, number + 5)):
            memory.fill_(1)
        expected.append((written, memory[:, targets]))
    assert all(torch.equal(*pair) for pair in expected)
    assert cache.tier.finished() == 59
    assert device == "cpu" or all(slab.is_pinned() for slab in cache._slabs)
