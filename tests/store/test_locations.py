"""Server paths, uploads and the hub."""

import asyncio
import os

import pytest

from enginehouse.v1.common_pb2 import FileChunk, ResumableUpload
from service_core.errors import InvalidArgument, NotFound, PermissionDenied, ResourceExhausted
from service_core.locations import Locations, known_digests
from service_core.rpc.incoming import Incoming
from service_core.store import Store
from service_core.store.uploads import save_upload
from tests.store.contract import write_files


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"), tmp_path / "cache")


@pytest.fixture
def fetch(store, tmp_path):
    def fetch(location, root=tmp_path / "allowed", **options):
        return Locations(store, tmp_path / "cache", [root], []).fetch(str(location), tmp_path / "scratch", **options)

    return fetch


def _receive(folder, chunks, max_bytes=100):
    async def stream():
        for path, data in chunks:
            yield FileChunk(path=path, data=data)

    async def receive():
        async with Incoming(folder, max_bytes).receive(stream(), ResumableUpload(), folder) as received:
            return received

    return asyncio.run(receive())


def test_an_upload_equals_its_folder(fetch, store, tmp_path):
    write_files(tmp_path / "allowed/model", {"a": b"12", "sub/b": b"", ".git/c": b"ignored"})
    received = _receive(tmp_path / "received", [("a", b"1"), ("a", b"2"), ("sub/b", b"")])
    fetched = fetch(save_upload(store, received))
    assert fetched.digest == fetch(tmp_path / "allowed/model").digest
    assert (fetched.path / "a").read_bytes() == b"12"


def test_a_file_that_came_alone_is_a_file(fetch, store, tmp_path):
    assert _receive(tmp_path / "received", [("x.nemo", b"1")]) == tmp_path / "received/x.nemo"
    assert fetch(save_upload(store, tmp_path / "received")).path.name == "x.nemo"


@pytest.mark.parametrize(
    "paths",
    [[], [""], ["../x"], ["a/../../x"], ["a\\b"], ["a\0"], ["a", "b", "a"], ["a", "a/b"], ["a/b", "a"], ["x" * 300]],
)
def test_bad_chunk_paths_are_refused(tmp_path, paths):
    with pytest.raises(InvalidArgument):
        _receive(tmp_path / "received", [(path, b"1") for path in paths])
    assert {path.name for path in tmp_path.iterdir()} <= {"received"}


def test_an_upload_stops_at_its_limit(tmp_path):
    with pytest.raises(ResourceExhausted):
        _receive(tmp_path, [("a", b"x" * 60)] * 2)
    assert (tmp_path / "a").stat().st_size == 60


def test_links_may_not_leave_the_allowed_roots(fetch, tmp_path):
    write_files(tmp_path / "allowed-not", {"private": b"1"})
    write_files(tmp_path / "allowed/model", {"config.json": b"{}"})
    (tmp_path / "allowed/model/loop").symlink_to(tmp_path / "allowed/model")
    assert list(fetch(tmp_path / "allowed/model").files) == ["config.json"]

    (tmp_path / "allowed/model/weights").symlink_to(tmp_path / "allowed-not/private")
    for location in ("allowed/model", "allowed/model/weights", "allowed/../allowed-not", "allowed-not/missing"):
        with pytest.raises(PermissionDenied):
            fetch(tmp_path / location)
    with pytest.raises(NotFound):
        fetch(tmp_path / "allowed/missing")


def test_a_hub_snapshot_may_link_to_its_blobs(fetch, tmp_path):
    (blob,) = write_files(tmp_path / "models--a--b/blobs", {"1234": b"weights"})
    snapshot = tmp_path / "models--a--b/snapshots/abcd"
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to("../../blobs/1234")
    assert fetch(snapshot, root=snapshot).files == {"model.safetensors": blob.digest}


def test_a_repositorys_blob_may_link_on_to_the_caches_shared_blobs(fetch, tmp_path):
    own, _ = write_files(tmp_path / "blobs/ab", {"abcd": b"weights", "abef": b"another repository's"})
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/abcd"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    (blobs / "1234").symlink_to("../../blobs/ab/abcd")
    (snapshot / "model.safetensors").symlink_to("../../blobs/1234")
    for root in (snapshot, snapshot.parents[1]):
        assert fetch(snapshot, root=root).files == {"model.safetensors": own.digest}
        assert fetch(snapshot / "model.safetensors", root=root).files == {"model.safetensors": own.digest}

    write_files(tmp_path, {"private": b"1"})
    (blobs / "5678").symlink_to("../../private")
    for target in ("../../../blobs/ab/abef", "../../blobs/5678"):
        (snapshot / "other").symlink_to(target)
        with pytest.raises(PermissionDenied):
            fetch(snapshot, root=snapshot)
        (snapshot / "other").unlink()


def test_a_pipe_is_refused_rather_than_read(fetch, tmp_path):
    (tmp_path / "allowed").mkdir()
    os.mkfifo(tmp_path / "allowed/pipe")
    with pytest.raises(InvalidArgument, match="regular file"):
        fetch(tmp_path / "allowed")


def test_an_unchanged_file_is_not_read_again(fetch, tmp_path, monkeypatch):
    monkeypatch.setattr(known_digests, "_SETTLING_SECONDS", -1)
    write_files(tmp_path / "allowed", {"weights": b"old"})
    reads = []
    first, second = (fetch(tmp_path / "allowed", progress=lambda done, _: reads.append(done)) for _ in range(2))
    assert (first, reads) == (second, [3])
    (tmp_path / "allowed/weights").write_bytes(b"newer")
    assert fetch(tmp_path / "allowed").digest != first.digest


@pytest.mark.parametrize("location", ["", "./model", "a/b/c", "a b", "ftp://x/y", "s3://bucket/../x"])
def test_what_is_no_location_is_refused(fetch, location):
    with pytest.raises(InvalidArgument):
        fetch(location)


@pytest.mark.hub
def test_the_hub_gives_wanted_files_and_works_offline_afterwards(fetch, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    options = {"wanted": lambda names: [name for name in names if name == "config.json"]}
    fetched = fetch("openai-community/gpt2", **options)
    assert (list(fetched.files), len(fetched.revision)) == (["config.json"], 40)
    with pytest.raises(NotFound):
        fetch("openai-community/gpt2", revision="no-such-branch")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fetch("openai-community/gpt2", **options) == fetched
