"""Runtime replicas of one pool on S3, under load."""

import itertools
import random
import time

import grpc
import numpy as np
import pytest

import enginehouse
from enginehouse.encoding import encode_request
from enginehouse.v1 import runtime_pb2, runtime_pb2_grpc
from service_core.store import Store
from tests.adapters.peft_models import GREEDY, assert_matches, load_peft, logits_of, make_lora
from tests.runtime.support import resident_bytes, runtime, steady_load
from tests.support.services import wait_until
from tests.support.tiny_models import reference_model

pytestmark = pytest.mark.fleet

PROMPT = [1, 40, 50, 60]
ROOM_FOR_ADAPTERS = {"max_lora_rank": 4, "max_virtual_tokens": 2}


@pytest.fixture
def pool(s3_url, tmp_path):
    """A builder with the first replica, and the second replica."""
    with (
        enginehouse.local(tmp_path / "first", store=s3_url) as first,
        runtime(s3_url, tmp_path / "second", echo=False, pool="default") as second,
    ):
        yield first, second


def test_weights_that_were_damaged_in_the_local_cache_are_fetched_and_loaded_again(pool, source, tmp_path):
    first, second = pool
    first.build(source("llama"), "m", dtype="float32").wait()
    second.load("m")
    second.unload("m")
    weights = max((tmp_path / "second").rglob("objects/*/data"), key=lambda path: path.stat().st_size)
    sound = weights.read_bytes()
    weights.chmod(0o644)
    weights.write_bytes(sound[:-40_000] + bytes(40_000))

    second.load("m")

    result = second.generate("m", PROMPT, max_tokens=6, ignore_eos=True, generation_logits=True)
    expected = logits_of(reference_model(source("llama")), PROMPT, result.token_ids).numpy()
    np.testing.assert_allclose(result.generation_logits, expected, atol=1e-4, rtol=1e-4)
    assert weights.read_bytes() == sound


def test_20_swaps_and_100_adapter_replacements_fail_no_request_and_confuse_none(pool, source, tmp_path):
    bases = [source("llama", seed=seed) for seed in (0, 1)]
    built = [pool[0].build(base, f"m:{n}", dtype="float32", **ROOM_FOR_ADAPTERS).wait() for n, base in enumerate(bases)]
    loras = [tmp_path / f"lora-{seed}" for seed in range(3)]
    for seed, folder in enumerate(loras):
        make_lora(bases[0], folder, seed)
    pool[0].load("m", built[0])
    folders = {pool[0].put_lora("m", "tuned", loras[0]).digest: loras[0]}
    turns = itertools.cycle(itertools.product(pool, ("tuned", None, "tuned")))

    def ask():
        replica, lora = next(turns)
        return replica.generate("m", PROMPT, lora=lora, max_tokens=6, ignore_eos=True, generation_logits=True)

    with steady_load(ask) as results:
        for step in range(100):
            if step % 5 == 0:
                pool[step % 2].load("m", built[(step // 5 + 1) % 2], adapters="keep")
            folder = loras[(step + 1) % 3]
            folders[pool[step // 2 % 2].put_lora("m", "tuned", folder).digest] = folder

    base_of = {artifact.digest: base for artifact, base in zip(built, bases, strict=True)}
    versions = {}
    for result in results:
        versions.setdefault((result.summary.artifact, result.summary.lora), []).append(result)
    assert len(versions) == 8
    for (artifact, lora), answers in versions.items():
        model = load_peft(base_of[artifact], folders[lora]) if lora else reference_model(base_of[artifact])
        expected = logits_of(model, PROMPT, answers[0].token_ids).numpy()
        for answer in answers:
            assert answer.token_ids == expected.argmax(-1).tolist()
            np.testing.assert_allclose(answer.generation_logits, expected, atol=1e-4, rtol=1e-4)
    print(f"{len(results)} requests")


def test_a_new_adapter_works_everywhere_at_once_and_a_change_within_2_seconds(pool, source):
    first, second = pool
    first.build(source("llama"), "m", verify=False, **ROOM_FOR_ADAPTERS).wait()
    first.load("m")

    def table_used(name):
        (result,) = second.generate_many("m", [PROMPT], prompt_table=name, max_tokens=1, raise_errors=False)
        return result.summary.error.reason if result.summary.error else result.summary.prompt_table

    def seconds_until(name, outcome):
        began = time.monotonic()
        wait_until(lambda: table_used(name) == outcome)
        return time.monotonic() - began

    delays = []
    for number in range(5):
        name, rows = f"table-{number}", np.full((2, 64), number + 1, np.float32)
        assert first.put_prompt_table("m", name, rows).digest == table_used(name)
        delays.append(seconds_until(name, first.put_prompt_table("m", name, -rows).digest))
        first.delete_adapter("m", name)
        delays.append(seconds_until(name, "ADAPTER_NOT_FOUND"))
    print(f"slowest change: {max(delays):.2f} s")
    assert max(delays) < 2


def test_an_adapter_is_put_from_a_bucket(s3_url, source, tmp_path):
    tuned, bucket = make_lora(source("llama"), tmp_path / "lora"), Store(s3_url, tmp_path / "cache").backend
    for path in (tmp_path / "lora").iterdir():
        bucket.write(f"trained/{path.name}", path.read_bytes())
    with enginehouse.local(tmp_path / "home", allowed_buckets=s3_url) as client:
        client.build(source("llama"), "m", dtype="float32", verify=False, **ROOM_FOR_ADAPTERS).wait()
        client.load("m")
        client.put_lora("m", "a", f"{s3_url}/trained")
        assert_matches(client.generate("m", PROMPT, lora="a", **GREEDY), tuned, PROMPT)


def test_models_serve_on_while_the_store_is_down(proxy, s3_url, source, tmp_path):
    with enginehouse.local(tmp_path, store=s3_url) as client:
        client.build(source("llama"), "m", verify=False).wait()
        client.load("m")
        expected = client.generate("m", PROMPT, max_tokens=5).token_ids
        proxy.allowance = 0
        wait_until(lambda: "Cannot follow the pool" in client.runtime.log.read_text())
        assert client.generate("m", PROMPT, max_tokens=5).token_ids == expected
        proxy.allowance = float("inf")
        client.unload("m", adapters="drop")
        assert client.list_models() == []


def _abandon_some(address, chance):
    """Fifty requests on a connection of their own: some are cancelled, and one connection in three is dropped."""
    submissions = [
        {
            "request_id": number,
            "whole": chance.random() < 0.2,
            "request": encode_request(
                "m",
                [chance.randrange(3, 300) for _ in range(chance.randint(1, 60))],
                max_tokens=chance.randint(1, 30),
                **chance.choice([{}, {"temperature": 1, "n": 2}, {"stop": ["e"]}, {"generation_logits": True}]),
            ),
        }
        for number in range(50)
    ]
    cancels, pause, drop = chance.sample(range(50), 20), chance.random() / 20, chance.random() < 1 / 3

    def messages():
        yield runtime_pb2.GenerateRequest(submissions=submissions, cancels=cancels[:5])
        time.sleep(pause)
        yield runtime_pb2.GenerateRequest(cancels=cancels[5:])

    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        call = runtime_pb2_grpc.RuntimeServiceStub(channel).Generate(messages())
        responses = itertools.islice(call, chance.randint(1, 3) if drop else None)
        ended = [delta for response in responses for delta in response.deltas if delta.HasField("summary")]
    assert not any(delta.summary.HasField("error") for delta in ended)
    assert drop or sorted(delta.request_id for delta in ended) == list(range(50))


def test_5000_requests_with_cancels_and_dropped_clients_leave_nothing_behind(client, source, tmp_path):
    client.build(source("llama"), "m", dtype="float32", verify=False).wait()
    chance, memory = random.Random(0), []
    with runtime(client.home / "store", tmp_path, echo=False) as replica:
        replica.load("m", device="cpu", kv_cache_tokens=1024)

        def all_free():
            stats = replica.get_model("m").stats
            return (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.total_pages)

        for _ in range(5):
            for _ in range(20):
                _abandon_some(replica.runtime_address, chance)
            wait_until(all_free)
            memory.append([resident_bytes(pid) >> 20 for pid in (replica.service.process.pid, replica.worker_pid("m"))])
        print(f"MiB of front and worker after each 1,000: {memory}")
        assert replica.get_model("m").stats.preemptions > 0
        wait_until(lambda: not list(tmp_path.glob("runtime/*/*.npy")))
        assert [line for line in replica.log_lines() if line["level"] != "info"] == []
    assert (np.subtract(memory[-1], memory[1]) < 10).all()
