"""The store and sources on a real S3 server."""

import os

import pytest

from service_core.errors import NotFound, PermissionDenied, Unavailable
from service_core.locations import Locations
from service_core.store import Store
from service_core.store.aws import Bucket
from service_core.store.cache import PART_BYTES
from tests.store.contract import StoreContract, write_files

pytestmark = pytest.mark.fleet


@pytest.fixture
def open_store(s3_url, tmp_path):
    return lambda **options: Store(s3_url, tmp_path / "cache", **options)


class TestS3(StoreContract):
    pass


def test_the_server_keeps_the_ids_by_which_an_update_knows_its_own_write(open_store, s3_url):
    store = open_store()
    for value in (b"1", b"2", None):
        store.backend.update("a", lambda _, value=value: value)
    attributes = Bucket(s3_url).call(lambda objects: objects.get("a").attributes)
    assert len(set(attributes["enginehouse-updates"].split())) == 3


def test_a_broken_download_resumes(proxy, open_store, tmp_path):
    size = 12 * PART_BYTES + 5
    files = write_files(tmp_path / "in", {"large": os.urandom(size)})
    open_store().blobs.put(files, tmp_path / "in")

    proxy.allowance = size - PART_BYTES
    with pytest.raises(Unavailable):
        open_store().blobs.materialize(files, tmp_path / "out")
    proxy.allowance, proxy.sent = float("inf"), 0
    open_store().blobs.materialize(files, tmp_path / "out")
    assert PART_BYTES <= proxy.sent < 9 * PART_BYTES


def test_the_cache_is_used_bounded_and_not_trusted(proxy, open_store, tmp_path):
    size = 1 << 20
    files = write_files(tmp_path / "in", {name: os.urandom(size) for name in "abcd"})
    store = open_store(cache_bytes=2 * size)
    store.blobs.put(files, tmp_path / "in")
    for file in files:
        store.blobs.materialize([file], tmp_path / "out")
    cached = list((tmp_path / "cache").glob("objects/*/data"))
    assert len(cached) == 2
    assert (tmp_path / "out/a").read_bytes() == (tmp_path / "in/a").read_bytes()

    proxy.sent = 0
    store.blobs.materialize(files[2:], tmp_path / "again")
    assert proxy.sent < size
    for path in cached:
        path.chmod(0o644)
        path.write_bytes(bytes(size))
    store.blobs.materialize(files[2:], tmp_path / "mended")
    assert (tmp_path / "mended/d").read_bytes() == (tmp_path / "in/d").read_bytes()


def test_a_source_is_a_prefix_or_an_object_in_an_allowed_bucket(open_store, s3_url, tmp_path):
    store, contents = open_store(), {"config.json": b"{}", "sub dir/é.bin": b"weights"}
    for name, data in contents.items():
        store.backend.write(f"models/a/{name}", data)
    store.backend.write("models/ab/other", b"other")
    files = {file.path: file.digest for file in write_files(tmp_path / "local", contents)}
    locations = Locations(store, tmp_path / "cache", [], [f"{s3_url}/models"])

    assert locations.fetch(f"{s3_url}/models/a/", tmp_path / "1").files == files
    assert locations.fetch(f"{s3_url}/models/a/sub dir/é.bin", tmp_path / "2").path.read_bytes() == b"weights"
    with pytest.raises(NotFound):
        locations.fetch(f"{s3_url}/models/c", tmp_path / "3")
    with pytest.raises(PermissionDenied):
        locations.fetch(f"{s3_url}/models-private", tmp_path / "4")
