"""Loading, swapping, unloading and listing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from enginehouse.v1 import runtime_pb2, runtime_pb2_grpc
from service_core.store import Store
from service_core.store.pools import ModelRecord, Pool
from tests.runtime.support import alive, refused, runtime, steady_load
from tests.support.services import wait_until


@pytest.fixture(scope="module")
def kept(client, artifacts, tmp_path_factory):
    with runtime(client.home / "store", tmp_path_factory.mktemp("models")) as kept:
        yield kept


@pytest.fixture
def own(kept):
    """A runtime with the echo executor, and no models or faults."""
    yield kept
    for fault in kept.faults.iterdir():
        fault.unlink()
    for model in kept.list_models():
        kept.unload(model.name, adapters="drop")


def test_a_model_describes_itself(client, serve):
    served = serve("t5")
    model = client.get_model(served.name)
    assert (model.state, model.artifact, model.backend) == ("ready", served.artifact.reference, "native")
    assert (model.vocab_size, model.hidden_size, model.encoder_decoder, model.chat) == (320, 64, True, False)
    assert (model.defaults["temperature"], model.defaults["end_ids"]) == (0, [1])
    assert model.limits.max_seq_len == served.artifact.limits.max_seq_len


@pytest.mark.slow
def test_models_are_listed_in_pages_and_return_after_a_restart(start, artifacts):
    echo = start(pool="lasting")
    for name, artifact in (("c", "first"), ("a", "second"), ("b", "first"), ("gone", "first")):
        echo.load(name, artifact, max_batch_size=3)
    echo.unload("gone")
    with grpc.insecure_channel(echo.runtime_address) as channel:
        list_models = runtime_pb2_grpc.RuntimeServiceStub(channel).ListModels
        first = list_models(runtime_pb2.ListModelsRequest(page_size=2))
        last = list_models(runtime_pb2.ListModelsRequest(page_size=2, page_token=first.next_page_token))
        with pytest.raises(grpc.RpcError, match="page_token"):
            list_models(runtime_pb2.ListModelsRequest(page_token="made up"))
    assert [[model.name for model in page.models] for page in (first, last)] == [["a", "b"], ["c"]]
    assert not last.next_page_token

    echo.service.process.kill()
    again = start(pool="lasting")
    assert again.generate("a", [50], max_tokens=1).summary.artifact == artifacts["second"].digest
    assert [(model.name, model.options) for model in again.list_models()] == [
        (name, {"max_batch_size": 3}) for name in "abc"
    ]


def test_bad_loads_change_nothing(own):
    own.load("first")
    with refused("INVALID_ARGUMENT", "INVALID_NAME", "../x"):
        own.load("../x", "first")
    with refused("NOT_FOUND", "ARTIFACT_NOT_FOUND", "missing"):
        own.load("missing")
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "options.memory_fraction"):
        own.load("first", memory_fraction=2)
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "adapters", "keep"):
        own.load("first", adapters="maybe")
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        own.unload("missing")
    assert [(model.name, model.state) for model in own.list_models()] == [("first", "ready")]


def test_running_requests_outlast_a_swap_and_an_unload(own, artifacts):
    own.load("m", "first", max_batch_size=3)
    old_worker = own.worker_pid("m")
    assert own.load("m", "first").state == "ready"
    assert own.worker_pid("m") == old_worker

    old = own.stream("m", [50], max_tokens=300)
    before = next(old)
    swapped = own.load("m", "second")
    assert (swapped.previous_artifact, swapped.options) == (artifacts["first"].reference, {"max_batch_size": 3})
    new = own.stream("m", [50], max_tokens=300)
    after = next(new)
    own.unload("m")
    for deltas, name in (([before, *old], "first"), ([after, *new], "second")):
        assert sum(len(delta.token_ids) for delta in deltas) == 300
        assert deltas[-1].summary.artifact == artifacts[name].digest
    assert not alive(old_worker) and not alive(own.worker_pid("m"))
    assert not list(own.faults.parent.glob("runtime/*/model-*"))
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        own.generate("m", [50])


def test_a_rollback_restores_the_options_too(own, artifacts):
    own.load("m", "first")
    own.load("m", "second", attention_window=4)
    model = own.rollback("m")
    assert (model.artifact, model.options) == (artifacts["first"].reference, {})
    own.load("m", "second", max_batch_size=3)
    own.load("m", "second", attention_window=4)
    model = own.rollback("m")
    assert (model.artifact, model.options) == (artifacts["second"].reference, {"max_batch_size": 3})


@pytest.mark.parametrize("room", ["room-for-both", "room-for-one"])
def test_no_request_fails_through_a_failed_swap_a_good_one_and_a_rollback(own, artifacts, room):
    (own.faults / room).touch()
    own.load("m", "first")
    with steady_load(lambda: own.generate("m", [50], max_tokens=5)) as results:
        (own.faults / "broken-2000").touch()
        with refused("INTERNAL", "UNEXPECTED_ERROR", "this model is broken"):
            own.load("m", "second")
        assert own.generate("m", [50], max_tokens=1).summary.artifact == artifacts["first"].digest
        (own.faults / "broken-2000").unlink()
        own.load("m", "second")
        wait_until(lambda: artifacts["second"].digest in [result.summary.artifact for result in results])
        assert own.rollback("m").artifact == artifacts["first"].reference
    assert {tuple(result.token_ids) for result in results} == {(50,) * 5}


def test_a_swap_neither_shrinks_the_cache_nor_lowers_kv_cache_tokens(own, artifacts):
    (own.faults / "room-for-one-cache").touch()
    own.load("m", "first")
    with steady_load(lambda: own.generate("m", [50], max_tokens=5)) as results:
        assert own.load("m", "second").limits.max_seq_len == 2000
        with refused("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "kv_cache_tokens: only 5000 fit"):
            own.load("m", "first", kv_cache_tokens=6000)
    assert {tuple(result.token_ids) for result in results} == {(50,) * 5}
    model = own.get_model("m")
    assert (model.state, model.artifact, model.limits.max_seq_len) == ("ready", artifacts["second"].reference, 2000)


def test_a_model_that_does_not_fit_beside_another_is_refused(own):
    (own.faults / "room-for-one").touch()
    own.load("first")
    with refused("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY"):
        own.load("second")
    assert [model.name for model in own.list_models()] == ["first"]


@pytest.mark.slow
def test_replicas_converge_and_one_that_cannot_load_keeps_the_old_model(start, artifacts):
    one, other = start(pool="shared"), start(pool="shared")
    one.load("m", "first")
    assert other.generate("m", [50], max_tokens=1).token_ids == [50]

    (other.faults / "broken-2000").touch()
    one.load("m", "second")
    model = wait_until(lambda: (model := other.get_model("m")).error and model)
    assert (model.state, model.artifact) == ("ready", artifacts["first"].reference)
    (other.faults / "broken-2000").unlink()
    model = wait_until(lambda: (model := other.get_model("m")).error is None and model)
    assert model.artifact == artifacts["second"].reference

    other.unload("m")
    wait_until(lambda: not one.list_models() and not alive(one.worker_pid("m")))


def test_racing_loads_and_unloads_leave_one_worker(own):
    def churn(number):
        for turn in range(4):
            own.load("m", ("first", "second")[(number + turn) % 2])
        if number == 0:
            own.unload("m")
            own.load("m", "first")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert own.generate("m", [50], max_tokens=1).token_ids == [50]
    pids = [line["worker_pid"] for line in own.log_lines() if "worker_pid" in line]
    wait_until(lambda: sum(map(alive, pids)) == 1)


def test_a_swap_must_decide_about_adapters(client, source):
    for name, config, length in (("base", {}, 4), ("tuned", {"seed": 1}, 4), ("narrow", {}, 1)):
        client.build(source("llama", **config), f"swap:{name}", max_virtual_tokens=length, verify=False).wait()
    client.load("swap", "swap:base")
    client.put_prompt_table("swap", "tone", np.ones((2, 64), np.float32))
    with refused("FAILED_PRECONDITION", "ADAPTERS_DO_NOT_FIT", "tone"):
        client.load("swap", "swap:narrow")
    with refused("FAILED_PRECONDITION", "ADAPTERS_UNDECIDED", "tone"):
        client.load("swap", "swap:tuned")
    client.load("swap", "swap:tuned", adapters="keep")
    assert client.generate("swap", [50], prompt_table="tone", max_tokens=1).summary.prompt_table
    client.rollback("swap")
    client.load("swap", "swap:narrow", adapters="drop")
    assert client.list_adapters("swap") == []
    client.unload("swap")


def test_adapters_outlast_an_unload_unless_dropped(client, serve, source):
    served, rows = serve(max_virtual_tokens=4), np.ones((2, 64), np.float32)
    client.build(source("llama", seed=1), "resting:other", max_virtual_tokens=4, verify=False).wait()
    client.load("resting", served.name)
    table = client.put_prompt_table("resting", "tone", rows)
    assert client.unload("resting") == 1

    def states(**options):
        return [model.state for model in client.list_models(**options) if model.name == "resting"]

    assert (states(), states(include_unloaded=True), client.list_adapters("resting")) == ([], ["unloaded"], [table])
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        client.generate("resting", [50], prompt_table="tone")
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        client.put_prompt_table("resting", "more", rows)
    with refused("FAILED_PRECONDITION", "ADAPTERS_UNDECIDED", "tone"):
        client.load("resting", "resting:other")
    client.load("resting", served.name)
    assert client.generate("resting", [50], prompt_table="tone", max_tokens=1).summary.prompt_table == table.digest

    assert (client.unload("resting"), client.unload("resting", adapters="drop")) == (1, 0)
    assert states(include_unloaded=True) == []


def test_a_change_that_another_replica_undoes_is_noticed_where_versions_follow_content(tmp_path, monkeypatch):
    store = Store(str(tmp_path / "store"), tmp_path / "cache")
    stat = store.backend.stat
    # As S3's ETags do.
    monkeypatch.setattr(store.backend, "stat", lambda key: stat(key)._replace(version=store.backend.read(key)))

    async def scenario():
        one, other = Pool(store, "p"), Pool(store, "p")
        await one.update("m", lambda _: ModelRecord(artifact="a"))
        await one.refresh()
        await one.update("m", lambda _: ModelRecord(artifact="b"))
        await other.update("m", lambda _: ModelRecord(artifact="a"))
        await one.refresh()
        return one.records["m"].artifact

    assert asyncio.run(scenario()) == "a"


def test_a_bare_digest_is_not_taken_for_something_to_build(echo, artifacts):
    with refused("NOT_FOUND", "ARTIFACT_NOT_FOUND", f"Write NAME@{artifacts['first'].digest}"):
        echo.load("by-digest", artifacts["first"].digest)
