"""Workers that crash or hang, and servers that are stopped or killed."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from service_core.store.records import record_key
from tests.runtime.support import CRASH, STALL, alive, healthy, process_fields, refused, runtime
from tests.support.services import wait_until

pytestmark = pytest.mark.slow

SERVICE = "enginehouse.v1.RuntimeService"


def parent_of(pid):
    return int(process_fields(pid)[1])


def recovered(echo, name):
    wait_until(lambda: echo.get_model(name).state == "ready")
    return echo.generate(name, [50], max_tokens=1).token_ids == [50]


@pytest.fixture(scope="module")
def impatient(client, artifacts, tmp_path_factory):
    with runtime(client.home / "store", tmp_path_factory.mktemp("faults"), hang_seconds=3) as impatient:
        yield impatient


@pytest.fixture
def echo(impatient):
    """With new workers, whose first failure is followed by a restart at once."""
    for name in ("first", "second"):
        impatient.load(name)
    yield impatient
    for name in ("first", "second"):
        impatient.unload(name)


FAULTS = {
    "exception": (lambda echo: echo.generate("first", [50], priority=CRASH), "illegal memory access"),
    "killed": (lambda echo: os.kill(echo.worker_pid("first"), signal.SIGKILL), "killed"),
    "frozen": (lambda echo: os.kill(echo.worker_pid("first"), signal.SIGSTOP), "no progress"),
    "stalled": (lambda echo: echo.generate("first", [50], priority=STALL), "no progress"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_worker_fails_its_own_requests_and_is_replaced(echo, fault):
    earlier_lines = len(echo.log_lines())
    pid, (cause, words) = echo.worker_pid("first"), FAULTS[fault]
    victim = echo.stream("first", [50])
    next(victim)
    with refused("UNAVAILABLE", "WORKER_FAILED", words):
        cause(echo)
        list(victim)
    assert recovered(echo, "first")
    assert not alive(pid)
    assert alive(echo.worker_pid("second"))
    assert [line["model"] for line in echo.log_lines()[earlier_lines:] if line["message"] == "Restarted"] == ["first"]


def test_cancels_do_not_hide_a_stall(echo):
    with echo.session() as session:
        stalled, results = session.submit("first", [50], priority=STALL), session.results()

        def give_up_on_another():
            session.cancel(session.submit("first", [50]))
            return next(results).summary.error

        error = wait_until(give_up_on_another)
        session.cancel(stalled)
    assert "no progress" in str(error)


def test_restarts_back_off_and_health_follows(start):
    echo = start(health_listen="127.0.0.1:0")
    probes = echo.service.addresses["health"]
    echo.load("first")
    wait_until(lambda: healthy(probes, "models/first") and healthy(probes, SERVICE))
    (echo.faults / "broken-2048").touch()
    os.kill(echo.worker_pid("first"), signal.SIGKILL)

    def delays():
        return [line["retry_seconds"] for line in echo.log_lines() if "retry_seconds" in line]

    wait_until(lambda: len(delays()) >= 3)
    assert delays()[:3] == [0, 1, 2]
    with refused("UNAVAILABLE", "MODEL_FAILED", "this model is broken"):
        echo.generate("first", [50])
    assert (healthy(probes), healthy(probes, SERVICE), healthy(probes, "models/first")) == (True, False, False)
    (echo.faults / "broken-2048").unlink()
    assert recovered(echo, "first")
    wait_until(lambda: healthy(probes, SERVICE))


def test_a_load_that_hangs_is_given_up_and_a_waiting_request_keeps_its_deadline(start):
    echo = start(hang_seconds=1)
    (echo.faults / "endless-load").touch()
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(echo.load, "first")
        wait_until(lambda: [model.state for model in echo.list_models()] == ["loading"])
        assert echo.generate("first", [50], deadline_seconds=0.05).finish_reason == "deadline"
        with refused("INTERNAL", "LOAD_FAILED", "10 seconds"):
            loading.result()
    assert echo.list_models() == []


def test_a_killed_fork_server_is_replaced(echo):
    pid = echo.worker_pid("first")
    os.kill(parent_of(pid), signal.SIGKILL)
    wait_until(lambda: echo.worker_pid("first") != pid)
    assert recovered(echo, "first")
    assert not alive(pid)


def test_sigterm_lets_requests_finish_and_waits_for_no_idle_stream(start):
    echo = start(drain_seconds=600)
    echo.load("first")
    with echo.session() as idle:
        idle.submit("first", [50], max_tokens=1)
        list(idle)
        running = echo.stream("first", [50], max_tokens=300)
        deltas = [next(running)]
        echo.service.process.terminate()
        deltas += running
        assert echo.service.process.wait(120) == 0
    assert sum(len(delta.token_ids) for delta in deltas) == 300
    assert not alive(echo.worker_pid("first"))
    assert [line for line in echo.log_lines() if line["level"] != "info"] == []
    assert [path.name for path in echo.faults.parent.glob("runtime/*")] == ["lock"]


def test_draining_has_a_limit(start):
    echo = start(drain_seconds=0.2)
    echo.load("first")
    with echo.session() as session:
        session.submit("first", [50])
        session.read_messages()
        session.submit("first", [50], priority=STALL)
        echo.service.process.terminate()
        assert echo.service.process.wait(120) == 0


def test_a_stalled_store_does_not_hold_up_the_exit(tmp_path):
    record = tmp_path / "store" / record_key("pools", "stalled/model")
    with ThreadPoolExecutor(1) as pool, runtime(tmp_path / "store", tmp_path, pool="stalled", drain_seconds=0) as echo:
        record.parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(record)
        pool.submit(echo.list_adapters, "model")
        # This opens once the runtime reads the record, and then gives it nothing.
        with record.open("wb"):
            echo.service.process.terminate()
            assert echo.service.process.wait(120) == 0


def test_no_child_outlives_a_killed_server_and_the_next_clears_its_files(start):
    echo = start()
    echo.load("first")
    worker = echo.worker_pid("first")
    children = [worker, parent_of(worker)]
    os.kill(worker, signal.SIGSTOP)
    echo.service.process.kill()
    wait_until(lambda: not any(map(alive, children)))
    home = echo.faults.parent
    assert list(home.glob("runtime/*/model-*"))
    start(home=home)
    assert not list(home.glob("runtime/*/model-*"))
