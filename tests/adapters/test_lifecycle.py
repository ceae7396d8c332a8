"""Putting, replacing, listing and deleting adapters while a model serves, and what survives swaps and restarts."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import enginehouse
from tests.adapters.peft_models import ENABLED, GREEDY, assert_matches, load_peft, make_lora, make_table
from tests.support.services import wait_until

# Several pages, so that there is a prefix to reuse.
PROMPT = list(range(3, 73))


def make(kind, base, folder, seed):
    return make_lora(base, folder, seed) if kind == "lora" else make_table(base, folder, 32, seed)


def not_found(call, *arguments, **options):
    with pytest.raises(enginehouse.Error) as caught:
        call(*arguments, **options)
    assert caught.value.code == grpc.StatusCode.NOT_FOUND
    return caught.value.reason


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "prompt_table"])
def test_replacing_under_load_mixes_nothing(client, serve, tmp_path, kind):
    served, name, put = serve("llama", **ENABLED), f"replaced-{kind}", getattr(client, f"put_{kind}")
    old_model, new_model = (make(kind, served.folder, tmp_path / str(seed), 100 + seed) for seed in range(2))
    old = put(served.name, name, tmp_path / "0")
    options = GREEDY | {kind: name, "max_tokens": 60}
    results, after = [], set()
    with client.session() as session, ThreadPoolExecutor(1) as pool:
        session.submit(served.name, PROMPT, **options)
        session.submit(served.name, PROMPT, **options | {"max_tokens": 200})
        replacing = None
        for result in session.results():
            results.append(result)
            replacing = replacing or pool.submit(put, served.name, name, tmp_path / "1")
            if len(after) < 3:
                replaced = replacing.done()
                request = session.submit(served.name, PROMPT, **options)
                after |= {request} if replaced else set()
    new = replacing.result()
    assert (old.version, new.version) == (1, 2)

    used = {result.request_id: getattr(result.summary, kind) for result in results}
    assert used[0] == used[1] == old.digest
    assert {used[request] for request in after} == {new.digest}
    for result in results:
        assert_matches(result, old_model if used[result.request_id] == old.digest else new_model, PROMPT)
    reused = [result.summary.cached_tokens for result in results if used[result.request_id] == new.digest]
    assert min(reused) == 0 < max(reused)


def test_deleting_lets_running_requests_finish(client, serve, tmp_path):
    served = serve("llama", **ENABLED)
    model = make_lora(served.folder, tmp_path, 110)
    client.put_lora(served.name, "deleted", tmp_path)
    with client.session() as session:
        session.submit(served.name, PROMPT, lora="deleted", **GREEDY | {"max_tokens": 400})
        session.submit(served.name, PROMPT, lora="deleted", **GREEDY)
        results = session.results()
        next(results)
        client.delete_adapter(served.name, "deleted")
        assert not_found(client.generate, served.name, PROMPT, lora="deleted") == "ADAPTER_NOT_FOUND"
        assert_matches(next(results), model, PROMPT)
    assert not_found(client.get_adapter, served.name, "deleted") == "ADAPTER_NOT_FOUND"
    assert not_found(client.delete_adapter, served.name, "deleted") == "ADAPTER_NOT_FOUND"
    assert not_found(client.list_adapters, "no-such-model") == "MODEL_NOT_FOUND"


def test_a_listing_describes_each_adapter(client, serve, tmp_path):
    served = serve("llama", **ENABLED)
    make_lora(served.folder, tmp_path, 120, target_modules=["up_proj", "q_proj"], rank_pattern={"q_proj": 9})
    put = client.put_lora(served.name, "listed", tmp_path)
    assert (put.kind, put.version, put.rank, put.residency) == ("lora", 1, 9, "store")
    assert list(put.targets) == ["attn_q", "mlp_gate"]
    assert put in client.list_adapters(served.name, "lora")
    assert put not in client.list_adapters(served.name, "prompt_table")
    client.generate(served.name, PROMPT, lora="listed", max_tokens=1)
    wait_until(lambda: client.get_adapter(served.name, "listed").residency == "device")


def test_a_digest_names_one_version_and_can_bring_it_back(client, serve, tmp_path):
    served = serve("llama", **ENABLED)
    first = make_lora(served.folder, tmp_path / "first", 130, use_dora=True)
    make_lora(served.folder, tmp_path / "second", 131)
    digest = client.put_lora(served.name, "rolled", tmp_path / "first").digest
    client.put_lora(served.name, "rolled", tmp_path / "second")
    assert not_found(client.generate, served.name, PROMPT, lora=f"rolled@{digest}") == "ADAPTER_VERSION_NOT_FOUND"
    assert client.put_lora(served.name, "rolled", digest).version == 3
    assert_matches(client.generate(served.name, PROMPT, lora=f"rolled@{digest}", **GREEDY), first, PROMPT)
    assert not_found(client.put_lora, served.name, "rolled", "sha256:" + "0" * 64) == "SOURCE_NOT_FOUND"


def test_a_swap_keeps_or_drops_adapters_as_told(client, serve, source, tmp_path):
    served, other = serve("llama", **ENABLED), source("llama", seed=1)
    client.build(other, "other-weights", dtype="float32", verify=False, **ENABLED).wait()
    client.build(served.folder, "low-rank", dtype="float32", verify=False, max_lora_rank=2).wait()
    client.load("swapped", artifact=served.name)
    model = make_lora(served.folder, tmp_path, 140, use_dora=True)
    client.put_lora("swapped", "dora", tmp_path)
    with pytest.raises(enginehouse.Error, match=r"keep.* or .*drop"):
        client.load("swapped", artifact="other-weights")
    with pytest.raises(enginehouse.Error, match=r"dora.*above max_lora_rank=2"):
        client.load("swapped", artifact="low-rank")
    assert_matches(client.generate("swapped", PROMPT, lora="dora", **GREEDY), model, PROMPT)

    client.load("swapped", artifact="other-weights", adapters="keep")
    assert_matches(client.generate("swapped", PROMPT, lora="dora", **GREEDY), load_peft(other, tmp_path), PROMPT)
    client.load("swapped", artifact=served.name, adapters="drop")
    assert client.list_adapters("swapped") == []
    client.unload("swapped", adapters="drop")


@pytest.mark.slow
def test_adapters_survive_garbage_collection_and_a_restart(source, tmp_path):
    base = source("llama")
    lora, table = make_lora(base, tmp_path / "lora", use_dora=True), make_table(base, tmp_path / "table", 4)
    with enginehouse.local(tmp_path / "home", allowed_roots=[tmp_path]) as client:
        client.build(base, "model", dtype="float32", verify=False, **ENABLED).wait()
        client.load("model")
        client.put_lora("model", "lora", tmp_path / "lora")
        client.put_prompt_table("model", "table", tmp_path / "table")
        before = client.list_adapters("model")
        client.collect_garbage(min_age_seconds=0)
    with enginehouse.local(tmp_path / "home") as client:
        assert client.list_adapters("model") == before
        assert_matches(client.generate("model", PROMPT, lora="lora", **GREEDY), lora, PROMPT)
        assert_matches(client.generate("model", PROMPT, prompt_table="table", **GREEDY), table, PROMPT)
