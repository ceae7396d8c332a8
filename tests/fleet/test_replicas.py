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
from tests.runtime.support import refused, resident_bytes, runtime, steady_load
from tests.support.services import wait_until
from tests.support.tiny_models import reference_model

pytestmark = pytest.mark.fleet

PROMPT = [1, 40, 50, 60]
ROOM_FOR_ADAPTERS = {"max_lora_rank": 4, "max_virtual_tokens": 2}


@pytest.fixture(scope="module")
def store_url(bucket_url):
    return f"{bucket_url}/replicas"


@pytest.fixture(scope="module")
def replicas(bucket_url, store_url, source, tmp_path_factory):
    """A builder with the first replica, and the second replica. The artifacts `m:0` and `m:1` have those seeds."""
    folder = tmp_path_factory.mktemp("replicas")
    with (
        enginehouse.local(folder / "first", store=store_url, allowed_buckets=bucket_url) as first,
        runtime(store_url, folder / "second", echo=False, pool="default") as second,
    ):
        for seed in (0, 1):
            first.build(source("llama", seed=seed), f"m:{seed}", dtype="float32", **ROOM_FOR_ADAPTERS).wait()
        second.home = folder / "second"
        yield first, second


@pytest.fixture
def pool(replicas):
    """Each test serves a name of its own, so that a replica which lags behind has nothing of the last one's."""
    yield replicas
    for model in replicas[0].list_models():
        replicas[0].unload(model.name, adapters="drop")


def test_weights_that_were_damaged_in_the_local_cache_are_fetched_and_loaded_again(pool, source):
    second = pool[1]
    second.load("cached", "m:0")
    second.unload("cached")
    weights = max(second.home.rglob("objects/*/data"), key=lambda path: path.stat().st_size)
    sound = weights.read_bytes()
    weights.chmod(0o644)
    weights.write_bytes(sound[:-40_000] + bytes(40_000))

    second.load("cached", "m:0")

    result = second.generate("cached", PROMPT, max_tokens=6, ignore_eos=True, generation_logits=True)
    expected = logits_of(reference_model(source("llama", seed=0)), PROMPT, result.token_ids).numpy()
    np.testing.assert_allclose(result.generation_logits, expected, atol=1e-4, rtol=1e-4)
    assert weights.read_bytes() == sound


def test_20_swaps_and_100_adapter_replacements_fail_no_request_and_confuse_none(pool, source, tmp_path):
    bases = [source("llama", seed=seed) for seed in (0, 1)]
    built = [pool[0].get_artifact(f"m:{seed}") for seed in (0, 1)]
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


def test_a_new_adapter_works_everywhere_at_once_and_a_change_within_2_seconds(pool):
    first, second = pool
    first.load("tables", "m:0")

    def table_used(name):
        (result,) = second.generate_many("tables", [PROMPT], prompt_table=name, max_tokens=1, raise_errors=False)
        return result.summary.error.reason if result.summary.error else result.summary.prompt_table

    def seconds_until(name, outcome):
        """Only the pauses count. Each turn also has the replica read the store, so a slow machine slows both alike."""
        turns = 0
        while table_used(name) != outcome and turns < 10:
            turns += 1
            time.sleep(0.2)
            with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
                second.get_model("absent")
        return turns * 0.2

    for number in range(5):
        name, rows = f"table-{number}", np.full((2, 64), number + 1, np.float32)
        assert first.put_prompt_table("tables", name, rows).digest == table_used(name)
        assert seconds_until(name, first.put_prompt_table("tables", name, -rows).digest) < 2
        first.delete_adapter("tables", name)
        assert seconds_until(name, "ADAPTER_NOT_FOUND") < 2


def test_an_adapter_is_put_from_a_bucket(pool, s3_url, source, tmp_path):
    tuned, bucket = make_lora(source("llama", seed=0), tmp_path / "lora"), Store(s3_url, tmp_path / "cache").backend
    for path in (tmp_path / "lora").iterdir():
        bucket.write(f"trained/{path.name}", path.read_bytes())
    pool[0].load("adapted", "m:0")
    pool[0].put_lora("adapted", "a", f"{s3_url}/trained")
    assert_matches(pool[0].generate("adapted", PROMPT, lora="a", **GREEDY), tuned, PROMPT)


def test_models_serve_on_while_the_store_is_down(replicas, store_url, proxy, source, tmp_path):
    with runtime(store_url, tmp_path, echo=False) as own:
        own.load("m", "m:0")
        proxy.allowance = 0
        wait_until(lambda: "Cannot follow the pool" in own.service.log.read_text())
        assert_matches(own.generate("m", PROMPT, **GREEDY), reference_model(source("llama", seed=0)), PROMPT)
        proxy.allowance = float("inf")
        own.unload("m", adapters="drop")
        assert own.list_models() == []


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


def test_5000_requests_with_cancels_and_dropped_clients_leave_nothing_behind(replicas, store_url, source, tmp_path):
    built = replicas[0].build(source("llama"), "plain", dtype="float32", verify=False).wait()
    # On a local copy, since the S3 client's threads and buffers would count as the front's memory.
    remote, local = (Store(url, tmp_path / "cache") for url in (store_url, str(tmp_path / "store")))
    artifact = remote.artifacts.get(built.reference)
    remote.blobs.materialize(artifact.manifest.files, tmp_path / "files")
    local.blobs.put(artifact.manifest.files, tmp_path / "files")
    local.artifacts.register(artifact.manifest, artifact.name, artifact.origin, artifact.verification)
    chance, memory = random.Random(0), []
    with runtime(tmp_path / "store", tmp_path, echo=False) as replica:
        replica.load("m", built, device="cpu", kv_cache_tokens=1024)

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
