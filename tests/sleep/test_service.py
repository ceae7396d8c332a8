"""Real models sleep and wake behind gRPC and HTTP."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.native.oracle import random_prompts
from tests.runtime.support import alive, runtime, steady_load
from tests.support.http import send
from tests.support.services import wait_until

pytestmark = pytest.mark.slow

(PROMPT,) = random_prompts([40], seed=24)


@pytest.fixture(scope="module")
def own(client, source, tmp_path_factory):
    """With room for one model at a time."""
    for family in ("llama", "gpt2"):
        client.build(source(family), f"dozing-{family}", dtype="float32", max_seq_len=101, verify=False).wait()
    settings = {"awake_bytes": 1, "turn_seconds": 0.2, "http_listen": "127.0.0.1:0"}
    with runtime(client.home / "store", tmp_path_factory.mktemp("dozing"), echo=False, **settings) as own:
        yield own


@pytest.fixture
def load(own, oracle, device):
    """Gives a check that the model answers as transformers does."""

    def load(family, **options):
        sizes = {"kv_cache_tokens": 1024, "max_batch_size": 4, "max_num_tokens": 64}
        own.load(family, f"dozing-{family}", allow_sleep=True, device=device, **sizes, **options)
        expected = oracle(family).tokens(PROMPT, 3)
        return lambda: own.generate(family, PROMPT, max_tokens=3, temperature=0).token_ids == expected

    yield load
    for model in own.list_models():
        own.unload(model.name, adapters="drop")


def test_two_models_take_turns_and_any_protocol_wakes_one(own, load):
    llama, gpt2 = load("llama"), load("gpt2")
    assert [(model.state, model.asleep_in) for model in own.list_models()] == [("ready", ""), ("asleep", "host")]

    def wakes():
        return sum(line["message"] == "Awake" for line in own.log_lines())

    before = wakes()
    with steady_load(llama, 2) as of_llama, steady_load(gpt2, 2) as of_gpt2:
        wait_until(lambda: wakes() >= before + 4)
    assert set(of_llama) == set(of_gpt2) == {True}
    own.sleep("llama")
    body = {"model": "llama", "prompt": "Hi", "max_tokens": 1}
    assert send(own.service, "/v1/completions", body).status == 200
    assert own.get_model("llama").state == "ready"


def test_200_cycles_leak_nothing(own, load):
    answers = load("llama")
    processes = [psutil.Process(pid) for pid in (own.worker_pid("llama"), own.service.process.pid)]

    def cycle(times):
        for _ in range(times):
            assert own.sleep("llama").asleep_in == "host"
            assert answers()
        return [each.memory_info().rss for each in processes]

    def handles():
        return sum(each.num_fds() + len(each.children(recursive=True)) for each in processes)

    sizes, held = cycle(10), handles()
    growth = [after - before for before, after in zip(sizes, cycle(200), strict=True)]
    assert max(growth) < 4 << 20, growth
    # The front has files open while it reads the store, twice a second.
    wait_until(lambda: handles() <= held)


def gate_is_closed(own, name):
    """A closed one counts this request as waiting. An open one lets it pass, to be refused for its length."""
    with own.session() as session, ThreadPoolExecutor(1) as pool:
        request_id = session.submit(name, [5] * 200)
        ended = pool.submit(next, session.results())
        wait_until(lambda: ended.done() or own.get_model(name).stats.waiting)
        session.cancel(request_id)
        return ended.result().finish_reason == "cancelled"


def test_a_worker_that_is_killed_as_it_sleeps_or_wakes_fails_no_request(own, load):
    """It is frozen first, so that the kill finds the command under way."""
    answers = load("llama")
    for asleep in (False, True):
        if asleep:
            own.sleep("llama")
        os.kill(pid := own.worker_pid("llama"), signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            moving = pool.submit(own.wake if asleep else own.sleep, "llama")
            wait_until(lambda asleep=asleep: asleep or gate_is_closed(own, "llama"))
            requests = [pool.submit(answers) for _ in range(4)]
            wait_until(lambda asleep=asleep: own.get_model("llama").stats.waiting == 4 + asleep)
            os.kill(pid, signal.SIGKILL)
            assert all(request.result() for request in requests)
            moving.result()
        assert own.worker_pid("llama") != pid


def test_several_ranks_sleep_on_disk(own, load, device):
    answers = load("llama", **({"ranks": 2} if device == "cpu" else {"device_ids": [0, 0]}))
    worker = psutil.Process(own.worker_pid("llama"))
    processes, model = [worker, *worker.children()], own.sleep("llama")
    assert (model.asleep_in, model.asleep_bytes, len(processes)) == ("disk", 0, 3)
    wait_until(lambda: not any(alive(process.pid) for process in processes))
    assert answers()
