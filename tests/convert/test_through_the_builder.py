"""The unusual sources also pass the builder's own comparison with transformers."""

import pytest

from tests.convert.helpers import copy_of, edit_json
from tests.convert.test_folders import hub_snapshot, stale_bin_beside_safetensors, trainer_checkpoint, windows_text
from tests.convert.test_logits import LONGROPE, ORIGINAL
from tests.support.tiny_models import FAMILIES


def test_a_folder_with_every_quirk_is_built_and_verified(client, source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "mes modèles" / "checkpoint-500")
    edit_json(folder / "config.json", "dtype", torch_dtype="bf16")
    for change in (stale_bin_beside_safetensors, windows_text, trainer_checkpoint, hub_snapshot):
        change(folder)
    assert client.build(folder, "quirks", dtype="BF16").wait().verification.kind == "compared"


def test_longrope_is_verified_at_its_full_length(client, source):
    folder = source("phi3", rope_scaling=LONGROPE, **{ORIGINAL: 256})
    assert client.build(folder, "longrope", max_seq_len=512).wait().verification.kind == "compared"


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_verified(family, client, source):
    assert client.build(source(family), f"verified-{family}").wait().verification.kind == "compared"
