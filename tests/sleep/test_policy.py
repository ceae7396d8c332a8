"""Who sleeps, where and when: a real runtime whose executors echo, on a device of 100 bytes."""

import os
import random
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from model_executors.protocol import Footprint
from runtime_service.models.room import Room
from tests.runtime.support import alive, healthy, refused, runtime, steady_load
from tests.support.services import wait_until

pytestmark = pytest.mark.slow

TURN = 0.3
# Two fit together, or one.
SMALL = {"memory_fraction": 0.45, "allow_sleep": True}
LARGE = {"memory_fraction": 0.8, "allow_sleep": True}


@pytest.fixture(scope="module")
def house(client, tmp_path_factory):
    client.build("random:tiny-llama", "sleepy", max_seq_len=1990, verify=False).wait()
    # Host memory for two sleepers.
    settings = {"asleep_bytes": 25, "turn_seconds": TURN, "metrics_listen": "127.0.0.1:0", "pool": "sleepers"}
    with runtime(client.home / "store", tmp_path_factory.mktemp("sleep"), **settings) as house:
        yield house


@pytest.fixture
def echo(house):
    yield house
    for fault in house.faults.iterdir():
        fault.unlink()
    for model in house.list_models():
        house.unload(model.name, adapters="drop")


def load(echo, names, **options):
    for name in names:
        echo.load(name, "sleepy", **options)


def places(echo):
    return {model.name: model.asleep_in or model.state for model in echo.list_models()}


def answers(echo, name, tokens=2):
    return echo.generate(name, [50], max_tokens=tokens).token_ids == [50] * tokens


def metric(echo, name, **labels):
    with urllib.request.urlopen(f"http://{echo.service.addresses['metrics']}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_a_sleeper_is_healthy_and_only_a_request_or_a_wake_wakes_it(echo):
    load(echo, ["nap"], memory_fraction=0.45)
    pid, model = echo.worker_pid("nap"), echo.sleep("nap")
    assert (model.state, model.asleep_in, model.awake_bytes, model.asleep_bytes) == ("asleep", "host", 45, 10)
    assert echo.tokenize("nap", "Hi")
    assert next(iter(echo.watch_model("nap"))).converged
    assert healthy(echo.runtime_address, "models/nap")
    assert healthy(echo.runtime_address, "enginehouse.v1.RuntimeService")
    assert metric(echo, "enginehouse_model_ready", model="nap") == 1
    assert metric(echo, "enginehouse_model_asleep", model="nap", place="host") == 1
    assert echo.sleep("nap").state == "asleep"
    assert answers(echo, "nap")
    assert places(echo) == {"nap": "ready"}
    for wake in (echo.wake, lambda name: echo.load(name, "sleepy")):
        echo.sleep("nap")
        assert wake("nap").state == "ready"
    assert echo.worker_pid("nap") == pid
    assert metric(echo, "enginehouse_sleeps_total", model="nap", place="host", cause="asked") == 3
    assert metric(echo, "enginehouse_wake_seconds_count", model="nap", place="host") == 3
    for call in (echo.sleep, echo.wake):
        with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
            call("absent")
    with refused("INVALID_ARGUMENT", "CONFLICTING_OPTIONS", "idle_seconds"):
        load(echo, ["nap"], idle_seconds=1, allow_sleep=False)


def test_the_command_line(echo, capsys):
    from enginehouse.cli import command_parser

    load(echo, "a", **SMALL)
    for command, said in (("sleep", "a is asleep in host memory\n"), ("wake", "a is ready\n")):
        arguments = command_parser(command).parse_args(["a", "--runtime", echo.runtime_address])
        arguments.handler(arguments)
        assert capsys.readouterr().out == said


def test_sleep_waits_for_running_requests_and_idle_seconds_count_from_the_last(echo):
    load(echo, "a", memory_fraction=0.45, idle_seconds=0.2)
    for _ in range(2):
        wait_until(lambda: places(echo) == {"a": "host"})
        assert answers(echo, "a", 100)
    load(echo, "b", **SMALL)
    running = echo.stream("b", [50], max_tokens=60)
    first = next(running)
    assert echo.sleep("b").stats.steps >= 60
    assert sum(len(delta.token_ids) for delta in (first, *running)) == 60


def test_the_least_recently_used_idle_model_that_allows_it_makes_room(echo):
    load(echo, ["fixed"], memory_fraction=0.3)
    load(echo, "ab", memory_fraction=0.3, allow_sleep=True)
    assert answers(echo, "a")
    load(echo, "c", memory_fraction=0.3, allow_sleep=True)
    assert places(echo) == {"fixed": "ready", "a": "ready", "b": "host", "c": "ready"}
    # "a" was used before "c", but it is busy.
    running = echo.stream("a", [50])
    next(running)
    assert answers(echo, "c")
    assert answers(echo, "b")
    assert places(echo) == {"fixed": "ready", "a": "ready", "b": "ready", "c": "host"}
    running.close()


def test_beyond_the_host_budget_the_least_recently_used_sleeper_goes_to_disk(echo):
    load(echo, "abcd", **LARGE)
    assert places(echo) == {"a": "disk", "b": "host", "c": "host", "d": "ready"}
    assert not alive(first := echo.worker_pid("a"))
    assert answers(echo, "a")
    assert places(echo) == {"a": "ready", "b": "disk", "c": "host", "d": "host"}
    assert echo.worker_pid("a") != first
    (echo.faults / "full-host").touch()
    assert echo.sleep("a").asleep_in == "disk"


def test_updated_weights_never_go_to_disk(echo):
    (echo.faults / "takes-weights").touch()
    for name in "abc":
        load(echo, name, **LARGE)
        echo.update_weights(name, {"weight": np.zeros(1, np.float32)}, version=name)
    # The host is full, so "c" can neither sleep nor make room.
    with refused("FAILED_PRECONDITION", "UNSAVED_WEIGHTS", "--asleep-bytes"):
        echo.sleep("c")
    load(echo, "d", **LARGE)
    assert echo.sleep("d").asleep_in == "disk"
    assert places(echo) == {"a": "host", "b": "host", "c": "ready", "d": "disk"}
    assert [echo.generate(name, [50], max_tokens=1).summary.weights_version for name in "ac"] == ["a", "c"]
    assert places(echo)["b"] == "host"
    os.kill(echo.worker_pid("b"), signal.SIGKILL)
    wait_until(lambda: (error := echo.get_model("b").error) and error.reason == "WEIGHTS_LOST")
    with refused("UNAVAILABLE", "WEIGHTS_LOST"):
        answers(echo, "b")


def test_sleepers_give_up_their_contexts_only_if_that_makes_room(echo):
    (echo.faults / "contexts").touch()
    load(echo, "abc", memory_fraction=0.93, allow_sleep=True)
    assert places(echo) == {"a": "disk", "b": "host", "c": "ready"}


@pytest.mark.parametrize("sizes", ["known", "wrong", "unknown"])
def test_two_busy_models_that_do_not_fit_take_turns(echo, sizes):
    # Only one worker at a time can really hold the memory. Of unknown size, they can sleep only on disk.
    (echo.faults / "room-for-one").touch()
    load(echo, "ab", **{"known": LARGE, "wrong": SMALL, "unknown": {"allow_sleep": True}}[sizes])

    def wakes():
        return np.array([metric(echo, "enginehouse_wake_seconds_count", model=name) for name in "ab"])

    before, began = wakes(), time.monotonic()
    with steady_load(lambda: answers(echo, "a", 10)) as of_a, steady_load(lambda: answers(echo, "b", 10)) as of_b:
        wait_until(lambda: min(wakes() - before) >= 2 and min(len(of_a), len(of_b)) >= 4, interval=0.3)
    assert all(of_a + of_b)
    assert sum(wakes() - before) <= (time.monotonic() - began) / 0.1 + 1


def test_a_load_that_others_crowd_gets_its_whole_cache_once_they_sleep(echo):
    (echo.faults / "room-for-one-cache").touch()
    load(echo, "a", allow_sleep=True)
    assert echo.load("b", "sleepy").limits.max_seq_len == 1990
    assert places(echo) == {"a": "disk", "b": "ready"}


def test_a_model_that_cannot_get_memory_says_so_and_sleeps_on(echo):
    (echo.faults / "room-for-one").touch()
    load(echo, "a", **LARGE)
    load(echo, ["fixed"], memory_fraction=0.8)
    with refused("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY"):
        answers(echo, "a")
    assert places(echo) == {"a": "host", "fixed": "ready"}
    echo.unload("fixed")
    assert answers(echo, "a")


def test_a_wake_waits_for_the_memory_of_a_worker_that_is_ending(echo):
    (echo.faults / "room-for-one").touch()
    load(echo, "a", **LARGE)
    load(echo, ["fixed"], memory_fraction=0.8)
    os.kill(pid := echo.worker_pid("fixed"), signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        pool.submit(echo.unload, "fixed")
        wait_until(lambda: "fixed" not in places(echo))
        request = pool.submit(answers, echo, "a")
        wait_until(lambda: request.done() or echo.get_model("a").stats.waiting)
        os.kill(pid, signal.SIGCONT)
        assert request.result()


def test_requests_that_wait_are_counted_and_can_give_up(echo):
    load(echo, "a", **SMALL)
    echo.sleep("a")
    (echo.faults / "endless-wake").touch()
    assert echo.generate("a", [50], deadline_seconds=0.1).finish_reason == "deadline"
    with echo.session() as session:
        cancelled, patient = (session.submit("a", [50], max_tokens=2) for _ in range(2))
        wait_until(lambda: echo.get_model("a").stats.waiting == 2)
        assert metric(echo, "vllm:num_requests_waiting") == 2
        session.cancel(cancelled)
        results = session.results()
        assert next(results).finish_reason == "cancelled"
        (echo.faults / "endless-wake").unlink()
        assert (next(results).request_id, echo.sleep("a").state) == (patient, "asleep")


@pytest.mark.parametrize("moment", ["sleep", "asleep", "wake"])
def test_no_request_fails_when_a_sleepers_worker_is_killed(echo, moment):
    load(echo, "a", **SMALL)
    pid, fault = echo.worker_pid("a"), echo.faults / f"endless-{moment}"
    fault.touch()
    with ThreadPoolExecutor() as pool:
        sleeping = pool.submit(echo.sleep, "a")
        if moment == "asleep":
            sleeping.result()
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: places(echo) == {"a": "disk"})
        else:
            wait_until((echo.faults / "in-endless-sleep").exists if moment == "sleep" else sleeping.done)
        requests = [pool.submit(answers, echo, "a") for _ in range(3)]
        if moment != "asleep":
            wait_until(lambda: echo.get_model("a").stats.waiting == 3 and (echo.faults / f"in-{fault.name}").exists())
            os.kill(pid, signal.SIGKILL)
        assert all(request.result() for request in requests)
        sleeping.result()
    assert not alive(pid)
    assert places(echo) == {"a": "ready"}


def test_a_model_that_cannot_load_from_disk_fails_and_recovers(echo):
    load(echo, "a")
    assert echo.sleep("a").asleep_in == "disk"
    (broken := echo.faults / "broken-1990").touch()
    with refused("UNAVAILABLE", "MODEL_FAILED", "could not wake", "this model is broken"):
        answers(echo, "a")
    assert echo.get_model("a").error
    broken.unlink()
    wait_until(lambda: places(echo) == {"a": "ready"})
    assert answers(echo, "a")


def test_a_canary_sleeps_with_its_model_and_a_sleeper_can_be_swapped_or_unloaded(echo):
    load(echo, "a", **SMALL)
    echo.load("a", "sleepy", traffic=1, **SMALL, max_batch_size=3)
    assert echo.sleep("a").canary.state == "asleep"
    assert answers(echo, "a")
    assert (places(echo), echo.get_model("a").canary.state) == ({"a": "host"}, "ready")
    echo.sleep("a")
    assert (echo.promote("a").state, echo.get_model("a").canary) == ("ready", None)
    old = echo.worker_pid("a")
    echo.sleep("a")
    assert echo.load("a", "sleepy", **LARGE).state == "ready"
    new = echo.worker_pid("a")
    echo.sleep("a")
    echo.unload("a")
    assert not alive(old)
    assert not alive(new)


def test_a_swap_that_ends_a_worker_as_it_falls_asleep_begins_no_other_sleep(echo):
    for fault in ("room-for-one", "endless-sleep"):
        (echo.faults / fault).touch()
    load(echo, ["dozy"], memory_fraction=0.8, idle_seconds=0.01)
    wait_until((echo.faults / "in-endless-sleep").exists)
    with ThreadPoolExecutor() as pool:
        swap = pool.submit(echo.load, "dozy", "sleepy", **LARGE)
        wait_until(lambda: places(echo) == {"dozy": "loading"})
        (echo.faults / "endless-sleep").unlink()
        assert swap.result().state == "ready"
    assert metric(echo, "enginehouse_worker_failures_total", model="dozy") == 0


@pytest.mark.parametrize(
    ("gigabytes", "share", "tries"), [(12, 0.45, True), (16, 0.45, True), (80, 0.5, True), (80, 0.6, False)]
)
def test_a_swap_tries_beside_the_old_model_where_two_may_fit(gigabytes, share, tries):
    footprint = Footprint(capacity=gigabytes << 30, awake=int((share * gigabytes + 1) * 2**30))
    old = SimpleNamespace(worker=SimpleNamespace(capabilities=SimpleNamespace(footprint=footprint)))
    assert Room(None, 0, TURN).holds_two(old) == tries
    assert not Room(2 * footprint.awake - 1, 0, TURN).holds_two(old)


def test_each_replica_sleeps_by_itself_and_starts_with_more_models_than_fit(client, echo, tmp_path):
    load(echo, "abc", **LARGE)
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/room-for-one").touch()
    with runtime(client.home / "store", tmp_path, pool="sleepers") as other:
        wait_until(lambda: sorted(places(other).values()) == ["host", "host", "ready"])
        assert not [line for line in other.log_lines() if line["level"].lower() == "error"]
        other.wake("a")
        states = (
            sorted(each.state for each in update.replicas) for update in echo.watch_model("a") if update.converged
        )
        assert ["asleep", "ready"] in states
        assert places(echo)["a"] == "host"


def test_six_models_share_a_device_under_random_traffic(echo):
    load(echo, "abcdef", memory_fraction=0.45, idle_seconds=0.5)
    rng = random.Random(0)

    def act():
        name, chance = rng.choice("abcdef"), rng.random()
        if chance < 0.15:
            echo.sleep(name)
        elif chance < 0.3:
            echo.generate(name, [50], max_tokens=20, deadline_seconds=0.05)
        else:
            assert answers(echo, name, rng.randrange(1, 20))
        return name

    with steady_load(act, threads=6) as used:
        wait_until(lambda: len(used) > 80 and len(set(used)) == 6)
    # A wake may outlast the request that gave up on it, and a worker takes a moment to end.
    wait_until(lambda: sorted(places(echo).values()) == ["disk"] * 4 + ["host"] * 2)
    wait_until(lambda: sum(alive(echo.worker_pid(name)) for name in "abcdef") == 2)
