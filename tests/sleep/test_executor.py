"""A native executor gives after a sleep what transformers gives, whatever its cache and its slots held before."""

import contextlib
import gc

import psutil
import pytest
import torch

from model_executors.commands import Sleep, Wake
from model_formats.checkpoint.spec_file import read_spec
from tests.native.oracle import random_prompts
from tests.native.test_random_mixes import random_loras
from tests.speculation.support import convert, generate

PROMPTS = random_prompts([1, 13, 40], seed=24)
slow, gpu = pytest.mark.slow, pytest.mark.gpu


@pytest.fixture
def start(source, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(family, load, drafts=False, **build):
            opener = convert(source(family), source(family) if drafts else None, tmp_path, **build)
            driver = opener(allow_sleep=True, **load)
            stack.callback(driver.executor.close)
            return driver

        yield start


def nap(driver):
    for command in (Sleep(), Wake()):
        assert driver.executor.perform(command).failure is None
        # The worker goes on polling a sleeper.
        assert driver.executor.poll(0) == []
        assert driver.executor.stats().running == 0


@pytest.mark.parametrize(
    ("family", "drafts"),
    [("llama", False), pytest.param("llama", True, marks=slow), pytest.param("qwen3.5", False, marks=slow)],
)
def test_prefixes_are_dropped_and_answers_stay(start, oracle, device, family, drafts):
    driver = start(family, {"device": device}, drafts)
    expected = [oracle(family).tokens(prompt, 8, eos_token_id=[10**6], repetition_penalty=1.2) for prompt in PROMPTS]
    reused = []
    for sleeps in (False, False, True, False):
        if sleeps:
            nap(driver)
        before = driver.executor.stats().cached_tokens
        tokens, drafted, accepted = generate(driver, PROMPTS, 8, repetition_penalty=1.2)
        assert tokens == expected
        assert (accepted > drafted / 2) == drafts
        reused.append(driver.executor.stats().cached_tokens > before)
    assert reused == [False, True, False, True]


@slow
def test_prefixes_come_back_from_the_host_tier(start, oracle, device):
    driver = start("llama", {"device": device, "kv_host_bytes": 1 << 26})
    # --asleep-bytes bounds this figure. The weights take 400 kB, and a GPU keeps a few buffers more.
    assert 1 << 26 < driver.executor.capabilities.footprint.host < 1 << 27
    tokens = generate(driver, PROMPTS, 8)[0]
    nap(driver)
    assert generate(driver, PROMPTS, 8)[0] == tokens
    assert driver.executor.stats().cached_tokens >= 32


def test_adapters_leave_their_slots_and_return_from_host_memory(start, device, tmp_path):
    driver = start("llama", {"device": device, "lora_slots": 2}, max_lora_rank=4)
    loras = list(random_loras(read_spec(tmp_path / "checkpoint"), tmp_path))[1:]
    answers = [generate(driver, PROMPTS[1:2], 6, lora)[0] for lora in loras]
    assert answers[0] != answers[1]
    nap(driver)
    stats = driver.executor.stats()
    assert (stats.device_adapters, len(stats.host_adapters)) == ((), 2)
    assert [generate(driver, PROMPTS[1:2], 6, lora)[0] for lora in loras] == answers


def test_on_the_cpu_the_cache_goes_back_to_the_system(start):
    executor = start("llama", {"device": "cpu", "kv_cache_tokens": 1 << 16}).executor
    cache, footprint = executor._runner._cache.memory, executor.capabilities.footprint
    assert 0 < footprint.host < cache.nbytes < footprint.awake
    before = psutil.Process().memory_info().rss
    executor.perform(Sleep())
    assert before - psutil.Process().memory_info().rss > 0.9 * cache.nbytes


@gpu
def test_on_a_gpu_graphs_stay_valid_and_200_cycles_leak_nothing(start, oracle):
    """Other tests may share the GPU, so this counts mappings and not the card's free memory."""
    driver = start("llama", {"device": "cuda", "kv_cache_tokens": 1 << 21})
    executor, expected = driver.executor, oracle("llama").tokens(PROMPTS[1], 4, eos_token_id=[10**6])
    cache, graphs = executor._runner._cache.memory, executor._runner.graphs
    segments, captured = executor._rank.memory._segments, dict(graphs._graphs)
    in_graphs = [each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) == graphs.pool]
    assert in_graphs
    assert all(each["address"] in segments for each in in_graphs)
    assert executor.capabilities.footprint.host < cache.nbytes / 4
    gc.collect()
    seen = []
    for cycle in range(200):
        executor.perform(Sleep())
        assert segments.unmapped_bytes > cache.nbytes
        if not cycle:
            # Another program takes what was given back, and leaves NaNs there.
            torch.full((cache.nbytes // 4,), torch.nan, device="cuda")
            torch.cuda.empty_cache()
        seen.append((segments.unmapped_bytes, segments.host_bytes, torch.cuda.memory_reserved()))
        assert executor.perform(Wake()).failure is None
        assert generate(driver, PROMPTS[1:2], 4)[0] == [expected]
    assert len(set(seen[2:])) == 1
    assert graphs._graphs == captured
