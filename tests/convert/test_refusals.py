import json
import shutil
import subprocess
import sys

import pytest
import torch

from builder_service.planning.preview import preview_config
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from tests.convert.helpers import convert, copy_of, edit_json, edit_weights, refusal
from tests.convert.test_logits import LONGROPE
from tests.support.tiny_models import FAMILIES

UP = "model.layers.1.mlp.up_proj.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.fixture
def folder(source, tmp_path):
    return copy_of(source("llama"), tmp_path / "model")


def config(*removed, **changes):
    return lambda folder: edit_json(folder / "config.json", *removed, **changes)


def weights(edit):
    return lambda folder: edit_weights(folder, edit)


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def remove(name):
    return lambda folder: (folder / name).unlink()


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1000])


def index_naming(file):
    def damage(folder):
        (folder / "model.safetensors").rename(folder / "model-1.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: file}}))

    return damage


def as_adapter(folder):
    (folder / "config.json").unlink()
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')


DAMAGE = {
    "architecture": (config(model_type="mamba"), "UNKNOWN_ARCHITECTURE", "'mamba'"),
    "no-config": (remove("config.json"), "UNKNOWN_FORMAT", "no config.json"),
    "broken-config": (write("config.json", "{"), "FILE_MALFORMED", "config.json"),
    "missing-key": (config("hidden_size"), "INVALID_CONFIG", "hidden_size is missing"),
    "wrong-type": (config(num_hidden_layers="many"), "INVALID_CONFIG", "num_hidden_layers is 'many'"),
    "huge": (config(num_hidden_layers=10**6), "UNSUPPORTED_CONFIG", "1 to 1024"),
    "heads": (config(num_key_value_heads=3), "UNSUPPORTED_CONFIG", "3 key-value heads do not divide"),
    "rope": (config(rope_scaling={"rope_type": "yarn"}), "UNSUPPORTED_CONFIG", "`factor`"),
    "no-weights": (remove("model.safetensors"), "WEIGHTS_NOT_FOUND", "pytorch_model.bin"),
    "truncated": (truncate, "FILE_TRUNCATED", "model.safetensors"),
    "lfs": (write("model.safetensors", LFS_POINTER), "GIT_LFS_POINTER", "git lfs pull"),
    "missing-shard": (index_naming("model-2.safetensors"), "FILE_NOT_FOUND", "model-2.safetensors is missing"),
    "shard-elsewhere": (index_naming("../model/model-1.safetensors"), "FILE_NOT_FOUND", "not in the same folder"),
    "missing-tensor": (weights(lambda tensors: tensors.pop(UP)), "MISSING_TENSOR", UP),
    "missing-head": (weights(lambda tensors: tensors.pop("lm_head.weight")), "MISSING_TENSOR", "lm_head.weight"),
    "unknown-tensor": (weights(lambda tensors: tensors.update(gate=torch.ones(1))), "UNKNOWN_TENSOR", "gate"),
    "wrong-shape": (weights(lambda tensors: tensors.update({UP: tensors[UP][:90]})), "WRONG_SHAPE", "[90, 64]"),
    "integers": (weights(lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)})), "WRONG_SHAPE", "int8"),
    "no-tokenizer": (remove("tokenizer.json"), "UNSUPPORTED_CONFIG", "set the option tokenizer"),
    "generation": (write("generation_config.json", '{"top_p": 7}'), "INVALID_CONFIG", "generation_config.json"),
    "adapter": (as_adapter, "SOURCE_IS_ADAPTER", "base model (org/base) with max_lora_rank"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_bad_source_is_refused_by_its_cause(case, folder):
    damage, reason, named = DAMAGE[case]
    damage(folder)
    error = refusal(folder)
    assert error.reason == reason
    assert named in error.message


def test_a_path_that_is_not_the_model_folder_gets_directions(folder):
    assert refusal(folder / "nowhere").reason == "SOURCE_NOT_FOUND"
    assert "its subfolder model?" in refusal(folder.parent).message
    assert "Give the folder" in refusal(folder / "model.safetensors").message
    assert "tiny-llama" in refusal("random:huge").message


def test_every_complaint_comes_at_once(folder):
    edit_json(folder / "config.json", hidden_act="mish", rope_scaling={"rope_type": "spiral"})
    edit_weights(folder, lambda tensors: tensors.pop(UP))
    error = refusal(folder, tp=3, pp=5, max_seq_len=9999, tokens_per_block=24, max_lora_rank=8, lora_targets=("nope",))
    for named in (
        "'mish'",
        "'spiral'",
        "tp=3 does not divide the 4 attention heads",
        "pp=5",
        "9999",
        "=24",
        "'nope'",
        UP,
    ):
        assert named in error.message


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"embedding_sharding_dim": 1}, "needs use_parallel_embedding"),
        ({"use_embedding_sharing": True}, "this model's is not"),
        ({"implicit_relative_attention": True}, "such as T5"),
        ({"skip_cross_kv": True}, "encoder-decoder"),
        ({"lora_targets": ("attn_q",)}, "needs max_lora_rank"),
        ({"max_input_len": 100, "max_seq_len": 50}, "max_input_len=100 is more than max_seq_len"),
        ({"max_virtual_tokens": 600}, "leaves no room"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, named, source):
    error = refusal(source("llama"), **options)
    assert error.reason == "INVALID_OPTIONS"
    assert named in error.message


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0}}, "alpha"),
        ("phi3", {"rope_scaling": LONGROPE | {"short_mscale": 1.2, "long_mscale": 1.2}}, "short_mscale"),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 50.0}}}, "each type of layer"),
        ("phi3", {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("bloom", {"pretraining_tp": 2, "slow_but_exact": True}, "slow_but_exact"),
    ],
)
def test_a_config_option_that_we_do_not_run_is_refused_before_any_weights(family, changes, named, source, tmp_path):
    edit_json(shutil.copyfile(source(family) / "config.json", tmp_path / "config.json"), **changes)
    with pytest.raises(InvalidArgument, match=named):
        preview_config(tmp_path / "config.json", BuildOptions(implementation="tuned"))


def test_a_weight_beyond_float16_suggests_bfloat16(folder, tmp_path):
    edit_weights(folder, lambda tensors: tensors[UP][5, 5].fill_(-1e5))
    with pytest.raises(InvalidArgument, match=r"layers\.1\.mlp\.up_proj\.weight .* 100000.*bfloat16"):
        convert(folder, tmp_path / "half", dtype="float16")
    assert convert(folder, tmp_path / "brain", dtype="bfloat16").dtype == "bfloat16"


def test_a_damaged_tokenizer_is_named(folder, tmp_path):
    (folder / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(InvalidArgument) as caught:
        convert(folder, tmp_path / "artifact")
    assert caught.value.reason == "INVALID_TOKENIZER"


def test_fp8_is_refused_where_there_is_no_text_to_calibrate_on(source):
    assert "quantization=int8" in refusal(source("nougat"), kv_cache_quantization="fp8").message


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_alone_tells_a_good_build_from_a_bad_one(family, source):
    preview_config(source(family) / "config.json", BuildOptions(tp=2))
    with pytest.raises(InvalidArgument, match="tp=5 does not divide"):
        preview_config(source(family) / "config.json", BuildOptions(tp=5))


def test_the_preview_and_a_build_from_the_cache_need_no_torch():
    check = "import sys, builder_service.job.prepare; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
