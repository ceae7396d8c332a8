"""What a store does, whatever its backend. A subclass supplies the fixture `open_store`."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from builder_service.api.listing import page_of_artifacts
from builder_service.garbage import collect_garbage
from service_core.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound
from service_core.options.build import BuildOptions, Limits
from service_core.options.load import LoadOptions
from service_core.store.blobs import describe_folder
from service_core.store.manifest import Manifest, Origin, SourceInfo, Verification
from service_core.store.pools import AdapterRecord, ModelRecord
from service_core.store.references import Tag

_DOOMED = "sha256:" + "d" * 64


def write_files(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return describe_folder(folder)


def register(store, folder, contents):
    """An artifact without a tag."""
    manifest = Manifest(
        source=SourceInfo(format="hf", architecture="llama", digest=""),
        options=BuildOptions(),
        limits=Limits(max_batch_size=1, max_input_len=1, max_output_len=1, max_seq_len=2),
        weights_digest="",
        files=write_files(folder, contents),
    )
    store.blobs.put(manifest.files, folder)
    return store.artifacts.register(manifest, "model", Origin("here"), Verification(kind="skipped", reason=""))


def _serve(store, artifact, folder):
    """Write a model's record, and return the file of its adapter."""
    (file,) = write_files(folder, {"lora": b"lora"})
    store.blobs.put([file], folder)
    adapter = AdapterRecord(
        kind="lora", digest=file.digest, size=4, version=1, update_time=datetime.now(), weights_digest=""
    )
    record = ModelRecord(artifact=f"model@{artifact}", options=LoadOptions(), adapters={"a": adapter})
    store.records("pools", ModelRecord).put("default/model", record)
    return file


class StoreContract:
    def test_files_come_back_as_they_went_in(self, open_store, tmp_path):
        contents = {"a/b/é x.bin": os.urandom(100_000), "empty": b"", "twin": b"same", "other twin": b"same"}
        files = write_files(tmp_path / "in", contents)
        open_store().blobs.put(files, tmp_path / "in")
        open_store().blobs.materialize(files, tmp_path / "out")
        assert {name: (tmp_path / "out" / name).read_bytes() for name in contents} == contents

    def test_racing_updates_lose_nothing(self, open_store):
        def count(_):
            counters = open_store().records("counters", int)
            return [counters.update("a/b", lambda old: (old or 0) + 1) for _ in range(5)]

        with ThreadPoolExecutor(3) as threads:
            assert sorted(value for values in threads.map(count, range(3)) for value in values) == list(range(1, 16))

    def test_a_deleted_record_is_absent_and_can_return(self, open_store):
        records = open_store().records("notes", str)
        for key in ("a/x", "a/y", "ab/x"):
            records.put(key, "old")
        before = records.versions()
        records.delete("a/x")
        assert (records.get("a/x"), records.get("a/y"), list(records.versions("a"))) == (None, "old", ["a/y"])
        assert records.groups() == ["a", "ab"]
        records.put("a/x", "new")
        assert [key for key, version in records.versions().items() if version != before[key]] == ["a/x"]
        with pytest.raises(InvalidArgument):
            records.get("../format")

    def test_newer_formats_are_refused_naming_both_versions(self, open_store):
        store = open_store()
        store.records("notes", str, version=7).put("a", "text")
        with pytest.raises(FailedPrecondition, match=r"version 7.*version 1"):
            store.records("notes", str).put("a", "older text")
        store.backend.write("format.json", b'{"format_version": 2}')
        with pytest.raises(FailedPrecondition, match=r"version 2.*version 1"):
            open_store()

    def test_damage_is_detected_and_mended_by_the_next_writer(self, open_store, tmp_path):
        store = open_store()
        digest = register(store, tmp_path / "in", {"weights": b"right"})
        (file,) = store.artifacts.manifest(digest).files
        store.backend.write(f"blobs/{file.digest.replace(':', '/')}", b"wrong")
        with pytest.raises(DataLoss, match="does not match its digest"):
            store.blobs.materialize([file], tmp_path / "out")
        assert not (tmp_path / "out/weights").exists()

        key = f"manifests/{digest.replace(':', '/')}"
        store.backend.write(key, store.backend.read(key).replace(b"llama", b"gpt_2"))
        with pytest.raises(DataLoss, match="manifest"):
            store.artifacts.manifest(digest)

        assert register(store, tmp_path / "again", {"weights": b"right"}) == digest
        store.blobs.materialize(store.artifacts.manifest(digest).files, tmp_path / "out")
        assert (tmp_path / "out/weights").read_bytes() == b"right"

    def test_collection_spares_tags_pools_adapters_and_running_writers(self, open_store, tmp_path):
        store = open_store()
        tagged, served, held, unused = (
            register(store, tmp_path / name, {"own": name.encode(), "common": b"common"})
            for name in ("tagged", "served", "held", "unused")
        )
        store.artifacts.tag(Tag("model", "latest"), tagged)
        adapter = _serve(store, served, tmp_path / "adapter")

        with store.hold([held]):
            collected = collect_garbage(store, (), min_age=0, dry_run=False)
        assert (collected.artifacts, collected.blobs, collected.freed_bytes) == (1, 1, len("unused"))
        for digest in (tagged, served, held):
            store.blobs.materialize(store.artifacts.manifest(digest).files, tmp_path / "out")
        assert store.blobs.has(adapter)
        with pytest.raises(NotFound):
            store.artifacts.tag(Tag("model", "old"), unused)

    def test_collection_stops_at_a_record_that_it_cannot_read(self, open_store, tmp_path):
        store = open_store()
        tagged, served = (register(store, tmp_path / name, {"own": name.encode()}) for name in ("tagged", "served"))
        store.artifacts.tag(Tag("model", "latest"), tagged)
        adapter = _serve(store, served, tmp_path / "adapter")
        store.records("notes", str).put("a", "text")
        blobs = store.backend.entries("blobs")
        damages = [
            lambda data: data[:30],
            lambda data: data.replace(b'"format_version":1', b'"format_version":3'),
            lambda data: data.replace(b"sha256", b"sha255"),
            lambda data: data.replace(b"adapters", b"adaptors"),
            *(
                lambda data, digest=one: data.replace(digest[-8:].encode(), b"0" * 8)
                for one in (tagged, adapter.digest)
            ),
        ]
        for key in ("records/tags/model/latest.json", "records/pools/default/model.json", "records/notes/a.json"):
            sound = store.backend.read(key)
            for damaged in {damage(sound) for damage in damages} - {sound}:
                store.backend.write(key, damaged)
                with pytest.raises((DataLoss, FailedPrecondition), match=key):
                    collect_garbage(store, (), min_age=0, dry_run=False)
            store.backend.write(key, sound)
        assert collect_garbage(store, (), min_age=0, dry_run=False).blobs == 0
        assert store.backend.entries("blobs") == blobs

    def test_a_damaged_record_harms_no_other_and_can_be_replaced_or_removed(self, open_store, tmp_path):
        store = open_store()
        digest, other = (register(store, tmp_path / name, {"own": name.encode()}) for name in ("one", "other"))
        for tag, target in (("sound", digest), ("set", digest), ("deleted", digest), ("unreadable", other)):
            store.artifacts.tag(Tag("model", tag), target)
        damaged = [
            "tags/model/set",
            "tags/model/deleted",
            f"artifacts/{other[7:]}",
            "build-keys/a",
            f"uploads/{'a' * 64}",
        ]
        for key in damaged:
            store.backend.write(f"records/{key}.json", b'{"format\xff')
        page = page_of_artifacts(store.artifacts, "", 0, "")
        assert [artifact.tags for artifact in page.artifacts] == [("sound",)]
        assert page.damaged == ["model:deleted", "model:set", "model:unreadable"]
        with pytest.raises(DataLoss, match="Delete the tag"):
            store.artifacts.get("model:set")

        store.artifacts.tag(Tag("model", "set"), digest)
        store.artifacts.untag("model:deleted")
        register(store, tmp_path / "again", {"own": b"other"})
        assert page_of_artifacts(store.artifacts, "", 0, "").damaged == []
        with pytest.raises(DataLoss, match="Upload the files again"):
            collect_garbage(store, [f"upload:{'a' * 64}"], min_age=0, dry_run=False)
        assert collect_garbage(store, (), min_age=0, dry_run=False).blobs == 0
        assert [key for key in damaged if b"\xff" in (store.backend.read(f"records/{key}.json") or b"")] == []

    @pytest.mark.parametrize("doomed", [None, [_DOOMED]], ids=["anything", "named"])
    def test_a_writer_waits_for_a_running_collection(self, open_store, doomed):
        store, entered = open_store(), threading.Event()

        def write():
            with store.hold([_DOOMED]):
                entered.set()

        writer = threading.Thread(target=write)
        with store.leases.collecting(doomed):
            writer.start()
            assert not entered.wait(0.5)
        writer.join()
        assert entered.is_set()
