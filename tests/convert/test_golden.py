"""Our checkpoints against fingerprints of what TensorRT-LLM's own converters write."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from model_formats.trtllm.config import from_config, inexpressible
from tests.convert.helpers import convert, hub_folder

pytestmark = pytest.mark.slow

CASES = sorted((Path(__file__).parents[1] / "data" / "golden").glob("*_pp?.json"))
# Upstream recomputes the rotary tables, and writes BART's embedding a second time under an old name.
SURPLUS = {
    "embed_positions",
    "rotary_inv_freq",
    "embed_positions_for_gpt_attention",
    "embedding.vocab_embedding.weight",
}
FIRST_STAGE = ("transformer.vocab_embedding.", "transformer.position_embedding.", "transformer.ln_embed.")
LAST_STAGE = ("transformer.ln_f.", "lm_head.")


def fingerprints(path):
    found = {}
    with safe_open(path, "pt") as file:
        for name in file.offset_keys():
            tensor = file.get_tensor(name)
            digest = hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()[:12]
            found[name] = [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), digest]
    return found


def needed(tensors, stage, stages):
    """Upstream writes the first and the last stage's tensors to every stage."""
    others = (FIRST_STAGE if stage else ()) + (LAST_STAGE if stage < stages - 1 else ())
    return {name: value for name, value in tensors.items() if name not in SURPLUS and not name.startswith(others)}


@pytest.mark.hub
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_tensors_and_config_match_upstream(path, tmp_path):
    golden = json.loads(path.read_text())
    conversion = convert(hub_folder(golden["model"]), tmp_path, dtype=golden["dtype"], tp=golden["tp"], pp=golden["pp"])
    assert conversion.spec.stacks.keys() == golden["components"].keys()
    for key, component in golden["components"].items():
        folder, theirs = tmp_path / "checkpoint" / key, component["config"]
        for rank, tensors in component["ranks"].items():
            stage = int(rank.removeprefix("rank")) // golden["tp"]
            assert fingerprints(folder / f"{rank}.safetensors") == needed(tensors, stage, golden["pp"])
        ours = json.loads((folder / "config.json").read_text())
        shared = [name for name in ours.keys() & theirs.keys() if not isinstance(ours[name], dict)]
        # Upstream writes `false` as BART's epsilon.
        theirs["norm_epsilon"] = theirs["norm_epsilon"] or 1e-5
        assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}
        assert from_config({"tie_word_embeddings": ours["tie_word_embeddings"]} | theirs) == from_config(ours)
        assert inexpressible(conversion.spec.stacks[key]) == []
    shutil.rmtree(tmp_path / "checkpoint")
