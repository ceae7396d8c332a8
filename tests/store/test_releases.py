"""What earlier releases stored still opens, and what later ones stored is refused."""

import sqlite3
from contextlib import closing

import pytest

import enginehouse
from builder_service.queue import database
from builder_service.queue.client import Queue
from service_core.errors import FailedPrecondition
from tests.builder.support import Builder
from tests.store.release_fixture import LATER_POOL, PROMPT, RELEASES, later_state, restore

every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)


@every_release
def test_builds_and_artifacts_are_read(release, tmp_path):
    expected = restore(release, tmp_path)
    with Builder(tmp_path, worker=False) as builder:
        builds = builder.client.list_builds()
        assert {build.id: build.state for build in builds} == expected["builds"]
        assert [build.error.reason for build in builds if build.error] == ["INVALID_OPTIONS"]
        (built,) = (build for build in builds if build.artifact and build.artifact.name == "tiny")
        assert list(builder.client.job(built.id).watch())[-1].stage == "publish"
        assert builder.client.pull("tiny", tmp_path / "out").digest == built.artifact.digest == expected["digest"]


@pytest.mark.fleet
@every_release
def test_the_queued_build_runs_and_the_model_is_served(release, tmp_path):
    expected = restore(release, tmp_path)
    with enginehouse.local(tmp_path) as client:
        (queued,) = (build_id for build_id, state in expected["builds"].items() if state == "queued")
        assert client.job(queued).wait().verification.kind == "compared"
        for table, tokens in expected["tokens"].items():
            result = client.generate("tiny", PROMPT, max_tokens=8, temperature=0, prompt_table=table or None)
            assert list(result.token_ids) == tokens


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.parent.name)
def test_what_the_first_release_could_not_store_is_served(release, tmp_path):
    expected = restore(release, tmp_path)["later"]
    with enginehouse.local(tmp_path, builder={"worker": False}, runtime=LATER_POOL) as client:
        assert later_state(client) == expected | {"embedding": pytest.approx(expected["embedding"], abs=1e-5)}


def test_a_later_queue_format_is_written_down(tmp_path, monkeypatch):
    expected = restore(RELEASES[0], tmp_path)
    monkeypatch.setattr(database, "QUEUE_VERSION", database.QUEUE_VERSION + 1)
    with closing(Queue(f"sqlite:///{tmp_path}/queue.sqlite")) as queue:
        assert {build.id: build.state for build in queue.newest(())} == expected["builds"]
    monkeypatch.undo()
    with pytest.raises(FailedPrecondition, match="Upgrade"):
        Queue(f"sqlite:///{tmp_path}/queue.sqlite")


def test_a_newer_queue_is_refused_naming_both_versions(tmp_path):
    restore(RELEASES[-1], tmp_path)
    with closing(sqlite3.connect(tmp_path / "queue.sqlite")) as queue, queue:
        queue.execute("UPDATE enginehouse_format SET version = 9")
    said = Builder(tmp_path, worker=False).refusal()
    assert "format version 9" in said and "up to version 1" in said
