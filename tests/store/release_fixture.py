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


def restore(expected_file, home):
    """Make `home` what that release left behind, and return what it should hold."""
    shutil.copytree(expected_file.parent / "store", home / "store")
    with closing(sqlite3.connect(home / "queue.sqlite")) as queue:
        queue.executescript((expected_file.parent / "queue.sql").read_text())
    return json.loads(expected_file.read_text())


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
        expected = _fill(home, tiny_model("llama", Path(scratch, "model"), hidden_size=16, intermediate_size=16))
        shutil.copytree(home / "store", folder / "store", ignore=shutil.ignore_patterns("lock", "incoming"))
        with closing(sqlite3.connect(home / "queue.sqlite")) as queue:
            (folder / "queue.sql").write_text("\n".join(queue.iterdump()) + "\n")
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
