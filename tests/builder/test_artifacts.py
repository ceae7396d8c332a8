"""Tags, downloads, paging and garbage collection, through gRPC."""

from contextlib import closing

import grpc
import pytest

from builder_service.api.listing import page_of_builds
from builder_service.queue.builds import Submission
from builder_service.queue.client import Queue
from enginehouse.v1 import artifact_pb2, artifact_pb2_grpc, builder_pb2, builder_pb2_grpc
from service_core.options.build import BuildOptions
from tests.builder.support import failure, held_pid, variant


@pytest.fixture
def channel(builder):
    with grpc.insecure_channel(builder.addresses["listening"]) as channel:
        yield channel


def _blob(builder, artifact, path):
    digest = next(file.digest for file in artifact.files if file.path == path)
    return builder.home / "store/blobs" / digest.replace(":", "/")


def test_tags_move_by_compare_and_swap(client, source):
    old = client.build(source("llama"), "moving", verify=False).wait()
    new = client.build(source("gpt2"), "moving", verify=False).wait()
    assert client.get_artifact("moving").digest == new.digest
    assert list(client.get_artifact(f"moving@{old.digest}").tags) == []

    assert failure(client.tag, f"moving@{old.digest}", "moving", expected_digest=old.digest).reason == "TAG_MOVED"
    assert failure(client.tag, f"moving@{old.digest}", "moving", expected_digest="").reason == "TAG_MOVED"
    client.tag("moving", "moving:v2", expected_digest="")
    client.tag(f"moving@{old.digest}", "moving", expected_digest=new.digest)
    listed = {artifact.digest: list(artifact.tags) for artifact in client.list_artifacts("moving")}
    assert listed == {old.digest: ["latest"], new.digest: ["v2"]}

    assert "moving:v2" in str(failure(client.get_artifact, "moving:v3"))
    assert failure(client.tag, f"moving@sha256:{'0' * 64}", "moving").reason == "ARTIFACT_NOT_FOUND"
    assert client.delete_artifact(f"moving@{new.digest}") == ["moving:v2"]
    assert failure(client.delete_artifact, "moving:v2").reason == "ARTIFACT_NOT_FOUND"


def test_lists_page_without_gaps_while_they_grow(client, source, channel):
    def paged(call, request, field, grow):
        entries = []
        while True:
            response = call(request)
            entries += getattr(response, field)
            if not response.next_page_token:
                return entries
            request.page_token = response.next_page_token
            if len(entries) == request.page_size:
                grow()

    def build(name):
        client.build(source("llama"), name, verify=False).wait()

    for name in ("page-a", "page-b", "page"):
        build(name)
    before = [build.id for build in client.list_builds()]
    request = builder_pb2.ListBuildsRequest(page_size=2)
    builds = paged(builder_pb2_grpc.BuilderServiceStub(channel).ListBuilds, request, "builds", lambda: build("z"))
    assert [build.id for build in builds] == before

    before = [artifact.name for artifact in client.list_artifacts()]
    request = artifact_pb2.ListArtifactsRequest(page_size=2)
    artifacts = paged(
        artifact_pb2_grpc.ArtifactServiceStub(channel).ListArtifacts, request, "artifacts", lambda: build("0")
    )
    assert [artifact.name for artifact in artifacts] == before == sorted(before)


def test_a_download_takes_chosen_paths(client, source, tmp_path):
    client.build(source("llama"), "partial", verify=False).wait()
    client.pull("partial", tmp_path, paths=["checkpoint/config.json", "tokenizer"])
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint", "tokenizer"}
    assert [path.name for path in (tmp_path / "checkpoint").iterdir()] == ["config.json"]
    assert failure(client.pull, "partial", tmp_path, paths=["token"]).reason == "FILE_NOT_FOUND"


def test_a_corrupted_blob_is_never_sent_and_a_new_build_repairs_it(builder, client, source, tmp_path):
    options = {"verify": False, "tp": 2}
    artifact = client.build(source("llama"), "damaged", **options).wait()
    blob = _blob(builder, artifact, "checkpoint/rank1.safetensors")
    content = blob.read_bytes()
    blob.chmod(0o644)
    blob.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))

    error = failure(client.pull, "damaged", tmp_path)
    assert (error.code, error.reason) == (grpc.StatusCode.DATA_LOSS, "BLOB_CORRUPTED")
    assert client.build(source("llama"), "damaged", **options).wait().digest == artifact.digest
    client.pull("damaged", tmp_path)
    assert (tmp_path / "checkpoint/rank1.safetensors").read_bytes() == content


@pytest.mark.parametrize("left", ['{"format', ""])
def test_a_damaged_tag_is_named_in_lists_stops_collections_and_yields_to_a_build(builder, client, source, left):
    client.build(source("llama"), "cut", verify=False).wait()
    (builder.home / "store/records/tags/cut/latest.json").write_text(left)
    with pytest.warns(UserWarning, match="cut:latest"):
        assert "cut" not in [artifact.name for artifact in client.list_artifacts()]
    assert failure(client.collect_garbage).reason == "RECORD_CORRUPTED"
    assert client.build(source("llama"), "cut", verify=False).wait() == client.get_artifact("cut")


def test_garbage_collection_takes_only_the_untagged(builder, client, source, tmp_path):
    client.collect_garbage(min_age_seconds=0)
    kept = client.build(source("llama"), "kept", verify=False).wait()
    options = {"verify": False, "pp": 2}
    dropped = client.build(source("llama"), "dropped", **options).wait()
    client.delete_artifact("dropped")
    shared = {file.digest for artifact in client.list_artifacts() for file in artifact.files}
    own = [file for file in dropped.files if file.digest not in shared]

    assert client.collect_garbage().artifacts == 0
    counted = client.collect_garbage(min_age_seconds=0, dry_run=True)
    assert (counted.artifacts, counted.blobs, counted.freed_bytes) == (1, len(own), sum(file.size for file in own))
    assert client.collect_garbage(min_age_seconds=0) == counted
    assert not _blob(builder, dropped, own[0].path).exists()
    assert failure(client.get_artifact, f"dropped@{dropped.digest}").reason == "ARTIFACT_NOT_FOUND"
    assert client.pull("kept", tmp_path).digest == kept.digest

    again = client.build(source("llama"), "dropped", **options)
    assert (again.wait().digest, again.get().cached) == (dropped.digest, False)


def test_an_upload_outlives_collection_while_its_build_waits(client, source, tmp_path):
    hold = tmp_path / "hold"
    running = client.build(variant(source("llama"), tmp_path / "a", hold=hold), "running", verify=False)
    held_pid(hold)
    upload = client.upload(variant(source("llama"), tmp_path / "b"))
    waiting = client.build(upload, "waiting", verify=False)
    client.collect_garbage(min_age_seconds=0)
    hold.unlink()
    assert running.wait() and waiting.wait()

    client.collect_garbage(min_age_seconds=0)
    assert failure(client.build, upload, "late").reason == "SOURCE_NOT_FOUND"


def test_builds_of_one_second_are_each_listed_once(tmp_path):
    submission = Submission(source="random:tiny-t5", revision="", name="a:b", options=BuildOptions(), priority=0)
    with closing(Queue(f"sqlite:///{tmp_path}/queue.sqlite")) as queue:
        ids, listed, token = [queue.submit(f"old-{number}", submission).id for number in range(11)], [], ""
        while token or not listed:
            builds, token = page_of_builds(queue, (), 3, token)
            listed += [build.id for build in builds]
            queue.submit(f"new-{len(listed)}", submission)
    assert listed == ids[::-1]
