"""Blobs and records that are damaged, before or after a model has loaded. Its files are links to the blobs."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

from service_core.store import Store
from tests.adapters.peft_files import random_peft
from tests.adapters.peft_models import ENABLED
from tests.runtime.support import refused, runtime
from tests.store.damage import blob_path, flip
from tests.support.services import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def own(client, source, tmp_path_factory):
    """A runtime that serves `m`, on a store of its own with copies of two artifacts."""
    folder, options = tmp_path_factory.mktemp("damage"), {"dtype": "float32", "verify": False}
    whole = client.build(source("llama"), "damage-whole", **options, **ENABLED).wait()
    split = client.build(source("llama"), "damage-split", **options, tp=2).wait()
    files = {file.path: file for file in whole.files} | {f"split/{file.path}": file for file in split.files}
    shared, store = client.home / "store", folder / "store"
    (store / "blobs/sha256").mkdir(parents=True)
    for file in files.values():
        shutil.copyfile(blob_path(shared, file.digest), blob_path(store, file.digest))
    originals, copies = (Store(str(each), folder / "cache").artifacts for each in (shared, store))
    for artifact in map(originals.get, (whole.reference, split.reference)):
        copies.register(artifact.manifest, artifact.name, artifact.origin, artifact.verification)
    with runtime(store, folder / "home", echo=False, pool="p") as own:
        own.load("m", whole)
        own.store, own.source, own.whole, own.split = store, source("llama"), whole.reference, split.reference
        own.blobs = {path: blob_path(store, file.digest) for path, file in files.items()}
        yield own


def _tokens(own, **options):
    return own.generate("m", "Hello", max_tokens=6, temperature=0, ignore_eos=True, **options).token_ids


@pytest.mark.parametrize(
    ("path", "place"),
    [("generation.json", 0), ("checkpoint/rank0.safetensors", 0), ("checkpoint/rank0.safetensors", -1)],
)
def test_a_damaged_blob_is_never_served_whether_or_not_a_worker_can_load_it(own, path, place):
    flip(own.blobs[path], place)
    try:
        with refused("DATA_LOSS", "BLOB_CORRUPTED", path.removeprefix("checkpoint/")):
            own.load("other", own.whole)
    finally:
        flip(own.blobs[path], place)
    assert [model.name for model in own.list_models()] == ["m"]


def test_a_newer_or_damaged_record_is_refused_alone_and_can_be_removed(own):
    right, record = _tokens(own), own.store / "records/pools/p/m.json"
    newer, later, cut = (record.with_stem(name) for name in ("newer", "later", "cut"))
    newer.write_text(json.dumps({"format_version": 3, "value": {}}))
    with refused("FAILED_PRECONDITION", "FORMAT_TOO_NEW", "version 3", "version 2"):
        own.generate("newer", [50])
    later.write_text(record.read_text().replace('"options":{', '"options":{"turbo":true'))
    with refused("FAILED_PRECONDITION", "FORMAT_TOO_NEW", "turbo"):
        own.generate("later", [50])
    cut.write_text(record.read_text()[:50])
    with refused("DATA_LOSS", "RECORD_CORRUPTED", 'adapters="drop"'):
        own.unload("cut")
    assert _tokens(own) == right
    for unreadable in (newer, later, cut):
        own.unload(unreadable.stem, adapters="drop")
        assert not unreadable.exists()


def test_a_first_guide_does_not_read_a_damaged_tokenizer(own):
    blob = own.blobs["tokenizer/tokenizer.json"]
    flip(blob, 0)
    try:
        assert own.generate("m", "Hello", choices=["yes"]).text.strip() == "yes"
    finally:
        flip(blob, 0)


@pytest.mark.parametrize("kind", ["lora", "prompt_table"])
def test_an_adapter_is_checked_when_the_worker_reads_it_and_a_put_mends_it(own, tmp_path, kind):
    source = random_peft(own.source, tmp_path, 0) if kind == "lora" else np.ones((2, 64), np.float32)
    put = getattr(own, f"put_{kind}")
    blob = blob_path(own.store, put("m", kind, source).digest)
    sound = blob.read_bytes()
    flip(blob, -4)
    with refused("DATA_LOSS", "ADAPTER_DAMAGED"):
        _tokens(own, **{kind: kind})
    put("m", kind, source)
    assert blob.read_bytes() == sound
    assert _tokens(own, **{kind: kind}) != _tokens(own)


def test_dora_is_not_bound_to_damaged_weights(own, tmp_path):
    blob, dora = own.blobs["checkpoint/rank0.safetensors"], random_peft(own.source, tmp_path, 1)
    flip(blob)
    with refused("DATA_LOSS", "BLOB_CORRUPTED", "rank0.safetensors"):
        own.put_lora("m", "dora", dora)
    flip(blob)
    own.put_lora("m", "dora", dora)
    assert _tokens(own, lora="dora") != _tokens(own)


def test_a_restart_refuses_damaged_weights_until_the_store_is_repaired(own):
    right, blob = _tokens(own), own.blobs["checkpoint/rank0.safetensors"]
    flip(blob)
    assert _tokens(own) == right
    os.kill(own.worker_pid("m"), signal.SIGKILL)
    wait_until(lambda: (error := own.get_model("m").error) and error.reason == "BLOB_CORRUPTED")
    with refused("UNAVAILABLE", "MODEL_FAILED", "rank0.safetensors"):
        _tokens(own)
    flip(blob)
    wait_until(lambda: own.get_model("m").state == "ready")
    assert _tokens(own) == right


def test_a_swap_to_damaged_weights_of_any_rank_leaves_the_old_model_serving(own):
    right = _tokens(own)
    for rank in range(2):
        flip(blob := own.blobs[f"split/checkpoint/rank{rank}.safetensors"])
        with refused("DATA_LOSS", "BLOB_CORRUPTED", f"rank{rank}.safetensors"):
            own.load("m", own.split, device="cpu", adapters="drop")
        flip(blob)
        assert _tokens(own) == right
    assert own.load("m", own.split, device="cpu", adapters="drop").artifact == own.split
    assert _tokens(own) == right
