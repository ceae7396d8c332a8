"""Submitting, watching, listing and cancelling, and the build cache."""

import os
import shutil
import signal
import sys
import urllib.request

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

from builder_service.job.cache import digest_builder
from tests.adapters.peft_files import QUERY, write_peft
from tests.builder.support import build_failure, failure, has_ended, held_pid, stages, variant
from tests.support.services import wait_until


def test_a_build_passes_every_stage_and_publishes_the_source_weights(client, source, tmp_path):
    folder = variant(source("llama"), tmp_path / "Mon modèle (v2)")
    job = client.build(folder)
    artifact = job.wait()

    assert stages(job) == ["fetch", "convert", "verify", "publish"]
    assert (artifact.name, list(artifact.tags)) == ("mon-modele-v2", ["latest"])
    assert (artifact.source.location, artifact.source.format) == (str(folder), "hf")
    assert (artifact.options["backend"], artifact.options["dtype"]) == ("native", "float32")
    assert client.get_artifact(artifact.name) == artifact
    client.pull(artifact.name, tmp_path / "out")
    built = load_file(tmp_path / "out/checkpoint/rank0.safetensors")["transformer.ln_f.weight"]
    assert torch.equal(built, load_file(folder / "model.safetensors")["model.norm.weight"])


def test_watching_resumes_at_an_offset(client, source):
    job = client.build(source("llama"), "watched", verify=False)
    events = list(job.watch())
    assert [event.offset for event in events] == list(range(len(events)))
    assert {event.attempt for event in events} == {1}
    assert list(job.watch(offset=2)) == events[2:]
    assert list(job.watch(offset=len(events) + 5)) == []


def test_an_equal_build_is_not_converted_again(client, source, tmp_path):
    folder = variant(source("llama"), tmp_path / "model")
    first = client.build(folder, "first", verify=False).wait()
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "README.md").write_text("Not part of the model.")

    for location, options in [(folder, {}), (copy, {}), (copy, {"upload": True})]:
        job = client.build(location, "second:v2", verify=False, **options)
        assert job.wait().digest == first.digest
        assert job.get().cached
        assert stages(job) == ["fetch", "publish"]
    assert client.get_artifact("first").source.location == str(folder)


def test_other_content_or_options_are_built_anew(client, source, tmp_path):
    folder = variant(source("llama"), tmp_path / "model")
    first = client.build(folder, "changing", verify=False).wait()
    halved = client.build(folder, "changing", verify=False, dtype="float16").wait()
    assert halved.digest != first.digest
    assert halved.weights_digest == first.weights_digest

    weights = folder / "model.safetensors"
    before, tensors = weights.stat(), load_file(weights)
    tensors = {name: tensor + 1 for name, tensor in tensors.items()}
    save_file(tensors, weights, {"format": "pt"})
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert client.build(folder, "changing", verify=False).wait().weights_digest != first.weights_digest


@pytest.mark.slow
def test_a_merged_adapters_config_is_part_of_the_base_weights(client, source, tmp_path):
    tensors = {f"{QUERY}.lora_A.weight": torch.ones(2, 64), f"{QUERY}.lora_B.weight": torch.ones(64, 2)}
    folders = [write_peft(tmp_path / str(alpha), tensors, lora_alpha=alpha) for alpha in (16, 64)]
    weak, strong = (client.build(source("llama"), "scaled", verify=False, merge_lora=each).wait() for each in folders)
    assert weak.weights_digest != strong.weights_digest


def test_a_build_without_pillow_is_not_reused_once_that_is_installed(monkeypatch):
    with_pillow = digest_builder()
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert digest_builder() != with_pillow


def test_a_cached_build_is_verified_if_nobody_has(client, source, tmp_path):
    folder = variant(source("llama"), tmp_path / "model")
    unverified = client.build(folder, "late", verify=False).wait()
    assert unverified.verification.kind == "skipped"

    job = client.build(folder, "late")
    assert (job.wait().digest, job.wait().verification.kind) == (unverified.digest, "compared")
    assert stages(job) == ["fetch", "verify", "publish"]
    assert client.build(folder, "late", verify=False).wait().verification.kind == "compared"


def test_spellings_of_a_dtype_give_one_artifact(client, source):
    spellings = ("bfloat16", "bf16", "BF16", " torch.bfloat16")
    built = [client.build(source("llama"), "spelt", dtype=text, verify=False).wait() for text in spellings]
    assert {(artifact.digest, artifact.options["dtype"]) for artifact in built} == {(built[0].digest, "bfloat16")}


def test_a_request_id_makes_a_retry_safe(client, source, tmp_path):
    folder = variant(source("llama"), tmp_path / "model")
    job = client.build(folder, "once", request_id="ticket 7", verify=False)
    job.wait()
    error = failure(client.build, folder, "twice", request_id="ticket 7", verify=False)
    assert (error.code, error.reason) == (grpc.StatusCode.ALREADY_EXISTS, "REQUEST_ID_REUSED")
    shutil.rmtree(folder)
    assert client.build(folder, "once", request_id="ticket 7", verify=False).id == job.id


def test_priority_cancelling_and_listing(client, source, tmp_path):
    hold = tmp_path / "hold"
    running = client.build(variant(source("llama"), tmp_path / "model", hold=hold), "cancelled")
    pid = held_pid(hold)
    low, dropped, plain, high = (
        client.build(source("llama"), "ranked", verify=False, priority=priority) for priority in (-5, 9, 0, 5)
    )
    assert [build.id for build in client.list_builds("queued")] == [high.id, plain.id, dropped.id, low.id]
    assert [build.id for build in client.list_builds("running")] == [running.id]

    assert dropped.cancel().state == running.cancel().state == "cancelled"
    wait_until(lambda: has_ended(pid))
    low.wait()
    starts = [next(iter(job.watch())).time for job in (high, plain, low)]
    assert starts == sorted(starts)
    assert list(dropped.watch()) == []
    assert failure(client.get_artifact, "cancelled").reason == "ARTIFACT_NOT_FOUND"
    assert low.cancel().state == "succeeded"


def test_a_source_that_changes_during_its_build_is_refused(client, source, tmp_path):
    hold = tmp_path / "hold"
    folder = variant(source("llama"), tmp_path / "model", hold=hold)
    job = client.build(folder, "unfinished", verify=False)
    held_pid(hold)
    _drop_tensor(folder)
    hold.unlink()
    assert failure(job.wait).reason == "SOURCE_CHANGED"


def test_a_crash_fails_one_build_and_keeps_its_output(builder, client, source, tmp_path):
    crashing = client.build(variant(source("llama"), tmp_path / "model", signal=signal.SIGKILL), "crashed")
    error = failure(crashing.wait)
    assert error.reason == "BUILD_CRASHED"
    assert all(part in str(error) for part in ("memory", "convert", "last words"))
    assert "last words" in list(crashing.watch())[-1].message
    assert crashing.id in [build.id for build in client.list_builds("failed")]
    assert client.build(source("llama"), "after-crash", verify=False).wait()
    assert [path.name for path in builder.home.glob("work/*/*")] == ["lock"]


def test_metrics_count_builds_and_stages(builder, client, source):
    client.build(source("llama"), "counted", verify=False).wait()
    client.build(source("llama"), "counted", verify=False).wait()
    with urllib.request.urlopen(f"http://{builder.addresses['metrics']}/metrics") as response:
        lines = [line.rpartition(" ") for line in response.read().decode().splitlines() if not line.startswith("#")]
    values = {name: float(value) for name, _, value in lines}
    assert values['enginehouse_builds_total{outcome="cached"}'] >= 1
    assert values['enginehouse_build_stage_seconds_count{stage="publish"}'] >= 2
    assert values["enginehouse_builds_queued"] == values["enginehouse_builds_running"] == 0


def _truncate(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])


def _leave_pointer(folder):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123\n"
    (folder / "model.safetensors").write_text(pointer)


def _drop_tensor(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")


def _rename_architecture(folder):
    config = folder / "config.json"
    config.write_text(config.read_text().replace("llama", "alpaca9").replace("Llama", "Alpaca9"))


def _empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (shutil.rmtree, "does not exist"),
        (_empty, "config.json"),
        (_truncate, "truncated"),
        (_leave_pointer, "lfs"),
        (_drop_tensor, "model.layers.1.mlp.up_proj.weight"),
        (_rename_architecture, "alpaca9"),
    ],
)
def test_a_bad_source_is_named_and_leaves_the_tag_alone(client, source, tmp_path, damage, named):
    client.build(source("llama"), "steady", verify=False).wait()
    folder = variant(source("llama"), tmp_path / "model")
    damage(folder)
    error = build_failure(client, folder, "steady", upload=False)
    assert error.code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)
    assert named in str(error).lower()


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("../x", {}, "'../x' is not a valid artifact name"),
        ("x:", {}, "not a valid tag"),
        ("x", {"dtype": "float8"}, "choose from"),
        ("x", {"tp": 0}, "tp cannot be 0"),
        ("x", {"priority": 1001}, "priority"),
        ("x", {"revision": "main"}, "Only a hub id has a revision"),
        ("x", {"max_loss": float("nan")}, "max_loss"),
        ("x", {"max_loss": 0.1, "verify": False}, "needs verify=true"),
        ("x", {"tokenizer": "s3://elsewhere/x"}, "--allowed-buckets"),
        ("x", {"backend": "TRTLLM"}, "backend=trtllm cannot build here"),
    ],
)
def test_a_bad_request_is_refused_at_submission(client, source, name, options, named):
    assert named in str(failure(client.build, source("llama"), name, **options))


def test_an_unknown_build_is_not_found(client):
    job = client.job("no such build")
    for call in (job.get, job.cancel, lambda: list(job.watch())):
        assert failure(call).reason == "BUILD_NOT_FOUND"
