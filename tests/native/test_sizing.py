"""How much memory the cache gets, and the limits that follow from it."""

import functools

import pytest

from model_executors.native.cache.budget import GIB, DeviceMemory, cache_bytes
from service_core.errors import ResourceExhausted
from service_core.hardware.memory import Memory
from service_core.options.load import LoadOptions
from tests.native.driving import convert

# Llama 3.1 8B in bf16, with a step's working memory.
NEEDED = int(19.7 * GIB)
TOKEN_BYTES = 2**17
CONTEXT = GIB // 2


def card(gib, others=0):
    total = int(gib * GIB)
    return DeviceMemory(total, NEEDED, total - NEEDED - CONTEXT - others)


@pytest.mark.parametrize("gib, tokens", [(22.2, 16_000), (39.5, 140_000)])
def test_a_card_too_small_for_two_models_goes_to_the_one(gib, tokens):
    assert card(gib).free >= cache_bytes(card(gib), LoadOptions()) > tokens * TOKEN_BYTES


@pytest.mark.parametrize("gib", [64, 79.2, 139])
def test_a_larger_card_keeps_room_for_a_swap_to_get_the_same_cache(gib):
    first = cache_bytes(card(gib), LoadOptions())
    assert first + NEEDED >= 0.449 * gib * GIB
    assert cache_bytes(card(gib, others=NEEDED + CONTEXT + first), LoadOptions()) == first


@pytest.fixture(scope="module")
def start(source, tmp_path_factory):
    opener = functools.cache(lambda family: convert(source(family), tmp_path_factory.mktemp("artifact")))
    return lambda family, **load: opener(family)(device="cpu", max_batch_size=2, max_num_tokens=16, **load)


@pytest.fixture
def memory(monkeypatch):
    return lambda *sizes: monkeypatch.setattr("model_executors.native.cache.budget.host_memory", lambda: Memory(*sizes))


def tokens_held(executor):
    return executor.stats().total_pages * executor.stats().page_size


def test_a_cache_that_other_processes_made_smaller_says_so(start, memory):
    memory(8 * GIB, 7 * GIB)
    alone = start("llama", kv_cache_tokens=4096)
    assert (tokens_held(alone), alone.capabilities.crowded, alone.capabilities.unapplied_options) == (4096, False, {})
    memory(8 * GIB, 2**20)
    beside = start("llama", kv_cache_tokens=4096)
    assert tokens_held(beside) < 4096 and beside.capabilities.crowded
    assert f"only {tokens_held(beside)} tokens" in beside.capabilities.unapplied_options["kv_cache_tokens"]
    assert start("llama").capabilities.crowded
    memory(8 * GIB, 1000)
    with pytest.raises(ResourceExhausted, match="No room is left"):
        start("llama")


def test_the_cache_stays_within_a_containers_memory(start, memory):
    memory(2**22, 2**22)
    executor = start("llama")
    token_bytes = 2 * 2 * 2 * 16 * 4
    assert 0 < tokens_held(executor) * token_bytes < 2**22
    assert not executor.capabilities.crowded


# Gemma 2 has one layer of each kind, and its window takes two pages of its layer's 64 tokens.
@pytest.mark.parametrize("family, longest", [("llama", 64), ("gemma2", 96), ("mistral", 512)])
def test_kv_cache_tokens_counts_tokens_in_every_layer_and_windows_go_further(start, family, longest):
    executor = start(family, kv_cache_tokens=64)
    assert (tokens_held(executor), executor.capabilities.limits.max_seq_len) == (64, longest)
