"""Files are checked at each read, and large ones in pieces."""

import asyncio
import hashlib
import os
from types import SimpleNamespace

import pytest

from builder_service.job.fetch import fetch_inputs, require_unchanged
from builder_service.queue.builds import Submission
from service_core.errors import DataLoss, InvalidArgument, Unavailable
from service_core.options.build import BuildOptions
from service_core.progress import no_progress
from service_core.store import Store, blobs
from service_core.store.checked_folder import CheckedFolder
from service_core.store.pieces import PIECE_BYTES, Pieces
from service_core.store.uploads import save_upload
from tests.store.contract import write_files
from tests.store.damage import blob_path, flip

LARGE = os.urandom(4099) * (PIECE_BYTES // 4099 + 3)


@pytest.fixture
def open_store(tmp_path):
    return lambda: Store(str(tmp_path / "store"), tmp_path / "cache")


@pytest.fixture
def large(open_store, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/large").write_bytes(LARGE)
    store = open_store()
    files = store.blobs.describe(tmp_path / "in")
    store.blobs.put(files, tmp_path / "in")
    return files


def test_pieces_cover_every_byte(large, tmp_path):
    path = tmp_path / "in/large"
    pieces = Pieces.of(path)
    assert pieces.digest == large[0].digest == f"sha256:{hashlib.sha256(LARGE).hexdigest()}"
    assert pieces.hashes == tuple(
        hashlib.sha256(part).hexdigest() for part in (LARGE[:PIECE_BYTES], LARGE[PIECE_BYTES:])
    )
    for place in (0, PIECE_BYTES - 1, PIECE_BYTES, len(LARGE) - 1):
        flip(path, place)
        assert not pieces.match(path)
        flip(path, place)
    assert pieces.match(path)
    for size in (len(LARGE) + 1, PIECE_BYTES):
        os.truncate(path, size)
        assert not pieces.match(path)


def test_a_large_blob_is_checked_by_its_pieces_or_else_whole(open_store, large, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(blobs, "digest_file")
        open_store().blobs.materialize(large, tmp_path / "out")

    (note,) = (tmp_path / "store/pieces/sha256").iterdir()
    for spoil in (lambda: flip(note, note.stat().st_size - 5), lambda: flip(note, 0), note.unlink):
        spoil()
        open_store().blobs.materialize(large, tmp_path / "out")
    flip(tmp_path / "out/large", PIECE_BYTES)
    with pytest.raises(DataLoss, match="does not match its digest"):
        open_store().blobs.materialize(large, tmp_path / "out")


@pytest.fixture
def copied(open_store, tmp_path):
    """As with a store on another disk, where files are copies and not links."""
    store, files = open_store(), write_files(tmp_path / "in", {"weights": b"right"})
    store.blobs.put(files, tmp_path / "in")
    write_files(tmp_path / "out", {"weights": b"right"})
    return CheckedFolder(store.blobs, files, tmp_path / "out")


@pytest.mark.parametrize("when", ["before", "after the check", "gone"])
def test_a_read_of_a_damaged_copy_is_repeated_on_a_sound_one(copied, when):
    path, reads = copied.folder / "weights", []
    os.utime(path, (0, 0))

    async def reader():
        if not reads and when == "after the check":
            await asyncio.sleep(0.2)
            path.write_bytes(b"wrong")
        reads.append(path.read_bytes() if path.exists() else None)
        if reads[-1] is None:
            raise InvalidArgument("INVALID_CHECKPOINT", "It is gone.")

    {"before": lambda: path.write_bytes(b"wrong"), "gone": path.unlink}.get(when, list)()
    asyncio.run(copied.read(reader))
    assert reads[-1] == b"right"


def test_a_readers_own_error_comes_through_only_if_the_files_are_sound(copied, tmp_path):
    async def reader():
        raise InvalidArgument("INVALID_CHECKPOINT", "It does not fit.")

    with pytest.raises(InvalidArgument):
        asyncio.run(copied.read(reader))
    flip(tmp_path / "in/weights")
    flip(tmp_path / "out/weights")
    with pytest.raises(DataLoss):
        asyncio.run(copied.read(reader))


@pytest.mark.parametrize("names", [["model.nemo"], ["config.json", "model.safetensors", "notes/unwanted.md"]])
def test_an_upload_that_is_damaged_during_its_build_is_noticed(open_store, tmp_path, names):
    store, files = open_store(), write_files(tmp_path / "in", {name: name.encode() for name in names})
    source = save_upload(store, tmp_path / "in")
    job = SimpleNamespace(
        submission=Submission(source=source, revision="", name="a:b", options=BuildOptions(), priority=0),
        order=SimpleNamespace(cache_folder=tmp_path / "cache", allowed_roots=(), allowed_buckets=()),
        store=store,
        folder=tmp_path / "job",
        progress=no_progress,
        log=print,
    )
    inputs = fetch_inputs(job)
    require_unchanged(job, inputs)
    flip(blob_path(tmp_path / "store", files[0].digest))
    with pytest.raises(Unavailable, match="damaged during the build"):
        require_unchanged(job, inputs)
    with pytest.raises(DataLoss):
        fetch_inputs(job)
