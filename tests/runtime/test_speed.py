"""What the front costs. It is measured in CPU time, which other load on the machine hardly changes."""

import statistics
import time
from unittest.mock import Mock

import pytest

from model_executors.protocol import Stats
from runtime_service.worker import loop
from tests.runtime.support import cpu_seconds

TOKENS = 128
PROMPT = "The quick brown fox jumps over the lazy dog, and the naïve 狐 follows. " * 2


@pytest.mark.slow
@pytest.mark.parametrize("stop", [[], ["\n\n", "dogs"]], ids=["plain", "stop-strings"])
def test_one_core_carries_40_000_tokens_a_second(echo, stop):
    requests, pid = 2000, echo.service.process.pid
    began, tokens = cpu_seconds(pid), 0
    with echo.session() as session:
        for _ in range(requests):
            session.submit("first", PROMPT, max_tokens=TOKENS, stop=stop)
        while len(session):
            tokens += sum(len(delta.token_ids) for delta in session.read_messages())
    rate = tokens / (cpu_seconds(pid) - began)
    print(f"{rate:,.0f} tokens for each CPU second of the front")
    assert tokens == requests * TOKENS
    assert rate > 40_000


def test_an_idle_worker_waits_only_on_its_channel():
    executor, channel = Mock(), Mock()
    executor.poll.return_value, executor.stats.return_value = [], Stats()
    channel.receive.side_effect = [None, None, EOFError]
    loop._drive(executor, channel, None)
    assert [call.args[1] > 0 for call in channel.receive.call_args_list] == [True] * 3
    assert [call.args for call in executor.poll.call_args_list] == [(0,)] * 2


def test_an_idle_worker_wakes_at_once(echo):
    inside, outside = [], []
    with echo.session() as session:
        for _ in range(100):
            time.sleep(0.006)
            began = time.perf_counter()
            session.submit("first", PROMPT, max_tokens=1)
            (delta,) = session.read_messages()
            outside.append(time.perf_counter() - began)
            inside.append(delta.summary.first_token_seconds)
    print(
        f"first token: {statistics.median(inside) * 1e3:.2f} ms, at the client {statistics.median(outside) * 1e3:.2f}"
    )
    assert all(0 < ours < theirs for ours, theirs in zip(inside, outside, strict=True))
    # A worker that sat out its wait would be late for every request. A busy machine delays only some.
    assert min(inside) < 0.002
