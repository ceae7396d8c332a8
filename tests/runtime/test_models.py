"""Loading, swapping, unloading and listing."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from enginehouse.v1 import runtime_pb2, runtime_pb2_grpc
from service_core.store import Store
from service_core.store.pools import ModelRecord, Pool
from tests.runtime.support import alive, refused, runtime, steady_load
from tests.support.services import wait_until


def test_a_model_describes_itself(client, serve):
    served = serve("t5")
    model = client.get_model(served.name)
    assert (model.state, model.artifact, model.backend) == ("ready", served.artifact.reference, "native")
    assert (model.vocab_size, model.hidden_size, model.encoder_decoder, model.chat) == (320, 64, True, False)
    assert (model.defaults["temperature"], model.defaults["end_ids"]) == (0, [1])
    assert model.limits.max_seq_len == served.artifact.limits.max_seq_len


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


def test_bad_loads_change_nothing(echo):
    with refused("INVALID_ARGUMENT", "INVALID_NAME", "../x"):
        echo.load("../x", "first")
    with refused("NOT_FOUND", "ARTIFACT_NOT_FOUND", "missing"):
        echo.load("missing")
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "options.memory_fraction"):
        echo.load("first", memory_fraction=2)
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "adapters", "keep"):
        echo.load("first", adapters="maybe")
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        echo.unload("missing")
    assert [(model.name, model.state) for model in echo.list_models()] == [("first", "ready")]


def test_running_requests_outlast_a_swap_and_an_unload(start, artifacts):
    echo = start()
    echo.load("m", "first", max_batch_size=3)
    old_worker = echo.worker_pid("m")
    assert echo.load("m", "first").state == "ready"
    assert echo.worker_pid("m") == old_worker

    old = echo.stream("m", [50], max_tokens=300)
    before = next(old)
    swapped = echo.load("m", "second")
    assert (swapped.previous_artifact, swapped.options) == (artifacts["first"].reference, {"max_batch_size": 3})
    new = echo.stream("m", [50], max_tokens=300)
    after = next(new)
    echo.unload("m")
    for deltas, name in (([before, *old], "first"), ([after, *new], "second")):
        assert sum(len(delta.token_ids) for delta in deltas) == 300
        assert deltas[-1].summary.artifact == artifacts[name].digest
    assert not alive(old_worker) and not alive(echo.worker_pid("m"))
    assert not list(echo.faults.parent.glob("runtime/*/model-*"))
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        echo.generate("m", [50])


def test_a_rollback_restores_the_options_too(start, artifacts):
    echo = start()
    echo.load("m", "first")
    echo.load("m", "second", attention_window=4)
    model = echo.rollback("m")
    assert (model.artifact, model.options) == (artifacts["first"].reference, {})
    echo.load("m", "second", max_batch_size=3)
    echo.load("m", "second", attention_window=4)
    model = echo.rollback("m")
    assert (model.artifact, model.options) == (artifacts["second"].reference, {"max_batch_size": 3})


@pytest.mark.parametrize("room", ["room-for-both", "room-for-one"])
def test_no_request_fails_through_a_failed_swap_a_good_one_and_a_rollback(start, artifacts, room):
    echo = start()
    (echo.faults / room).touch()
    echo.load("m", "first")
    with steady_load(lambda: echo.generate("m", [50], max_tokens=5)) as results:
        (echo.faults / "broken-2000").touch()
        with refused("INTERNAL", "UNEXPECTED_ERROR", "this model is broken"):
            echo.load("m", "second")
        assert echo.generate("m", [50], max_tokens=1).summary.artifact == artifacts["first"].digest
        (echo.faults / "broken-2000").unlink()
        echo.load("m", "second")
        wait_until(lambda: artifacts["second"].digest in [result.summary.artifact for result in results])
        assert echo.rollback("m").artifact == artifacts["first"].reference
    assert {tuple(result.token_ids) for result in results} == {(50,) * 5}


def test_a_swap_neither_shrinks_the_cache_nor_lowers_kv_cache_tokens(start, artifacts):
    echo = start()
    (echo.faults / "room-for-one-cache").touch()
    echo.load("m", "first")
    with steady_load(lambda: echo.generate("m", [50], max_tokens=5)) as results:
        assert echo.load("m", "second").limits.max_seq_len == 2000
        with refused("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "kv_cache_tokens: only 5000 fit"):
            echo.load("m", "first", kv_cache_tokens=6000)
    assert {tuple(result.token_ids) for result in results} == {(50,) * 5}
    model = echo.get_model("m")
    assert (model.state, model.artifact, model.limits.max_seq_len) == ("ready", artifacts["second"].reference, 2000)


def test_a_model_that_does_not_fit_beside_another_is_refused(start):
    echo = start()
    (echo.faults / "room-for-one").touch()
    echo.load("first")
    with refused("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY"):
        echo.load("second")
    assert [model.name for model in echo.list_models()] == ["first"]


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


def test_racing_loads_and_unloads_leave_one_worker(start):
    echo = start()

    def churn(number):
        for turn in range(4):
            echo.load("m", ("first", "second")[(number + turn) % 2])
        if number == 0:
            echo.unload("m")
            echo.load("m", "first")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert echo.generate("m", [50], max_tokens=1).token_ids == [50]
    pids = [line["worker_pid"] for line in echo.log_lines() if "worker_pid" in line]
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


def without_weights(folder, names):
    return [name for name in names if Path(folder, name).stat().st_size > 200_000]


@pytest.fixture
def store_copy(client, artifacts, tmp_path):
    """A store that a test may damage."""
    return shutil.copytree(client.home / "store", tmp_path / "store", ignore=without_weights)


def test_a_corrupted_blob_is_never_served(store_copy, artifacts, tmp_path):
    (file,) = [file for file in artifacts["first"].files if file.path == "generation.json"]
    blob = store_copy / "blobs" / file.digest.replace(":", "/")
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes().replace(b"2", b"3"))
    with runtime(store_copy, tmp_path / "home") as echo:
        with refused("DATA_LOSS", "BLOB_CORRUPTED", "generation.json"):
            echo.load("first")
        assert echo.list_models() == []


@pytest.mark.parametrize("damaged", [pytest.param(0, id="index"), pytest.param(-1, id="value")])
def test_corrupted_weights_are_never_served_whether_or_not_a_worker_can_load_them(client, serve, tmp_path, damaged):
    served = serve("llama")
    store = shutil.copytree(client.home / "store", tmp_path / "store", ignore=without_weights)
    for file in served.artifact.files:
        blob = Path("blobs", file.digest.replace(":", "/"))
        content = bytearray((client.home / "store" / blob).read_bytes())
        content[damaged] ^= file.path.endswith(".safetensors")
        (store / blob).unlink(missing_ok=True)
        (store / blob).write_bytes(content)
    with runtime(store, tmp_path / "home", echo=False) as own:
        with refused("DATA_LOSS", "BLOB_CORRUPTED", "rank0.safetensors"):
            own.load(served.name)
        assert own.list_models() == []


def test_a_newer_or_damaged_record_is_refused_alone_and_can_be_removed(store_copy, tmp_path):
    with runtime(store_copy, tmp_path / "home", pool="p") as echo:
        echo.load("first")
        (store_copy / "records/pools/p/newer.json").write_text(json.dumps({"format_version": 3, "value": {}}))
        with refused("FAILED_PRECONDITION", "FORMAT_TOO_NEW", "version 3", "version 2"):
            echo.generate("newer", [50])
        record = store_copy / "records/pools/p/first.json"
        later, cut = record.with_name("later.json"), record.with_name("cut.json")
        later.write_text(record.read_text().replace('"options":{', '"options":{"turbo":true'))
        with refused("FAILED_PRECONDITION", "FORMAT_TOO_NEW", "turbo"):
            echo.generate("later", [50])
        cut.write_text(record.read_text()[:50])
        with refused("DATA_LOSS", "RECORD_CORRUPTED", 'adapters="drop"'):
            echo.unload("cut")
        echo.unload("cut", adapters="drop")
        assert not cut.exists()
        assert echo.generate("first", [50], max_tokens=1).token_ids == [50]


def test_a_bare_digest_is_not_taken_for_something_to_build(echo, artifacts):
    with refused("NOT_FOUND", "ARTIFACT_NOT_FOUND", f"Write NAME@{artifacts['first'].digest}"):
        echo.load("by-digest", artifacts["first"].digest)
