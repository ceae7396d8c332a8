"""Ranks that die, hang or cannot load, and what they leave open."""

import ipaddress
import os
import signal
from pathlib import Path

import pytest

from model_executors.protocol import Decoding, Request, TensorFile
from tests.native.driving import Driver, convert
from tests.runtime.support import ENDLESS, LONG_CONTEXT, alive, process_fields, refused, runtime
from tests.support.services import wait_until

TWO = {"device": "cpu", "ranks": 2}
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def artifact(serve):
    return serve(config=LONG_CONTEXT).artifact.reference


@pytest.fixture(scope="module")
def own(client, tmp_path_factory):
    """A runtime whose environment names an interface that ranks must not use. It does not exist."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "absent0")
        with runtime(client.home / "store", tmp_path_factory.mktemp("own"), echo=False, hang_seconds=8) as own:
            patch.undo()
            yield own


def children(pid):
    """In the order of their start, which is that of the ranks."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            fields = process_fields(folder.name)
        except OSError:
            continue
        if int(fields[1]) == pid:
            found.append((int(fields[19]), int(folder.name)))
    return [child for _, child in sorted(found)]


def local_addresses(pid):
    """Of the process's TCP and UDP sockets."""
    links = {str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [table for name in ("tcp", "tcp6", "udp", "udp6") if (table := Path("/proc/net", name)).exists()]
    for row in (line.split() for table in tables for line in table.read_text().splitlines()[1:]):
        if f"socket:[{row[9]}]" in links:
            words = bytes.fromhex(row[1].partition(":")[0])
            yield ipaddress.ip_address(b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rank, sign, words",
    [
        (0, signal.SIGKILL, "Rank 0 has ended"),
        (1, signal.SIGKILL, "Rank 1 has ended"),
        pytest.param(1, signal.SIGSTOP, "no progress", marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_fails_the_requests_and_the_model_starts_again(own, artifact, rank, sign, words):
    name = f"lost-{rank}-{sign.value}"
    own.load(name, artifact, **TWO)
    expected = own.generate(name, [5, 6], max_tokens=4, **GREEDY).token_ids
    ranks = children(own.worker_pid(name))
    victim = own.stream(name, [5, 6], **ENDLESS)
    next(victim)
    os.kill(ranks[rank], sign)
    with refused("UNAVAILABLE", "WORKER_FAILED", words):
        list(victim)
    wait_until(lambda: own.get_model(name).state == "ready" and not any(map(alive, ranks)))
    assert own.generate(name, [5, 6], max_tokens=4, **GREEDY).token_ids == expected
    own.unload(name)


@pytest.mark.slow
def test_ranks_stay_on_loopback_and_end_with_their_model_or_their_parent(own, artifact):
    own.load("watched", artifact, **TWO)
    worker = own.worker_pid("watched")
    ranks = children(worker)
    addresses = [address for pid in (worker, *ranks) for address in local_addresses(pid)]
    assert len(ranks) == 2 and addresses and all(address.is_loopback for address in addresses)

    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: own.worker_pid("watched") != worker and not any(map(alive, ranks)))
    ranks = children(own.worker_pid("watched"))
    own.unload("watched")
    assert len(ranks) == 2 and not any(map(alive, ranks))


def test_a_load_that_fails_says_why(own, artifact):
    with refused("INVALID_ARGUMENT", "INVALID_RANKS", "3 ranks", "4 attention heads"):
        own.load("refused", artifact, device="cpu", ranks=3)
    with refused("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "KV cache"):
        own.load("refused", artifact, memory_fraction=1e-9, **TWO)


@pytest.mark.slow
def test_a_process_with_threads_starts_ranks_too_and_an_unreadable_adapter_fails_alone(client, source, tmp_path):
    """The client's threads rule a fork out, as CUDA's do in a build's verification."""
    before = set(children(os.getpid()))
    executor = convert(source("llama"), tmp_path, max_lora_rank=4)(**TWO)
    try:
        ranks = set(children(os.getpid())) - before
        decoding = Decoding(max_tokens=3)
        absent = TensorFile("sha256:0", str(tmp_path / "absent"))
        failed, served = Driver(executor).run(
            Request(id=1, prompt=[5], decoding=decoding, lora=absent), Request(id=2, prompt=[5], decoding=decoding)
        )
        assert (failed.failure.reason, len(served.tokens[0])) == ("ADAPTER_DAMAGED", 3)
    finally:
        executor.close()
    assert len(ranks) == 2 and not ranks & set(children(os.getpid()))
