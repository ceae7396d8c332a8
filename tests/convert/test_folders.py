"""Folders as people really have them give the same artifact as a clean one."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from builder_service.sources import wanted_files
from tests.convert.helpers import convert, copy_of, edit_json, edit_weights, files_of, hub_folder
from tests.support.tiny_models import reference_model

TEXTS = [
    "Hello there, how are you?",
    "  two  spaces\n\tand a tab ",
    "naïve 東京 🙂",
    "a </s> b <s>",
    "The quick fox. " * 300,
]


def hub_snapshot(folder):
    (folder.parent / "blobs").mkdir()
    for index, path in enumerate(sorted(folder.iterdir())):
        path.rename(folder.parent / "blobs" / f"{index:040x}")
        path.symlink_to(f"../blobs/{index:040x}")


def trainer_checkpoint(folder):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin", "trainer_state.json"):
        (folder / name).write_bytes(b"never read")


def stale_bin_beside_safetensors(folder):
    zeroed = {name: tensor * 0 for name, tensor in load_file(folder / "model.safetensors").items()}
    torch.save(zeroed, folder / "pytorch_model.bin")


def saved_over_shards(folder):
    """transformers leaves the index, and a copy may bring the old shards too."""
    zeroed = {name: tensor * 0 for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(zeroed, folder / "model-1.safetensors")
    index = {"weight_map": dict.fromkeys(zeroed, "model-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def windows_text(folder):
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))


def one_bin(folder):
    torch.save(reference_model(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def sharded_bin(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"pytorch_model-{index % 3}.bin" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()


def sharded_safetensors(folder):
    reference_model(folder).save_pretrained(folder / "sharded", max_shard_size="100KB")
    (folder / "model.safetensors").unlink()
    for path in (folder / "sharded").glob("model*"):
        path.rename(folder / path.name)
    assert len(list(folder.glob("model-*.safetensors"))) > 2


def saved_without_head(folder):
    def strip(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)

    edit_weights(folder, strip)


def head_kept_in_place_of_embedding(folder):
    edit_weights(folder, lambda tensors: tensors.update({"lm_head.weight": tensors.pop("transformer.wte.weight")}))


def tokenizer_that_truncates(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(8)
    tokenizer.save(str(folder / "tokenizer.json"))


def tokenizer_with_remote_code(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    (folder / "own.py").write_text("raise SystemExit('remote code ran')")


@pytest.mark.parametrize(
    ("family", "change"),
    [
        *(("llama", change) for change in (hub_snapshot, trainer_checkpoint, stale_bin_beside_safetensors)),
        *(("llama", change) for change in (windows_text, sharded_bin, sharded_safetensors, saved_over_shards)),
        *(("llama", change) for change in (tokenizer_that_truncates, tokenizer_with_remote_code)),
        *((family, one_bin) for family in ("gpt2", "t5", "bart", "mixtral", "gpt-neox")),
        ("gpt2", saved_without_head),
        ("gpt2", head_kept_in_place_of_embedding),
    ],
)
def test_the_same_artifact_comes_out(family, change, source, tmp_path):
    folder = copy_of(source(family), tmp_path / "mes modèles" / "checkpoint-500")
    change(folder)
    convert(source(family), tmp_path / "clean")
    convert(folder, tmp_path / "changed")
    assert files_of(tmp_path / "changed") == files_of(tmp_path / "clean")


@pytest.mark.parametrize("spelling", ["bf16", "BF16", "torch.bfloat16"])
def test_the_config_gives_the_default_dtype(spelling, source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "model")
    edit_json(folder / "config.json", "dtype", torch_dtype=spelling)
    assert convert(folder, tmp_path / "artifact").dtype == "bfloat16"


def test_an_adapter_beside_the_weights_is_pointed_out(source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "model")
    (folder / "adapter_config.json").write_text("{}")
    assert "adapter_config.json" in wanted_files([path.name for path in folder.iterdir()])
    assert "set merge_lora" in convert(folder, tmp_path / "artifact").notes[0]


def test_a_tokenizer_can_come_from_elsewhere(source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "model")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    convert(source("llama"), tmp_path / "own")
    convert(folder, tmp_path / "borrowed", tokenizer=str(source("llama")))
    assert files_of(tmp_path / "borrowed") == files_of(tmp_path / "own")


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "removed"),
    [("openai-community/gpt2", "tokenizer.json"), ("google-t5/t5-small", "tokenizer.json"), ("facebook/bart-base", "")],
)
def test_a_tokenizer_gives_the_ids_of_transformers_even_from_its_older_files(model, removed, source, tmp_path):
    original, folder = hub_folder(model), tmp_path / "files"
    folder.mkdir()
    for path in original.iterdir():
        if path.name != removed:
            (folder / path.name).symlink_to(path)
    convert(source("llama"), tmp_path, tokenizer=str(folder))
    ours = Tokenizer.from_file(str(tmp_path / "tokenizer" / "tokenizer.json"))
    theirs = transformers.AutoTokenizer.from_pretrained(original)
    assert [ours.encode(text).ids for text in TEXTS] == [theirs(text).input_ids for text in TEXTS]


def test_only_one_copy_of_the_weights_is_fetched():
    wanted = ["config.json", "model-1.safetensors", "model.safetensors.index.json", "tokenizer.json", "tokenizer.model"]
    others = [
        "consolidated.safetensors",
        "pytorch_model.bin",
        "onnx/config.json",
        "original/tokenizer.model",
        "README.md",
    ]
    assert wanted_files(wanted + others) == wanted
    assert wanted_files(["config.json", "tf_model.h5"]) == ["config.json"]
    assert wanted_files(["config.json", "rank0.safetensors"]) == ["config.json", "rank0.safetensors"]
    assert wanted_files(["adapter_config.json", "adapter_model.safetensors"]) == ["adapter_config.json"]
    assert wanted_files([".git/HEAD", "context/model.yaml", "weights/.metadata"]) == [
        "context/model.yaml",
        "weights/.metadata",
    ]
