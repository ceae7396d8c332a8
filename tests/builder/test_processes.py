"""Restarts, limits, and refusals to start."""

import signal
from contextlib import closing

import pytest

from builder_service.queue.attempts import Attempts
from builder_service.queue.database import Database
from tests.builder.support import Builder, failure, has_ended, held_pid, variant
from tests.support.services import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ending", ["kill", pytest.param("stop", marks=pytest.mark.slow)])
def test_builds_survive_a_restart(source, tmp_path, ending):
    hold, home = tmp_path / "hold", tmp_path / "home"
    folder = variant(source("llama"), tmp_path / "model", hold=hold)
    # A dead worker on the same machine must be noticed without waiting for its heartbeat.
    with Builder(home, takeover_seconds=3600) as first:
        ids = [first.client.build(folder, name, verify=False).id for name in ("running", "queued")]
        pid = held_pid(hold)
        getattr(first, ending)()
        wait_until(lambda: has_ended(pid))
    (folder / "fault.json").unlink()

    with Builder(home, takeover_seconds=3600) as second:
        interrupted, queued = map(second.client.job, ids)
        assert interrupted.wait().digest == queued.wait().digest
        attempts = [event.attempt for event in interrupted.watch()]
        assert (attempts, set(attempts)) == (sorted(attempts), {1, 2})
        assert len(list(home.glob("work/*/lock"))) == 1
        assert second.stop() == 0
    with closing(Database(f"sqlite:///{home}/queue.sqlite")) as database:
        assert Attempts(database, interrupted.id).deaths_before(2) == (ending == "kill")
    assert "Traceback" not in second.log.read_text()


def test_sigterm_lets_the_running_build_finish(source, tmp_path):
    hold, home = tmp_path / "hold", tmp_path / "home"
    with Builder(home, drain_seconds=100) as first:
        build_id = first.client.build(variant(source("llama"), tmp_path / "model", hold=hold), "x", verify=False).id
        held_pid(hold)
        first.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Draining" in first.log.read_text())
        hold.unlink()
        assert first.process.wait(120) == 0
    with Builder(home, worker=False) as second:
        assert second.client.job(build_id).get().state == "succeeded"


def test_paths_and_uploads_are_bounded(source, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/link").symlink_to(source("llama"))
    with Builder(tmp_path / "home", worker=False, allowed_roots=tmp_path / "models", max_upload_bytes=1000) as builder:
        for path in (source("llama"), tmp_path / "models/link", tmp_path / "missing"):
            assert failure(builder.client.build, path, "x", upload=False).reason == "PATH_NOT_ALLOWED"
        assert failure(builder.client.build, source("llama"), "x").reason == "UPLOAD_TOO_LARGE"
        assert builder.client.list_builds() == []


def test_a_port_in_use_is_named(builder, tmp_path):
    said = Builder(tmp_path, listen=builder.addresses["listening"]).refusal()
    assert builder.addresses["listening"] in said and "in use" in said
    assert "Traceback" not in said
