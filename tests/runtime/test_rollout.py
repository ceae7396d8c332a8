"""Canaries, history, single options, labels and watching, with the echo executor."""

import json
import os
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.runtime.support import refused, steady_load
from tests.support.http import send
from tests.support.services import wait_until

SESSIONS = [{"prompt": [5], "session_id": f"chat-{number}"} for number in range(200)]


def on_canary(runtime, artifacts, prompts=SESSIONS):
    results = runtime.generate_many("m", prompts, max_tokens=1)
    return {place for place, result in enumerate(results) if result.summary.artifact == artifacts["second"].digest}


def converged(runtime, replicas=2):
    """A replica's note reaches the store some time after its start, and leaves it before its end."""
    return next(update for update in runtime.watch_model("m") if update.converged and len(update.replicas) == replicas)


@pytest.fixture
def name(echo):
    echo.load("m", "first", lora_slots=3)
    yield "m"
    echo.unload("m", adapters="drop")


@pytest.mark.slow
def test_a_canary_takes_its_share_on_every_replica_and_is_promoted_with_no_failed_request(start, artifacts):
    one, other = start(pool="rollout", metrics_listen="127.0.0.1:0"), start(pool="rollout", http_listen="127.0.0.1:0")
    one.load("m", "first")
    with steady_load(lambda: other.generate("m", [5], max_tokens=3).summary.artifact) as answers:
        wait_until(lambda: answers)
        canary = one.load("m", "second", traffic=0.25).canary
        assert (canary.artifact, canary.traffic, canary.state) == (artifacts["second"].reference, 0.25, "ready")
        replicas = converged(one).replicas
        assert [replica.canary_artifact for replica in replicas] == [canary.artifact] * 2
        chosen = on_canary(one, artifacts)
        assert 25 <= len(chosen) <= 75 and on_canary(other, artifacts) == chosen
        unnamed = on_canary(one, artifacts, [[5]] * 200)
        assert 20 <= len(unnamed) <= 85

        with urllib.request.urlopen(f"http://{one.service.addresses['metrics']}/metrics") as page:
            families = {family.name: family for family in text_string_to_metric_families(page.read().decode())}
        counts = {each.labels["side"]: each.value for each in families["enginehouse_rollout_requests"].samples}
        assert counts == {"canary": len(chosen) + len(unnamed), "stable": 400 - len(chosen) - len(unnamed)}

        for place in range(20):
            body = {"model": "m", "prompt": [[5], [6]], "max_tokens": 1, "prompt_cache_key": f"chat-{place}"}
            assert send(other.service, "/v1/completions", body, {"x-request-id": f"http-{place}"}).status == 200
        ended = {line["request_id"]: line["side"] for line in other.log_lines() if "side" in line}
        assert all((ended[f"http-{at}/{row}"] == "canary") == (at in chosen) for at in range(20) for row in (0, 1))

        workers = [replica.worker_pid("m") for replica in (one, other)]
        other.load("m", traffic=0.6)
        converged(one)
        assert on_canary(one, artifacts) > chosen
        model = other.promote("m")
        assert (model.artifact, model.canary) == (canary.artifact, None)
        converged(one)
        assert len(on_canary(one, artifacts)) == 200
        assert [replica.worker_pid("m") for replica in (one, other)] == workers
        wait_until(lambda: artifacts["second"].digest in answers)
    assert set(answers) == {artifact.digest for artifact in artifacts.values()}
    assert one.rollback("m").artifact == artifacts["first"].reference
    one.unload("m")


@pytest.mark.slow
def test_a_replica_that_cannot_run_the_canary_serves_the_stable_version_and_says_why(start, artifacts):
    one, other = start(pool="uneven"), start(pool="uneven")
    one.load("m", "first")
    converged(one)
    (other.faults / "broken-2000").touch()
    one.load("m", "second", traffic=1)
    update = next(update for update in one.watch_model("m") if any(replica.error for replica in update.replicas))
    assert sorted(replica.converged for replica in update.replicas) == [False, True] and not update.converged
    model = other.get_model("m")
    assert (model.state, model.error, model.canary.state) == ("ready", None, "failed")
    assert on_canary(other, artifacts) == set()

    # A canary that never finishes loading ends with its cancellation, and gives way to the stable version.
    one.cancel_canary("m")
    wait_until(lambda: other.get_model("m").canary is None)
    # This waits its turn behind any try that is still under way.
    other.update_model("m", labels={"tried": "yes"})
    (other.faults / "broken-2000").unlink()
    (other.faults / "endless-load").touch()

    def interruptions():
        return [line.get("reason") for line in other.log_lines()].count("CANARY_INTERRUPTED")

    def interrupt_by(end, lora_slots):
        before = interruptions()
        (other.faults / "in-endless-load").unlink(missing_ok=True)
        one.load("m", "second", traffic=0.5, lora_slots=lora_slots)
        wait_until((other.faults / "in-endless-load").exists)
        end()
        wait_until(lambda: interruptions() > before)

    interrupt_by(lambda: one.cancel_canary("m"), 1)
    interrupt_by(lambda: os.kill(other.worker_pid("m"), signal.SIGKILL), 2)
    (other.faults / "endless-load").unlink()
    assert other.generate("m", [5], max_tokens=1).token_ids == [5]
    one.cancel_canary("m")
    other.service.stop()
    assert len(next(one.watch_model("m")).replicas) == 1

    one.unload("m")
    (one.faults / "room-for-one-cache").touch()
    one.load("m", "first")
    with refused("RESOURCE_EXHAUSTED", "NO_ROOM_FOR_CANARY"):
        one.load("m", "second", traffic=0.5)
    assert one.get_model("m").canary is None
    one.unload("m")


def test_a_cancelled_canary_finishes_its_requests_and_leaves_no_trace(echo, name, artifacts):
    assert echo.load(name, "second", traffic=1).canary.options == {"lora_slots": 3}
    for swap in (lambda: echo.load(name, "second", lora_slots=4), lambda: echo.update_model(name, aliases=["a"])):
        with refused("FAILED_PRECONDITION", "CANARY_IN_PROGRESS"):
            swap()
    with refused("NOT_FOUND", "VERSION_NOT_FOUND", "It has: 1."):
        echo.rollback(name, version=7)
    running = echo.stream(name, [5], max_tokens=60)
    next(running)
    model = echo.cancel_canary(name)
    assert (model.canary, model.artifact, model.previous_artifact) == (None, artifacts["first"].reference, "")
    assert on_canary(echo, artifacts) == set()
    summary = list(running)[-1].summary
    assert (summary.artifact, summary.output_tokens) == (artifacts["second"].digest, 60)
    assert [version.version for version in echo.list_model_versions(name)] == [1]


def test_a_canary_that_makes_no_sense_is_refused(echo, name):
    for act in (echo.promote, echo.cancel_canary, lambda name: echo.load(name, traffic=0.9)):
        with refused("FAILED_PRECONDITION", "NO_CANARY"):
            act(name)
    with refused("FAILED_PRECONDITION", "NO_STABLE_VERSION"):
        echo.load("unserved", "second", traffic=0.1)
    for artifact, traffic in [("first", 0.1), ("second", 10), ("second", -0.1), ("second", float("nan"))]:
        with refused("INVALID_ARGUMENT", "INVALID_FIELD", "traffic"):
            echo.load(name, artifact, traffic=traffic)


def test_one_option_changes_and_the_history_is_bounded(client, echo, name, artifacts):
    assert echo.update_model(name, aliases=["a", "rare"]).options == {"lora_slots": 3, "aliases": ["a", "rare"]}
    # Other tests leave records of this name in their own pools.
    records = [path.read_text() for path in (client.home / "store").glob(f"records/pools/*/{name}.json")]
    assert [json.loads(text)["format_version"] for text in records if '"rare"' in text] == [2]
    assert echo.update_model(name, aliases=["c"], reset=["lora_slots"]).options == {"aliases": ["c"]}
    echo.update_model(name, sink_tokens=2, multi_block_mode=True)
    options = echo.update_model(name, sink_tokens=0, lookahead_ngram=2).options
    assert options == {"aliases": ["c"], "executor": {"multi_block_mode": True, "lookahead_ngram": 2}}
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "lora_slot"):
        echo.update_model(name, reset=["lora_slot"])

    echo.load(name, "second")
    model = echo.rollback(name, version=2)
    assert model.artifact == artifacts["first"].reference
    assert model.options == {"lora_slots": 3, "aliases": ["a", "rare"]}
    assert [version.version for version in echo.list_model_versions(name)] == [7, 6, 5, 4, 3, 2]


def test_a_watch_tells_of_each_change_and_ends_with_the_model(echo):
    echo.load("watched", "first")
    updates = echo.watch_model("watched")
    assert next(updates).converged
    echo.update_model("watched", labels={"team": "search"})
    assert any(update.model.labels == {"team": "search"} for update in updates)
    assert [model.name for model in echo.list_models(labels={"team": "search"})] == ["watched"]
    assert "watched" not in [model.name for model in echo.list_models(labels={"team": ""})]
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit(list, updates)
        echo.unload("watched")
        assert rest.result()[-1].model.state == "unloaded"


def test_builds_and_artifacts_have_labels(client, artifacts):
    labels = {"team": "labelled", "run": "7"}
    job = client.build("random:tiny-llama", "labelled", max_seq_len=2048, verify=False, labels=labels)
    artifact = job.wait()
    assert artifact.labels == job.get().labels == labels
    assert [build.id for build in client.list_builds(labels={"team": "labelled"})] == [job.id]
    assert artifact.digest == artifacts["first"].digest and client.get_artifact("first").labels == {}
    assert client.label_artifact("labelled", {"run": "", "ok": "yes"}).labels == {"team": "labelled", "ok": "yes"}
    assert [found.name for found in client.list_artifacts(labels={"ok": "yes"})] == ["labelled"]
    for bad in ({"a b": "c"}, {"a": "b\nc"}, {"a": "b" * 257}):
        with refused("INVALID_ARGUMENT", "INVALID_LABEL"):
            client.label_artifact("labelled", bad)
    lines = [json.loads(line) for line in client.builder.log.read_text().splitlines() if '"Changed"' in line]
    assert [line["action"] for line in lines[-2:]] == ["build", "label"]
