"""NeMo's exporter on Hugging Face models, and in a job of several ranks. tests/formats has its NeMo checkpoints."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from enginehouse import Error
from enginehouse.nemo import TensorRTLLM
from enginehouse.nemo.options import build_options

pytestmark = pytest.mark.slow

CHECKPOINT = Path(__file__).parents[1] / "data/checkpoints/llama/torch_dist.nemo"
RANK = """
import sys
import torch.distributed
from enginehouse.nemo import TensorRTLLM

rank, checkpoint = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=2)
exporter = TensorRTLLM("exported", load_model=False)
exporter.export(checkpoint, dtype="float32", build_rank=1)
print(f"loaded: {exporter.model is not None}, exported: {TensorRTLLM('exported').model is not None}")
"""


def test_a_length_that_the_caller_gives_counts_even_if_it_is_nemos_default():
    defaults = {name: entry.default for name, entry in inspect.signature(TensorRTLLM.export).parameters.items()}
    assert (defaults["max_input_len"], defaults["max_seq_len"]) == (256, 512)
    options = build_options(TensorRTLLM.export, defaults | {"max_input_len": 256}, has_adapters=False)
    assert options == {"dtype": None, "max_batch_size": 8, "max_input_len": 256}


def test_export_hf_model_gives_the_text_of_transformers_whatever_fleet_is_set(source, tmp_path, monkeypatch):
    import transformers

    from tests.support.tiny_models import reference_model

    folder = source("llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The quick fox", return_tensors="pt").input_ids
    expected = reference_model(folder).generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
    monkeypatch.setenv("ENGINEHOUSE_QUEUE", f"sqlite:///{tmp_path}/fleet.sqlite")
    monkeypatch.setenv("ENGINEHOUSE_STORE", str(tmp_path / "fleet"))
    exporter = TensorRTLLM(tmp_path / "exported")
    try:
        exporter.export_hf_model(str(folder), max_output_len=256, max_input_len=64, model_type="LlamaForCausalLM")
        answer = exporter.forward(["The quick fox"], max_output_len=8)
        assert answer == [[tokenizer.decode(expected, skip_special_tokens=True)]]
        assert (exporter.model.limits.max_seq_len, exporter.get_hf_model_dtype(folder)) == (320, "float32")
    finally:
        exporter.unload_engine()
    assert [path.name for path in tmp_path.iterdir()] == ["exported"]


def test_a_conversion_keeps_existing_weights_unless_it_may_delete_them(tmp_path):
    (tmp_path / "rank1.safetensors").write_text("mine")
    with pytest.raises(Error, match=r"rank1\.safetensors already exists"):
        TensorRTLLM(tmp_path).convert_to_safe_tensors(CHECKPOINT, delete_existing_files=False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_conversion_leaves_nothing_of_an_earlier_one(tmp_path):
    (tmp_path / "decoder").mkdir()
    for name in ("decoder/config.json", "decoder/rank0.safetensors", "rank1.safetensors", "notes.txt"):
        (tmp_path / name).write_text("earlier")
    exporter = TensorRTLLM(tmp_path)
    try:
        exporter.convert_to_safe_tensors(CHECKPOINT)
    finally:
        exporter.unload_engine()
    files = {path.name for path in [*tmp_path.iterdir(), *tmp_path.glob("decoder/*")] if path.is_file()}
    assert files == {
        "config.json",
        "spec.json",
        "rank0.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "notes.txt",
    }


def test_only_the_build_rank_exports_and_the_other_waits_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = ([sys.executable, "-c", RANK, rank, CHECKPOINT, tmp_path / "meeting"] for rank in "01")
    ranks = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        said = [rank.communicate(timeout=600)[0].splitlines()[-1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert said == ["loaded: False, exported: True", "loaded: True, exported: True"]
