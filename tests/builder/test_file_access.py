"""A build, or a put of an adapter, opens only the files that were allowed and hashed."""

import json

import pytest
from safetensors import safe_open

from builder_service.sources.wanted import WANTED
from service_core.locations import Locations
from service_core.locations.paths import list_files
from service_core.store import Store
from tests.builder.support import build_failure
from tests.convert.helpers import copy_of
from tests.support.tiny_models import tiny_model


def as_one_shard(folder, name):
    with safe_open(folder / "model.safetensors", "np") as file:
        places = dict.fromkeys(file.keys(), name)
    (folder / "model.safetensors").rename(folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.mark.slow
def test_shards_with_mistrals_name_decide_the_artifact(client, tmp_path):
    folders = [
        as_one_shard(tiny_model("llama", tmp_path / str(seed), seed), "consolidated-1.safetensors") for seed in (1, 2)
    ]
    built = [client.build(folder, "consolidated", verify=False).wait() for folder in folders]
    assert built[0].weights_digest != built[1].weights_digest


@pytest.mark.parametrize("name", ["optimizer-1.safetensors", "model-1.weights"])
def test_a_shard_that_was_not_hashed_is_not_read(name, client, source, tmp_path):
    error = build_failure(client, as_one_shard(copy_of(source("llama"), tmp_path / "model"), name), "x", verify=False)
    assert error.reason == "FILE_NOT_FOUND"
    assert f"{name} is not named like a shard" in error.message


@pytest.mark.parametrize(
    ("field", "names", "location"),
    [
        ("source", ["config.json", "model.safetensors"], ""),
        ("source", ["model.nemo"], "model.nemo"),
        ("tokenizer", ["tokenizer.json", "additional_chat_templates/tool_use.jinja"], ""),
        ("merge_lora", ["adapter_config.json", "adapter_model.safetensors"], ""),
    ],
)
def test_readers_are_shown_nothing_else(field, names, location, tmp_path):
    folder = tmp_path / "allowed"
    for name in [*names, "other.nemo", "rank0.safetensors", "dict.en.txt", ".hidden/weights"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "context").symlink_to(tmp_path)
    locations = Locations(Store(str(tmp_path / "store"), tmp_path / "cache"), tmp_path / "cache", [folder], [])
    fetched = locations.fetch(str(folder / location), tmp_path / "scratch", wanted=WANTED[field])
    shown = fetched.path.parent if location else fetched.path
    assert list_files(shown) == sorted(fetched.files) == sorted(names)
    assert not (shown / ".hidden").exists()
