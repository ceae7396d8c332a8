"""For every family, an adapter's modules land on the rows that PEFT changes."""

import pytest
import torch
from safetensors.torch import load_file

from builder_service.convert import plan_conversion
from model_formats.adapters.lora import read_lora, write_lora
from model_formats.adapters.modules import lora_targets
from model_formats.adapters.sources import import_lora
from service_core.options.build import BuildOptions
from tests.adapters.peft_files import write_peft
from tests.adapters.peft_models import make_lora, servable_modules
from tests.convert.helpers import copy_of, edit_weights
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


def test_an_adapter_of_gemma3s_wrapper_fits_its_published_names(source, tmp_path):
    base, adapter = copy_of(source("gemma3"), tmp_path / "base"), tmp_path / "adapter"
    make_lora(base, adapter)
    conversion = plan_conversion(base, BuildOptions(merge_lora=str(adapter)))
    expected = weights(conversion), import_lora(adapter, conversion.spec).keys()

    def published(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)

    trained = {
        name.replace(".layers.", ".language_model.layers."): tensor
        for name, tensor in load_file(adapter / "adapter_model.safetensors").items()
    }
    tower = "base_model.model.model.vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"
    trained |= {f"{tower}.lora_A.weight": torch.ones(4, 64), f"{tower}.lora_B.weight": torch.ones(64, 4)}
    wrapped = write_peft(tmp_path / "wrapped", trained, lora_alpha=6)
    edit_weights(base, published)
    torch.testing.assert_close(weights(plan_conversion(base, BuildOptions(merge_lora=str(wrapped)))), expected[0])
    assert import_lora(wrapped, conversion.spec).keys() == expected[1]
