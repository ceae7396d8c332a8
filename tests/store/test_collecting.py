"""Collections that die, and lists of many artifacts."""

import os
import subprocess
import sys

import pytest

from builder_service.api.listing import page_of_artifacts
from builder_service.garbage import collect_garbage
from service_core.errors import DataLoss
from service_core.store import Store
from service_core.store.references import Tag
from tests.store.contract import register

_DYING = """
import os, sys
from pathlib import Path
from service_core.store import Store
with Store(sys.argv[1], Path(sys.argv[2])).leases.collecting(sys.argv[3:]):
    os._exit(0)
"""


def test_a_dead_collector_holds_up_no_writer_of_other_things_and_none_on_its_machine(tmp_path, monkeypatch):
    monkeypatch.delattr("service_core.store.leases.log")  # A writer that waits says so.
    doomed, other = (f"sha256:{letter * 64}" for letter in "ab")
    subprocess.run([sys.executable, "-c", _DYING, tmp_path / "store", tmp_path / "here", doomed], check=True)
    claims = tmp_path / "store/records/leases/collectors"
    with Store(str(tmp_path / "store"), tmp_path / "elsewhere").hold([other]):
        assert len(list(claims.iterdir())) == 1
    with Store(str(tmp_path / "store"), tmp_path / "here").hold([doomed]):
        assert list(claims.iterdir()) == []


def test_a_damaged_lease_counts_until_it_would_have_lapsed(tmp_path):
    store = Store(str(tmp_path / "store"), tmp_path / "cache")
    for role in ("writers", "collectors"):
        store.backend.write(f"records/leases/{role}/a.json", b"{")
    with pytest.raises(DataLoss, match="leases/writers"):
        collect_garbage(store, (), min_age=0, dry_run=False)
    for path in tmp_path.glob("store/records/leases/*/*"):
        os.utime(path, (0, 0))
    with store.hold([]):
        collect_garbage(store, (), min_age=0, dry_run=False)
    assert list(tmp_path.glob("store/records/leases/*/*")) == []


def test_what_appears_during_a_collection_keeps_its_files(tmp_path, monkeypatch):
    store = Store(str(tmp_path / "store"), tmp_path / "cache")
    register(store, tmp_path / "old", {"shared": b"shared", "own": b"old"})
    collecting, late = store.leases.collecting, []

    def after_the_first_look(doomed):
        late.append(register(store, tmp_path / "new", {"shared": b"shared"}))
        return collecting(doomed)

    monkeypatch.setattr(store.leases, "collecting", after_the_first_look)
    collected = collect_garbage(store, (), min_age=0, dry_run=False)
    assert (collected.artifacts, collected.blobs) == (1, 1)
    store.blobs.materialize(store.artifacts.manifest(late[0]).files, tmp_path / "out")


def test_a_page_of_artifacts_reads_about_its_own_records(tmp_path, monkeypatch):
    store = Store(str(tmp_path / "store"), tmp_path / "cache")
    digests = sorted(register(store, tmp_path / text, {"weights": text.encode()}) for text in "ab")
    expected = [(name, digest) for name in sorted(["m", "m-1", "m.2", *map(str, range(12))]) for digest in digests]
    for name, digest in [*expected, ("m-0", digests[0])]:
        store.artifacts.tag(Tag(name, digest[-8:]), digest)
    store.artifacts.untag(f"m-0@{digests[0]}")
    reads, read = [], store.backend.read
    monkeypatch.setattr(store.backend, "read", lambda key: reads.append(key) or read(key))

    listed, token = [], ""
    while token or not listed:
        reads.clear()
        artifacts, _, token = page_of_artifacts(store.artifacts, "", 3, token)
        listed += [(artifact.name, artifact.digest) for artifact in artifacts]
        labels = [key for key in reads if key.startswith("records/labels/")]
        assert len(labels) == len(artifacts) and len(reads) - len(labels) <= 16
    assert listed == expected


def test_the_tags_of_one_name_are_read_again_only_when_they_change(tmp_path, monkeypatch):
    store, other = (Store(str(tmp_path / "store"), tmp_path / "cache") for _ in range(2))
    first, second = (register(store, tmp_path / text, {"weights": text.encode()}) for text in "ab")
    for tag in "abcd":
        other.artifacts.tag(Tag("m", tag), first)
    assert store.artifacts.get("m:a").tags == tuple("abcd")
    other.artifacts.tag(Tag("m", "a"), second)
    other.artifacts.untag("m:b")
    other.backend.write("records/tags/m/c.json", b"{")
    reads, read = [], store.backend.read
    monkeypatch.setattr(store.backend, "read", lambda key: reads.append(key) or read(key))
    page = page_of_artifacts(store.artifacts, "m", 0, "")
    assert ({one.digest: one.tags for one in page.artifacts}, page.damaged) == (
        {first: ("d",), second: ("a",)},
        ["m:c"],
    )
    assert sorted(key for key in reads if "tags" in key) == ["records/tags/m/a.json", "records/tags/m/c.json"]
