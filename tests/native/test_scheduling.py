import time
import types

import pytest

from model_executors.protocol import Decoding, Request
from tests.native.driving import Driver, convert
from tests.native.oracle import random_prompts


@pytest.fixture(scope="module")
def start(source, tmp_path_factory):
    executor = convert(source("llama"), tmp_path_factory.mktemp("artifact"))
    return lambda **load: Driver(executor(device="cpu", **load))


def request(number, length=6, max_tokens=8, **options):
    [prompt] = random_prompts([length], seed=number)
    return Request(id=number, prompt=prompt, decoding=Decoding(max_tokens=max_tokens, **options))


def test_a_higher_priority_goes_first_and_displaces_a_running_request(start):
    driver = start(max_batch_size=1)
    driver.submit(request(0, priority=1))
    driver.poll()
    driver.run(request(1), request(2, priority=1), request(3, priority=5))
    assert driver.end_order == [3, 0, 2, 1]
    assert driver.executor.stats().preemptions == 1


def test_a_deadline_ends_a_running_and_a_waiting_request(start, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0.0, sleep=time.sleep)
    monkeypatch.setattr("model_executors.native.executor.time", clock)
    driver = start(max_batch_size=1)
    driver.submit(request(0, max_tokens=400, deadline_seconds=1.0), request(1, deadline_seconds=1.0), request(2))
    driver.poll()
    clock.monotonic = lambda: 1.0
    driver.run()
    summary = [(len(answer.tokens[0]), answer.reasons[0]) for answer in driver.answers.values()]
    assert summary == [(1, "deadline"), (0, "deadline"), (8, "length")]


def test_a_long_prompt_does_not_pause_a_running_request(start):
    driver = start(max_batch_size=4, max_num_tokens=32)
    driver.submit(request(0, max_tokens=100))
    driver.poll()
    driver.submit(request(1, length=310))
    for _ in range(9):
        driver.poll()
    assert [len(answer.tokens[0]) for answer in driver.answers.values()] == [10, 0]
    driver.poll()
    assert len(driver.answers[1].tokens[0]) == 1


def test_samples_share_the_prompts_pages(start):
    driver = start()
    driver.submit(request(0, length=160, n=8, temperature=1.0))
    driver.poll()
    driver.poll()
    stats = driver.executor.stats()
    assert stats.total_pages - stats.free_pages == 10 + 8


def test_a_request_too_large_for_the_cache_fails_alone(start):
    too_large, fine = start(kv_cache_tokens=128).run(request(0, max_tokens=100, n=4, temperature=1.0), request(1))
    assert "KV cache holds 128" in too_large.failure.message
    assert fine.reasons == {0: "length"}
