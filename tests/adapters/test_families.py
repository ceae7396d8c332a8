"""For every family, an adapter's modules land on the rows that PEFT changes."""

import pytest
import torch

from builder_service.convert import plan_conversion
from model_formats.adapters.lora import read_lora, write_lora
from model_formats.adapters.modules import lora_targets
from model_formats.adapters.sources import import_lora
from service_core.options.build import BuildOptions
from tests.adapters.peft_models import make_lora, servable_modules
from tests.support.marks import quick
from tests.support.tiny_models import DECODERS, ENCODER_DECODERS, tiny_model

CASES = {family: (family, {}) for family in DECODERS | ENCODER_DECODERS} | {
    "starcoder-multi-head": ("starcoder", {"multi_query": False}),
    "falcon-multi-head": ("falcon", {"multi_query": False}),
    "falcon-grouped": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
}


def weights(conversion):
    return {
        (folder or "decoder", name): tensor.read().float()
        for folder, tensors in conversion.tensors.items()
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize("case", quick(CASES, "llama", "gpt2", "phi3", "falcon-grouped", "t5"))
def test_served_and_merged_weights_equal_pefts(case, tmp_path):
    family, config = CASES[case]
    base, adapter = tiny_model(family, tmp_path / "base", **config), tmp_path / "adapter"
    model = make_lora(base, adapter, target_modules=servable_modules(family), use_dora=True)
    model.merge_and_unload().save_pretrained(tiny_model(family, tmp_path / "merged", **config))
    expected = weights(plan_conversion(tmp_path / "merged", BuildOptions()))

    conversion = plan_conversion(base, BuildOptions())
    served = weights(conversion)
    write_lora(tmp_path / "stored", import_lora(adapter, conversion.spec))
    for key, module in read_lora(tmp_path / "stored").items():
        tensor = lora_targets(conversion.spec)[key].tensor
        weight = served[key.stack, f"{tensor}.weight"]
        served[key.stack, f"{tensor}.weight"] = module.bound_to(weight).gain[:, None] * (weight + module.b @ module.a)
    torch.testing.assert_close(served, expected)
    torch.testing.assert_close(weights(plan_conversion(base, BuildOptions(merge_lora=str(adapter)))), expected)
