"""Three replicas behind `smg`, a cache-aware router."""

import contextlib
import itertools
import random
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.runtime.support import reserved_port, runtime, steady_load
from tests.support.http import send
from tests.support.services import wait_until
from tests.support.tiny_tokenizers import CORPUS

pytestmark = [pytest.mark.tools, pytest.mark.slow]
pytest.importorskip("smg")

SYSTEM = {"role": "system", "content": "You are a helpful assistant and the user asks the system a question."}
CHATS, TURNS = 12, 4


@contextlib.contextmanager
def router(port, metrics, ports, log):
    command = [sys.executable, "-m", "smg.launch_router", "--host=127.0.0.1", f"--port={port}"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics}"]
    command += ["--policy=cache_aware", "--disable-tokenizer-autoload"]
    command += ["--worker-startup-check-interval=1", "--health-check-interval-secs=1"]
    command += ["--worker-urls", *(f"http://127.0.0.1:{one}" for one in ports)]
    front = SimpleNamespace(addresses={"http": f"127.0.0.1:{port}"})

    def has_all():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(ConnectionError):
            return sum(one["is_healthy"] for one in send(front, "/workers").json()["workers"]) == len(ports)

    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_until(has_all, interval=0.2)
            yield front
        finally:
            process.kill()


@pytest.fixture(scope="module")
def fleet(client, source, tmp_path_factory):
    for seed in (1, 2):
        client.build(source("llama", seed=seed, max_position_embeddings=2048), f"routed:v{seed}", verify=False).wait()
    folder, pool = tmp_path_factory.mktemp("routed"), uuid.uuid4().hex
    stacks, replicas = [contextlib.ExitStack() for _ in range(3)], {}

    def start(index):
        settings = {"echo": False, "pool": pool, "http_listen": f"127.0.0.1:{ports[index]}", "require_model": True}
        replicas[index] = stacks[index].enter_context(runtime(client.home / "store", folder / str(index), **settings))

    with contextlib.ExitStack() as stack:
        port, metrics, *ports = (stack.enter_context(reserved_port()) for _ in range(5))
        for index, own in enumerate(stacks):
            stack.enter_context(own)
            start(index)
        replicas[0].load("routed", "routed:v1")
        wait_until(lambda: all(send(one.service, "/health").status == 200 for one in replicas.values()))
        front = stack.enter_context(router(port, metrics, ports, folder / "router.log"))
        yield SimpleNamespace(front=front, replicas=replicas, start=start, stop=lambda index: stacks[index].close())


def chat(services, number, salt):
    """The prefix hits of a whole chat, whose turns go to `services` in turn. The salt gives it pages of its own."""
    words, messages, hits = random.Random(number), [SYSTEM], 0
    for turn in range(TURNS):
        messages.append({"role": "user", "content": salt + " ".join(words.choices(CORPUS.split(), k=40))})
        body = {"model": "routed", "messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        if streams := number % 2:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        reply = send(services[(number + turn) % len(services)], "/v1/chat/completions", body)
        assert reply.status == 200, reply.data
        usage = (reply.events()[-1] if streams else reply.json())["usage"]
        assert usage["completion_tokens"] == 8
        hits += usage["prompt_tokens_details"]["cached_tokens"]
        messages.append({"role": "assistant", "content": " ".join(words.choices(CORPUS.split(), k=8))})
    return hits


def ended(replica):
    return [line for line in replica.log_lines() if line["message"] == "Request ended"]


def test_chats_keep_nine_tenths_of_one_replicas_prefix_hits(fleet):
    def hits(services, salt):
        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(lambda number: chat(services, number, salt), range(CHATS)))

    services = [replica.service for replica in fleet.replicas.values()]
    before = [len(ended(replica)) for replica in fleet.replicas.values()]
    routed = hits([fleet.front], "1")
    shares = [len(ended(replica)) - count for replica, count in zip(fleet.replicas.values(), before, strict=True)]
    alone, in_turn = hits(services[:1], "2"), hits(services, "3")
    print(f"Prefix hits: {alone} on one replica, {routed} behind the router with {shares} requests, {in_turn} in turn")
    assert all(shares) and sum(shares) == CHATS * TURNS
    assert in_turn < 0.5 * alone < 0.9 * alone <= routed


def test_no_request_fails_through_a_canary_a_promotion_and_a_restart(fleet, client):
    old, new = (client.get_artifact(f"routed:v{number}").digest for number in (1, 2))
    numbers = itertools.count(CHATS)

    def until_each_serves(*artifacts):
        seen = {index: len(ended(replica)) for index, replica in fleet.replicas.items()}

        def done():
            latest = [ended(replica)[seen[index] :][-8:] for index, replica in fleet.replicas.items()]
            return all(len(lines) == 8 and {line["artifact"] for line in lines} == {*artifacts} for lines in latest)

        wait_until(done, interval=0.2)

    with steady_load(lambda: chat([fleet.front], next(numbers), "4"), threads=4) as chats:
        until_each_serves(old)
        fleet.replicas[0].load("routed", "routed:v2", traffic=0.5)
        until_each_serves(old, new)
        fleet.replicas[1].promote("routed")
        until_each_serves(new)
        stopped = fleet.replicas[2].service.process
        fleet.stop(2)
        assert stopped.returncode == 0
        fleet.start(2)
        until_each_serves(new)
    print(f"{len(chats) * TURNS} requests, and none failed")
