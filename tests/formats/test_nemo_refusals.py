"""Checkpoints that cannot be built are refused by name, and damaged ones never raise anything else."""

import io
import os
import pickle
import random
import shutil
import tarfile

import pytest

from model_formats.nemo import archive
from service_core.errors import ServiceError
from tests.formats import nemo_writer as nemo
from tests.formats.nemo_writer import SAMPLES, converted

TORCH_DIST, ZARR = "llama/torch_dist.nemo", "llama/zarr.nemo"


def refusal(path, **options):
    with pytest.raises(ServiceError) as caught:
        converted(path, **options)
    return caught.value


def test_all_complaints_come_at_once(tmp_path):
    changes = {"position_embedding_type": "alibi", "transformer_block_type": "normformer", "activation": "mish"}
    error = refusal(nemo.unpacked_sample(TORCH_DIST, tmp_path, **changes), tp=3)
    assert error.reason == "UNSUPPORTED_CONFIG"
    assert all(word in error.message for word in ("alibi", "normformer", "mish", "tp=3"))


@pytest.mark.parametrize(
    ("changes", "reason", "words"),
    [
        ({"num_layers": 3}, "MISSING_TENSOR", "decoder.layers.2."),
        ({"num_layers": 1}, "UNKNOWN_TENSOR", "decoder.layers.1."),
        ({"num_layers": 10**9}, "INVALID_CONFIG", "num_layers"),
        ({"num_query_groups": 4}, "WRONG_SHAPE", "linear_qkv"),
        ({"hidden_size": "wide"}, "INVALID_CONFIG", "hidden_size"),
        ({"hidden_size": 2**40}, "UNSUPPORTED_CONFIG", "hidden_size"),
        ({"target": "nemo.collections.MegatronT5Model"}, "UNSUPPORTED_CONFIG", "MegatronT5Model"),
        ({"num_moe_experts": 2, "moe_router_load_balancing_type": "sinkhorn"}, "UNSUPPORTED_CONFIG", "sinkhorn"),
    ],
)
def test_configs_that_do_not_fit(changes, reason, words, tmp_path):
    error = refusal(nemo.unpacked_sample(TORCH_DIST, tmp_path, **changes))
    assert (error.reason, words in error.message) == (reason, True)


@pytest.mark.parametrize("model_type", ["bert", "gemma", "falcon"])
def test_a_model_type_that_is_unknown_or_contradicts_the_config(model_type):
    assert model_type in refusal(SAMPLES / TORCH_DIST, model_type=model_type).message


def test_nemo2_folders(tmp_path):
    folder = nemo.nemo2_sample(tmp_path / "model", {"_target_": "nemo.collections.llm.Qwen2Model"}, qk_layernorm=True)
    assert all(word in refusal(folder).message for word in ("Qwen2Model", "qk_layernorm"))
    (folder / "context" / "model.yaml").unlink()
    assert "no context/model.yaml" in refusal(folder).message


@pytest.mark.parametrize("name", ["lora_all.nemo", "ptuning.nemo"])
def test_an_adapter_given_as_a_model(name):
    assert refusal(SAMPLES / "llama" / name).reason == "SOURCE_IS_ADAPTER"


@pytest.mark.parametrize(
    ("name", "kind"), [("../out", tarfile.REGTYPE), ("/out", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)]
)
def test_a_member_that_leaves_its_folder(name, kind, tmp_path):
    path = shutil.copyfile(SAMPLES / TORCH_DIST, tmp_path / "model.nemo")
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "../out"
    with tarfile.open(path, "a") as tar:
        tar.addfile(member, io.BytesIO())
    assert refusal(path).reason == "UNSAFE_ARCHIVE"


def test_an_index_that_leaves_its_folder_or_names_code(tmp_path):
    index = nemo.unpacked_sample(TORCH_DIST, tmp_path) / "model_weights" / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    assert refusal(tmp_path).reason == "UNSAFE_ARCHIVE"
    index.write_bytes(pickle.dumps(os.getcwd))
    assert refusal(tmp_path).reason == "UNSAFE_PICKLE"


def test_archives_beyond_the_limits(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "zeros").write_bytes(bytes(2**20))
    monkeypatch.setattr(archive, "_ALWAYS_UNPACKED_BYTES", 0)
    assert refusal(nemo.pack(tmp_path / "in", tmp_path / "model.nemo", "w:gz")).reason == "ARCHIVE_TOO_LARGE"
    monkeypatch.setattr(archive, "MAX_MEMBERS", 5)
    assert refusal(SAMPLES / TORCH_DIST).reason == "ARCHIVE_TOO_LARGE"


@pytest.mark.parametrize("lost", ["mp_rank_00", "mp_rank_01"])
def test_a_missing_rank(lost, tmp_path):
    plan, tensors = converted(SAMPLES / TORCH_DIST)
    shutil.rmtree(nemo.unpacked_sample(TORCH_DIST, tmp_path) / "model_weights")
    spec = plan.spec.decoder
    nemo.write_ranks(tmp_path, nemo.rank_states(spec, nemo.megatron_state(spec, tensors), 2, 1))
    shutil.rmtree(tmp_path / lost)
    assert "rank folders" in refusal(tmp_path).message


def test_missing_and_short_chunks(tmp_path):
    chunk = nemo.unpacked_sample(ZARR, tmp_path / "zarr") / "model_weights" / "model.output_layer.weight" / "1.0"
    chunk.write_bytes(chunk.read_bytes()[:-2])
    assert refusal(tmp_path / "zarr").reason == "FILE_TRUNCATED"
    chunk.unlink()
    assert refusal(tmp_path / "zarr").reason == "FILE_NOT_FOUND"
    data = nemo.unpacked_sample(TORCH_DIST, tmp_path / "dist") / "model_weights" / "__1_1.distcp"
    data.write_bytes(data.read_bytes()[:1000])
    assert refusal(tmp_path / "dist").reason == "FILE_TRUNCATED"


def damage(data, rng, within=None):
    """Cut the data, or change, drop or repeat a few bytes of it."""
    at, size = rng.randrange(min(len(data), within or len(data))), rng.choice([1, 1, 2, 8])
    middle = rng.choice(
        [rng.randbytes(size), bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 : at + size], b"", b"9" * size]
    )
    return data[:at] if rng.random() < 0.1 else data[:at] + middle + data[at + size :]


def count_refusals(file, read, rounds, within=None):
    """Damage to a weight's value cannot be seen. All other damage must give a ServiceError."""
    rng, whole, refused = random.Random(file.name), file.read_bytes(), 0
    for _ in range(rounds * int(os.environ.get("ENGINEHOUSE_TEST_FUZZ", "1"))):
        # A new file each time, since the last one may still be mapped.
        file.unlink()
        file.write_bytes(damage(whole, rng, within))
        try:
            read()
        except ServiceError:
            refused += 1
    return refused


@pytest.mark.parametrize(
    ("sample", "pattern"),
    [
        (TORCH_DIST, "model_config.yaml"),
        (TORCH_DIST, "*.model"),
        (TORCH_DIST, "model_weights/.metadata"),
        (TORCH_DIST, "model_weights/__0_0.distcp"),
        (ZARR, "model_weights/*qkv.weight/.zarray"),
    ],
)
def test_damaged_members(sample, pattern, tmp_path):
    file = next(nemo.unpacked_sample(sample, tmp_path).glob(pattern))
    assert count_refusals(file, lambda: converted(tmp_path), 30) > 5


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_damaged_archives(mode, tmp_path):
    path = nemo.pack(nemo.unpacked_sample(TORCH_DIST, tmp_path / "in"), tmp_path / "model.nemo", mode)
    assert count_refusals(path, lambda: converted(path), 30, within=3000) > 5
