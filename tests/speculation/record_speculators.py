"""Writes tests/data/speculators.json. It needs the `speculators` package, which the tests do not.

python -m tests.speculation.record_speculators
"""

import json
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from tests.native.oracle import random_prompts
from tests.speculation.heads import TARGET, VARIANTS, Eagle3
from tests.support.tiny_models import reference_model, tiny_model

RECORD = Path(__file__).parents[1] / "data" / "speculators.json"
[TOKENS, DRAFTS] = random_prompts([12, 3], seed=5)
COLUMNS = 12


@torch.no_grad()
def their_logits(head, folder):
    from safetensors.torch import load_file
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    values = json.loads((head.save(folder) / "config.json").read_text())
    config = Eagle3SpeculatorConfig(**values)
    config.transformer_layer_config._attn_implementation = "eager"
    model = Eagle3DraftModel(config)
    missing, unexpected = model.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    assert not unexpected and all(name.startswith("verifier_") for name in missing)
    # Its steps are teacher-forced, so the drafts follow the tokens.
    tokens, rows = torch.tensor([TOKENS + DRAFTS]), []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(logits[0, len(TOKENS) - 2]))
    model(head.features(tokens)[:, :-1], tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=len(DRAFTS))
    return [[round(logit, 5) for logit in row[:COLUMNS].tolist()] for row in rows]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.compiler.set_stance("force_eager"):
        target = reference_model(tiny_model("llama", Path(scratch, "target"), **TARGET))
        logits = {name: their_logits(Eagle3(target, **each), Path(scratch, name)) for name, each in VARIANTS.items()}
    RECORD.write_text(json.dumps({"version": metadata.version("speculators"), "logits": logits}) + "\n")
