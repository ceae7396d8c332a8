"""Qwen3-VL's experts are published with their inputs first, and saved by transformers 5 with their outputs first."""

import pytest
from safetensors.torch import load_file, save_file

from tests.pictures.running import Built, assert_close, run
from tests.pictures.tiny import picture, write_source


@pytest.mark.slow
def test_the_other_layout_gives_transformers_logits(tmp_path):
    tensors = load_file(file := write_source("qwen3_vl_moe", tmp_path / "source") / "model.safetensors")
    turned = {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
    assert len(turned) == 4
    save_file(tensors | turned, turned_file := tmp_path / "turned", {"format": "pt"})
    turned_file.replace(file)
    built, chat = Built(file.parent, tmp_path / "artifact"), ("What is {}?", [picture(0)])
    with built.open() as executor:
        assert_close(run(executor, built.request(*chat))[0][0], built.expected(*chat))
