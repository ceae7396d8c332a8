"""Every build ends, with its true outcome: whatever dies, and whichever release queued it."""

import asyncio
import resource
import signal
import sqlite3
import time
import uuid
from contextlib import closing

import msgspec
import pytest

import enginehouse
from builder_service.job.tagging import move_tag
from builder_service.queue.attempts import Attempts
from builder_service.queue.builds import Publication, Result, Submission
from builder_service.queue.client import MAX_DEATHS, Queue
from builder_service.queue.database import version_label
from builder_service.settings import WorkerSettings
from service_core.errors import Unavailable
from service_core.options.build import BuildOptions
from service_core.store import Store
from service_core.store.references import Tag
from tests.builder.support import Builder, failure, held_pid, variant
from tests.store.contract import register
from tests.support.services import wait_until

# Every attempt that gets as far as its source fails with SOURCE_NOT_FOUND.
_GONE = Submission(source="/no/such/model", revision="", name="planted:latest", options=BuildOptions(), priority=0)


def _sql(home, statement, *values):
    with closing(sqlite3.connect(home / "queue.sqlite", timeout=60)) as database, database:
        return database.execute(statement, values).fetchall()


@pytest.fixture
def plant(builder, monkeypatch):
    """`plant(prepare, **columns)` queues a build as an earlier attempt or another release left it."""
    monkeypatch.setattr("builder_service.queue.client.version_label", lambda: "not yet")
    with closing(Queue(WorkerSettings(home=builder.home).queue_url)) as queue:

        def plant(prepare=lambda attempts: None, options="{}", **columns):
            build_id = queue.submit(uuid.uuid4().hex, _GONE).id
            prepare(Attempts(queue.database, build_id))
            edit = "UPDATE workflow_input SET inputs = replace(inputs, '{},\"priority', ?) WHERE workflow_uuid = ?"
            _sql(builder.home, edit, f'{options},"priority', build_id)
            columns = {"application_version": version_label(), **columns}
            edit = f"UPDATE workflow_status SET ({', '.join(columns)}) = ({', '.join('?' * len(columns))})"
            _sql(builder.home, f"{edit} WHERE workflow_uuid = ?", *columns.values(), build_id)
            return builder.client.job(build_id)

        yield plant


def _publication(store, folder, previous=""):
    digest = register(store, folder, {"weights": folder.name.encode()})
    result = Result(artifact=store.artifacts.get(f"planted@{digest}"), cached=False, unapplied_options={})
    return Publication(tag=Tag("planted", "latest"), previous=previous, result=result)


def test_a_process_that_dies_once_the_tag_has_moved_has_succeeded(client, source, tmp_path):
    folder = variant(source("llama"), tmp_path / "model", signal_once_tagged=signal.SIGKILL)
    assert client.build(folder, "tagged", verify=False).wait() == client.get_artifact("tagged")


def test_the_next_worker_finishes_a_publication_and_undoes_no_later_one(builder, client, plant, tmp_path):
    store = Store(str(builder.home / "store"), tmp_path / "cache")
    first, overtaken = (_publication(store, tmp_path / name) for name in ("first", "overtaken"))
    for publication in (first, first, overtaken):
        job = plant(lambda attempts, noted=publication: attempts.note_publication(noted), recovery_attempts=MAX_DEATHS)
        assert job.wait().digest == publication.result.artifact.digest
        assert client.get_artifact("planted").digest == first.result.artifact.digest
    client.delete_artifact("planted")


@pytest.mark.parametrize("applied", [True, False])
def test_a_failed_write_of_the_tag_fails_the_build_only_if_it_was_not_applied(tmp_path, monkeypatch, applied):
    store = Store(str(tmp_path / "store"), tmp_path / "cache")
    publication, update = _publication(store, tmp_path / "files"), store.artifacts.tags.update

    def unanswered(*arguments, **options):
        if applied:
            update(*arguments, **options)
        raise Unavailable("STORE_UNAVAILABLE", "No answer.")

    monkeypatch.setattr(store.artifacts.tags, "update", unanswered)
    outcome = asyncio.run(_outcome(move_tag(store.artifacts, publication)))
    assert (outcome is None, bool(store.artifacts.tagged())) == (applied, applied)


async def _outcome(work):
    return (await asyncio.gather(work, return_exceptions=True))[0]


def test_deaths_end_a_build_and_orderly_restarts_do_not(plant):
    assert failure(plant(recovery_attempts=MAX_DEATHS).wait).reason == "WORKER_LOST"
    restarted = plant(lambda attempts: attempts.note_restart(2), recovery_attempts=MAX_DEATHS)
    assert failure(restarted.wait).reason == "SOURCE_NOT_FOUND"
    assert {event.attempt for event in restarted.watch()} == {MAX_DEATHS + 1}


def test_jobs_of_earlier_releases_run_and_those_of_later_ones_wait(plant):
    later = plant(application_version="jobs-v999")
    started = plant(application_version="jobs-v1", status="PENDING", executor_id="dead", recovery_attempts=1)
    for job in (plant(application_version=None), started):
        assert failure(job.wait).reason == "SOURCE_NOT_FOUND"
    assert later.get().state == "queued"
    later.cancel()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ('{"sparsity":"2:4"}', "options.sparsity='2:4'"),
        ('{"tp":2,"engine":{"turbo":true}}', "options.engine.turbo=True"),
        ('{"quantization":"int1"}', "options.quantization='int1'"),
    ],
)
def test_a_worker_refuses_an_option_that_it_does_not_know(client, plant, options, named):
    job = plant(options=options)
    error = failure(job.wait)
    assert (error.reason, named in error.message) == ("WORKER_TOO_OLD", True)
    assert job.id in [build.id for build in client.list_builds("failed")]


def test_an_upload_in_an_unknown_option_is_spared(client, plant, tmp_path):
    (tmp_path / "drafter").write_text(uuid.uuid4().hex)
    upload = client.upload(tmp_path / "drafter")
    job = plant(options=msgspec.json.encode({"of_later": upload}).decode(), application_version="jobs-v999")
    client.collect_garbage(min_age_seconds=0)
    job.cancel()
    assert client.collect_garbage(min_age_seconds=0).blobs == 1


def test_old_builds_go_with_their_events_and_free_their_request_ids(tmp_path):
    with closing(Queue(f"sqlite:///{tmp_path}/queue.sqlite")) as queue:
        for build_id in ("ended", "waiting"):
            queue.submit(build_id, _GONE)
        queue.cancel("ended")
        Attempts(queue.database, "ended").note_restart(1)
        _sql(tmp_path, "INSERT INTO streams (workflow_uuid, key, value, offset) VALUES ('ended', 'events', '{}', 0)")
        queue.prune(3600)
        assert len(queue.newest(())) == 2
        with Builder(tmp_path, worker=False, keep_builds_seconds=0.1) as api:
            wait_until(lambda: [build.id for build in api.client.list_builds()] == ["waiting"])
        assert _sql(tmp_path, "SELECT * FROM streams") == _sql(tmp_path, "SELECT * FROM enginehouse_claims") == []
        assert queue.submit("ended", _GONE).state == "queued"


@pytest.mark.slow
def test_a_build_ends_after_the_queues_disk_was_full_and_a_locked_queue_holds_up_no_stop(source, tmp_path):
    hold, home = tmp_path / "hold", tmp_path / "home"
    folder = variant(source("llama"), tmp_path / "model", hold=hold)
    with Builder(home, takeover_seconds=3, log_level="error") as builder:
        jobs = [builder.client.build(folder, "full", verify=False)]
        held_pid(hold)
        (folder / "fault.json").unlink()
        resource.prlimit(builder.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        hold.unlink()
        wait_until(lambda: [path.name for path in home.glob("work/*/*")] == ["lock"])
        time.sleep(1)
        resource.prlimit(builder.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        jobs.append(builder.client.build(folder, "full", verify=False))
        assert jobs[0].wait().digest == jobs[1].wait().digest
        assert list(jobs[0].watch())[-1].attempt == 2

        with (
            Builder(home, worker=False) as api,
            closing(sqlite3.connect(home / "queue.sqlite", timeout=60)) as database,
        ):
            database.execute("BEGIN EXCLUSIVE")
            with enginehouse.Client(api.addresses["listening"], timeout=0.5) as hasty:
                assert failure(hasty.list_builds).reason == "DEADLINE_EXCEEDED"
            # Waiting for the lock would take 30 s.
            began = time.monotonic()
            builder.process.terminate()
            assert api.stop() == builder.process.wait(120) == 0
            assert time.monotonic() - began < 25
