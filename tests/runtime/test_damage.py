"""Blobs that are damaged after a model has loaded. Its files are links to them."""

import os
import shutil
import signal

import numpy as np
import pytest

from tests.adapters.peft_files import random_peft
from tests.adapters.peft_models import ENABLED
from tests.runtime.support import refused, runtime
from tests.store.damage import blob_path, flip
from tests.support.services import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def own(client, serve, tmp_path_factory):
    """A runtime on a copy of the store, which serves `m`."""
    served, folder = serve("llama", **ENABLED), tmp_path_factory.mktemp("damage")
    split = client.build(served.folder, "damage-split", tp=2, dtype="float32", verify=False).wait()
    files = {file.path: file for file in served.artifact.files} | {f"split/{file.path}": file for file in split.files}
    store = shutil.copytree(client.home / "store", folder / "store", ignore=shutil.ignore_patterns("blobs", "leases"))
    (store / "blobs/sha256").mkdir(parents=True)
    for file in files.values():
        shutil.copyfile(blob_path(client.home / "store", file.digest), blob_path(store, file.digest))
    with runtime(store, folder / "home", echo=False) as own:
        own.load("m", served.name)
        own.store, own.source, own.split = store, served.folder, split.reference
        own.blobs = {path: blob_path(store, file.digest) for path, file in files.items()}
        yield own


def _tokens(own, **options):
    return own.generate("m", "Hello", max_tokens=6, temperature=0, ignore_eos=True, **options).token_ids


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
