"""API servers and workers on PostgreSQL and S3, under faults."""

import random
import resource
import signal
import time

import grpc
import psutil
import pytest

from service_core.store import Store
from tests.builder.support import build_failure, failure, has_ended, held_pid, stages, variant
from tests.support.services import wait_until

pytestmark = pytest.mark.fleet


def _ended(client):
    return {build.id: build for build in client.list_builds() if build.state not in ("queued", "running")}


def _unfinished(client):
    """This can miss a build that moves from one list to the other between the calls."""
    return len({build.id for state in ("queued", "running") for build in client.list_builds(state)})


def test_100_builds_end_once_through_kills_a_database_crash_and_collections(fleet, postgres, source, tmp_path):
    chance = random.Random(8)
    apis, workers = [fleet.api(), fleet.api()], [fleet.worker() for _ in range(3)]
    clients = [api.ready().client for api in apis]
    uploads = [clients[0].upload(source(family)) for family in ("llama", "gpt2", "t5")]

    def submit(number):
        # There are 30 different builds, and every fifth build moves a tag that others move too.
        options = {"tp": 1 + number % 2, "max_batch_size": 1 + number % 5, "verify": number % 25 == 0}
        name = f"own:{number}" if number % 5 else "shared"
        return clients[number % 2].build(uploads[number % 3], name, request_id=f"r{number}", **options)

    client, jobs, first_seen = clients[0], [], {}
    # The builds come in waves, so that each fault meets some at work however fast they are.
    for fault, total in zip(["kill"] * 3 + ["database"] + ["kill"] * 3, range(16, 101, 14), strict=True):
        if fault == "database":
            # One that is starting would refuse to, without its queue.
            for worker in workers:
                worker.ready()
        jobs += map(submit, range(len(jobs), total))
        unfinished = chance.randrange(5, 14)
        wait_until(lambda most=unfinished: _unfinished(client) <= most, timeout=600, interval=0.2)
        first_seen = _ended(client) | first_seen
        time.sleep(chance.uniform(0, 0.2))
        if fault == "kill":
            # The newest has yet to start.
            workers.pop(chance.randrange(2)).kill()
            workers.append(fleet.worker())
        else:
            postgres.crash()
            assert failure(jobs[0].get).reason == "QUEUE_UNAVAILABLE"
            postgres.start()
        clients[1].collect_garbage(min_age_seconds=0)
    assert submit(0).id == jobs[0].id
    wait_until(lambda: not _unfinished(client) and len(_ended(client)) >= 100, timeout=600, interval=0.2)

    builds = _ended(client)
    assert builds.keys() == {job.id for job in jobs} and len(builds) == 100
    assert [(build.id, build.error) for build in builds.values() if build.state != "succeeded"] == []
    assert first_seen.items() <= builds.items()
    assert any(event.attempt > 1 for job in jobs for event in job.watch())
    digests = [builds[job.id].artifact.digest for job in jobs]
    assert digests == [digests[number % 30] for number in range(100)]

    client.collect_garbage(min_age_seconds=0)
    store = Store(fleet.settings["store"], tmp_path / "cache")
    tagged = store.artifacts.tagged()
    tags = {f"{pinned.name}:{tag}": pinned.digest for pinned, own in tagged.items() for tag in own}
    assert tags.pop("shared:latest") in digests[::5]
    assert tags == {f"own:{number}": digest for number, digest in enumerate(digests) if number % 5}
    for pinned in tagged:
        store.blobs.materialize(store.artifacts.manifest(pinned.digest).files, tmp_path / "checked")
    assert "secret-word" not in fleet.logs()


def test_a_worker_wrongly_thought_dead_publishes_nothing(fleet, source, tmp_path):
    hold = tmp_path / "hold"
    api, frozen = fleet.api(), fleet.worker()
    folder = variant(source("llama"), tmp_path / "model", hold=hold)
    job = api.ready().client.build(folder, "contested", verify=False)
    pid = held_pid(hold)
    frozen.process.send_signal(signal.SIGSTOP)
    (folder / "fault.json").unlink()
    fleet.worker()
    job.wait()
    newer = api.client.build(source("gpt2"), "contested", verify=False).wait()

    hold.unlink()
    frozen.process.send_signal(signal.SIGCONT)
    wait_until(lambda: has_ended(pid))
    assert api.client.get_artifact("contested").digest == newer.digest
    assert list(job.watch())[-1].attempt == 2


def test_a_store_that_is_down_or_a_full_disk_fails_cleanly_and_recovers(fleet, proxy, source):
    api, worker = fleet.api(), fleet.worker(job_retries=2)
    client, model = api.ready().client, source("llama")
    worker.ready()

    proxy.allowance = 0
    assert failure(client.list_artifacts).reason == "STORE_UNAVAILABLE"
    doomed = client.build(model, "model", verify=False)
    error = failure(doomed.wait)
    assert (error.code, error.reason) == (grpc.StatusCode.UNAVAILABLE, "STORE_UNAVAILABLE")
    assert sum("Trying again" in event.message for event in doomed.watch()) == 2

    patient = client.build(model, "model", verify=False)
    assert any("Trying again" in event.message for event in patient.watch())
    proxy.allowance = float("inf")
    assert patient.wait()

    # A limit on the size of files is how a disk fills without special rights.
    def limit_files(size):
        for fork_server in psutil.Process(worker.process.pid).children():
            fork_server.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    limit_files(100_000)
    error = build_failure(client, model, "model", verify=False, tp=2)
    assert (error.code, error.reason) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "DISK_FULL")
    assert not any("Trying again" in event.message for event in client.job(client.list_builds()[0].id).watch())
    assert [path.name for path in worker.home.glob("work/*/*")] == ["lock"]
    limit_files(resource.RLIM_INFINITY)
    assert client.build(model, "model", verify=False, tp=2).wait()


def test_a_build_waits_for_an_equal_one_and_limits_hold(fleet, source, tmp_path):
    hold = tmp_path / "hold"
    api, unlimited = fleet.api(), fleet.worker()
    client, folder = api.ready().client, variant(source("llama"), tmp_path / "model", hold=hold)
    first = client.build(folder, "leader", verify=False)
    held_pid(hold)

    hurried = fleet.worker(job_seconds=0.001)
    assert build_failure(client, source("gpt2"), "slow").reason == "TIME_LIMIT"
    assert hurried.ready().stop() == 0

    fleet.worker(job_memory_bytes=1 << 30)
    greedy = variant(source("llama"), tmp_path / "greedy", allocate=1 << 30)
    assert build_failure(client, greedy, "greedy").reason == "MEMORY_LIMIT"

    second = client.build(folder, "follower", verify=False)
    assert any(first.id in event.message for event in second.watch())
    hold.unlink()
    assert second.wait().digest == first.wait().digest
    assert stages(second) == ["fetch", "publish"]
    assert unlimited.ready().stop() == 0
