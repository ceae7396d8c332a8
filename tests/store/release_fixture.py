"""A store and a queue as one release wrote them, which every later release must open.

A release that changes a stored format adds its own: `python -m tests.store.release_fixture tests/data/state/NAME`.
Those that exist are never written again.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

import enginehouse
from tests.builder.support import Builder

RELEASES = sorted((Path(__file__).parents[1] / "data/state").glob("*/expected.json"))
PROMPT = [5, 17, 200, 33]
# What release 0.1 could not store is served in a pool of its own.
LATER_POOL = {"pool": "later"}
_SMALL = {"hidden_size": 32, "intermediate_size": 32}


def restore(expected_file, home):
    """Make `home` what that release left behind, and return what it should hold."""
    shutil.copytree(expected_file.parent / "store", home / "store")
    with closing(sqlite3.connect(home / "queue.sqlite")) as queue:
        queue.executescript((expected_file.parent / "queue.sql").read_text())
    return json.loads(expected_file.read_text())


def later_state(client):
    """What the models of `LATER_POOL` hold and answer, as JSON values."""

    def tokens(name, **options):
        return list(client.generate(name, PROMPT, max_tokens=8, temperature=0, ignore_eos=True, **options).token_ids)

    rollout = next(update for update in client.watch_model("rollout") if update.converged).model
    adapters = client.list_adapters("rollout")
    return {
        "tokens": {name: tokens(name) for name in ("hybrid", "packed", "modules", "drafted")},
        "lora": tokens("rollout", lora="shared"),
        "drafter": client.get_model("drafted").drafter,
        "labels": [rollout.labels, client.get_artifact("hybrid").labels],
        "canary": [rollout.canary.artifact, rollout.canary.traffic],
        "history": [version.artifact for version in client.list_model_versions("rollout")],
        "adapters": sorted([adapter.tenant, adapter.name, adapter.version, adapter.digest] for adapter in adapters),
        "embedding": client.embed("embedder", ["The fox jumps."])[0].tolist(),
    }


def _fill_later(home, scratch):
    from tests.adapters.peft_files import random_peft
    from tests.pooling.tiny import tiny, with_modules
    from tests.quantized.samples import sample
    from tests.support.tiny_models import tiny_model

    llama = tiny_model("llama", scratch / "llama", **_SMALL)
    drafter = tiny_model("llama", scratch / "drafter", seed=1, hidden_size=16, intermediate_size=16)
    builds = {
        "hybrid": (tiny_model("qwen3.5-moe", scratch / "hybrid", **_SMALL), {}),
        "packed": (sample("gptq-4-act-order", scratch / "packed"), {}),
        "modules": (llama, {"implementation": "transformers"}),
        "drafted": (llama, {"drafter": str(drafter)}),
        "embedder": (with_modules(tiny("bert", scratch / "embedder")), {}),
        "rollout": (llama, {"max_lora_rank": 16}),
    }
    with enginehouse.local(home, runtime=LATER_POOL) as client:
        for name, (source, options) in builds.items():
            if "drafter" in options:  # its path would stand in the queue
                options["drafter"] = client.upload(options["drafter"])
            client.build(client.upload(source), name, dtype="float32", labels={"kind": name}, **options).wait()
            client.load(name)
        client.update_model("rollout", max_batch_size=4, labels={"team": "search"})
        for seed, tenant in enumerate(("", "", "search")):
            lora = random_peft(llama, scratch / f"lora{seed}", seed)
            client.put_lora("rollout", "own" if tenant else "shared", lora, tenant=tenant)
        client.load("rollout", max_batch_size=2, traffic=0.25)
        return later_state(client)


def _fill(home, model):
    with enginehouse.local(home) as client:
        upload = client.upload(model)
        artifact = client.build(upload, "tiny", max_virtual_tokens=4, request_id="first").wait()
        with suppress(enginehouse.Error):
            client.build(upload, "tiny", tp=3).wait()
        client.load("tiny")
        client.put_prompt_table("tiny", "table", np.linspace(-1, 1, 32, dtype=np.float32).reshape(2, 16))
        tokens = {
            table: list(
                client.generate("tiny", PROMPT, max_tokens=8, temperature=0, prompt_table=table or None).token_ids
            )
            for table in ("", "table")
        }
    with Builder(home, worker=False) as builder:
        builder.client.build(upload, "cancelled").cancel()
        builder.client.build(upload, "queued", dtype="bfloat16")
        builds = {build.id: build.state for build in builder.client.list_builds()}
    return {"digest": artifact.digest, "builds": builds, "tokens": tokens}


def _write(folder):
    from tests.support.tiny_models import tiny_model

    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch, "home")
        later = _fill_later(home, Path(scratch))
        expected = _fill(home, tiny_model("llama", Path(scratch, "model"), hidden_size=16, intermediate_size=16))
        shutil.copytree(home / "store", folder / "store", ignore=shutil.ignore_patterns("lock", "incoming"))
        with closing(sqlite3.connect(home / "queue.sqlite")) as queue:
            (folder / "queue.sql").write_text("\n".join(queue.iterdump()) + "\n")
    (folder / "expected.json").write_text(json.dumps(expected | {"later": later}, indent=2) + "\n")


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
