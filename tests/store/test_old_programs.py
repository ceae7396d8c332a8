"""Release 0.1's own code, from the repository's history, beside today's servers."""

import hashlib
import json
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from msgspec.structs import replace

import enginehouse
from service_core.options.load import LoadOptions
from service_core.store import Store
from service_core.store.pools import AdapterRecord, Canary, ModelRecord, pool_records
from tests.adapters.peft_files import random_peft
from tests.builder.support import Builder, failure
from tests.store.release_fixture import PROMPT, RELEASES, restore

pytestmark = pytest.mark.slow

COMMIT = "2e5aca4"


def has_release(root):
    command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    return (root / ".git").exists() and subprocess.run(command, cwd=root, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    root, folder = Path(__file__).parents[2], tmp_path_factory.mktemp("release")
    # In CI a shallow clone must fail, or nothing would check these promises.
    if not os.environ.get("CI") and not has_release(root):
        pytest.skip(f"This shallow clone or source archive lacks commit {COMMIT}, release 0.1.")
    command = ["git", "archive", COMMIT, "client", "protos", "builder_service", "runtime_service", "service_core"]
    archive = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def test_its_client_and_command_line_get_the_same_from_its_state(old, source, tmp_path):
    expected = restore(RELEASES[0], tmp_path / "home")
    model, out = source("llama"), tmp_path / "out"
    lora = random_peft(model, tmp_path / "lora", 0)
    with enginehouse.local(tmp_path / "home") as client:
        addresses = {"ENGINEHOUSE_BUILDER": client.builder_address, "ENGINEHOUSE_RUNTIME": client.runtime_address}
        environment = os.environ | addresses | {"PYTHONPATH": str(old / "client"), "ENGINEHOUSE_HOME": str(tmp_path)}

        def run(*arguments):
            command = [sys.executable, *map(str, arguments)]
            ended = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
            assert ended.returncode == 0, ended.stderr
            return json.loads(ended.stdout)

        got = run(Path(__file__).with_name("old_program.py"), model, lora, out, PROMPT)
        assert Path(got["client"]).is_relative_to(old)
        assert got["stored"] == expected["tokens"]
        assert got["streamed"] == got["async"] == expected["tokens"][""]
        assert got["builds"].keys() == expected["builds"].keys()
        assert got["artifact"] == [client.get_artifact("new:v1").digest, "compared"]
        assert got["stages"] == ["fetch", "convert", "verify", "publish"]
        assert (got["state"], got["adapters"]) == ("ready", ["lora", "table"])
        # `queued` is what 0.1 left in its queue.
        assert got["listed"] == ["new", "queued", "tiny"]
        assert got["refusal"] == ["NOT_FOUND", "MODEL_NOT_FOUND"]
        greedy = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
        adapters = ({}, {"lora": "lora"}, {"prompt_table": "table"})
        assert got["new"] == [client.generate("new", PROMPT, **greedy, **adapter).token_ids for adapter in adapters]
        assert len(set(map(tuple, got["new"]))) == 3
        manifest = RELEASES[0].parent / "store/manifests" / expected["digest"].replace(":", "/")
        files = {file["path"]: file["digest"] for file in json.loads(manifest.read_text())["files"]}
        assert {path: f"sha256:{hashlib.sha256((out / path).read_bytes()).hexdigest()}" for path in files} == files

        def cli(*arguments):
            return run("-m", "enginehouse", *arguments, "--json")

        cli("build", model, "--name", "typed", "--dtype", "fp32", "--max-lora-rank", 8, "--max-virtual-tokens", 4)
        assert cli("artifacts", "pull", "typed", tmp_path / "typed")["digest"] == got["artifact"][0]
        assert cli("load", "typed")["state"] == "ready"
        cli("lora", "put", "typed", "lora", lora)
        said = cli(
            "generate", "typed", "Hello", "--lora", "lora", "--max-tokens", 8, "--temperature", 0, "--ignore-eos"
        )
        assert said["sequences"][0]["token_ids"] == client.generate("new", "Hello", lora="lora", **greedy).token_ids
        assert [entry["name"] for entry in cli("models")] == ["new", "tiny", "typed"]


def test_its_workers_take_no_job_of_a_later_api_and_work_after_a_rollback(old, tmp_path, monkeypatch):
    """An empty source fails a build as soon as a worker has it."""
    restore(RELEASES[0], tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "large").write_bytes(bytes(3 << 20))
    with Builder(tmp_path, worker=False) as api:
        api.client.job(api.client.list_builds("queued")[0].id).cancel()
        with Builder(tmp_path, "builder_service.worker") as worker:
            assert worker.stop() == 0
        waiting = api.client.build(tmp_path / "empty", "later", priority=9)

        with monkeypatch.context() as patch:
            patch.chdir(old)
            patch.setenv("PYTHONPATH", os.pathsep.join([str(old), str(old / "client")]))
            earlier = Builder(tmp_path)
        with earlier:
            assert failure(earlier.client.build(tmp_path / "empty", "earlier").wait).code.name == "NOT_FOUND"
            assert earlier.client.job(waiting.id).get().state == "queued"
            assert earlier.client.upload(tmp_path / "large") == api.client.upload(tmp_path / "large")
            with Builder(tmp_path, "builder_service.worker"):
                assert "config.json" in failure(waiting.wait).message


def test_its_replicas_read_a_plain_record_and_refuse_one_that_they_would_misread(old, tmp_path):
    adapter = AdapterRecord(kind="lora", digest="", size=1, version=1, update_time=datetime.now(), weights_digest="")
    plain = ModelRecord(artifact="a", options=LoadOptions(lora_slots=2), adapters={"shared": adapter})
    changes = {
        "plain": {},
        "tenant": {"adapters": {"bees/own": adapter}},
        "option": {"options": LoadOptions(split_reasoning=True)},
        "canary": {
            "canary": Canary(artifact="b", options=plain.options, traffic=1, adapters=None, takes_adapters=True)
        },
    }
    records = pool_records(Store(str(tmp_path / "store"), tmp_path / "cache"))
    for name, change in changes.items():
        records.put(f"p/{name}", replace(plain, **change))
    program = """
import asyncio, json, pathlib, sys
from service_core.pools import Pool
from service_core.store import Store
pool = Pool(Store(sys.argv[1] + "/store", pathlib.Path(sys.argv[1], "cache")), "p")
refused = {name: failure.reason for name, failure in asyncio.run(pool.refresh()).items()}
print(json.dumps([refused, {name: list(record.adapters) for name, record in pool.records.items()}]))
"""
    refused, read = json.loads(subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=old))
    assert (refused, read) == (dict.fromkeys(["tenant", "option", "canary"], "FORMAT_TOO_NEW"), {"plain": ["shared"]})
