"""Runtimes of a test's own, on the session's store."""

import contextlib
import json
import os
import signal
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import enginehouse
from enginehouse.launch import Service
from tests.support.services import wait_until

# As priorities, these make the echo executor raise, or stop making progress.
CRASH, STALL = -13, -7
# A request that runs until a test ends it, and the config of a tiny model that has room for it.
ENDLESS = {"max_tokens": 16_000, "ignore_eos": True}
LONG_CONTEXT = {"max_position_embeddings": 16_384}


class Runtime(enginehouse.Client):
    def __init__(self, service, faults):
        super().__init__(runtime=service.address, retries=0)
        self.service = service
        self.faults = faults

    def log_lines(self):
        return _log_lines(self.service)

    def worker_pid(self, model):
        return _worker_pid(self.service, model)


def _log_lines(service):
    *lines, _being_written = service.log.read_bytes().split(b"\n")
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def _worker_pid(service, model):
    *_, last = (line for line in _log_lines(service) if line.get("model") == model and "worker_pid" in line)
    return last["worker_pid"]


@contextlib.contextmanager
def runtime(store, folder, echo=True, **settings):
    """In a pool of its own, unless one is named."""
    faults = folder / "faults"
    faults.mkdir(parents=True, exist_ok=True)
    own = {"home": folder, "store": store, "listen": "127.0.0.1:0", "pool": uuid.uuid4().hex, **settings}
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"ENGINEHOUSE_TEST_FAULTS": str(faults), "PYTHONPATH": os.pathsep.join(paths)}
    service = Service("tests.runtime.echo" if echo else "runtime", own, folder / "runtime.log", environment)
    try:
        service.wait_until_ready()
        with Runtime(service, faults) as client:
            yield client
    finally:
        service.stop()


@contextlib.contextmanager
def refused(code, reason, *words):
    with pytest.raises(enginehouse.Error) as caught:
        yield
    assert (caught.value.code.name, caught.value.reason) == (code, reason), caught.value
    for word in words:
        assert word in caught.value.message


@contextlib.contextmanager
def cut_short(client, serve):
    """Gives a model's name. The block abandons an `ENDLESS` request, whose work must stop and whose pages go back."""
    name = serve(config=LONG_CONTEXT).name
    before = client.get_model(name).stats.steps

    def stopped():
        stats = client.get_model(name).stats
        idle = not (stats.running or stats.waiting) and stats.free_pages == stats.total_pages
        return idle and stats.steps > before and stats

    yield name
    stats = wait_until(stopped)
    assert stats.steps - before < ENDLESS["max_tokens"] <= client.get_model(name).limits.max_output_len


def generate_together(client, model, prompts, **options):
    """As `generate_many`, but the worker finds all requests waiting, so that its steps are the same in every run."""
    pid = _worker_pid(client.runtime, model)
    with client.session() as session:
        os.kill(pid, signal.SIGSTOP)
        try:
            for own in prompts:
                session.submit(model, **options | (own if isinstance(own, dict) else {"prompt": own}))
            # The front takes short requests in order, so it refuses this one after it has passed on the others.
            bad = session.submit(model, [10**9])
            first = next(results := session.results())
            assert first.request_id == bad, first.summary
        finally:
            os.kill(pid, signal.SIGCONT)
        ended = sorted(results, key=lambda result: result.request_id)
    assert [result.summary.error for result in ended] == [None] * len(prompts)
    return ended


@contextlib.contextmanager
def reserved_port():
    """The system gives it to nobody else, but a server that names it can listen there, and again after a restart."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@contextlib.contextmanager
def steady_load(call, threads=3):
    """Repeats `call` until the block ends, and gives the growing list of results. Any failure is raised then."""
    results, done = [], threading.Event()

    def repeat():
        while not done.is_set():
            results.append(call())

    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield results
        finally:
            done.set()
            for future in futures:
                future.result()


def healthy(address, service=""):
    with grpc.insecure_channel(address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    return answer.status == answer.SERVING


def process_fields(pid):
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def alive(pid):
    try:
        return process_fields(pid)[0] != "Z"
    except OSError:
        return False


def cpu_seconds(pid):
    return sum(map(int, process_fields(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid):
    return int(process_fields(pid)[21]) * os.sysconf("SC_PAGE_SIZE")
