"""For every family, an adapter's modules land on the rows that PEFT changes."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from builder_service.convert import plan_conversion
from model_formats.adapters.lora import read_lora, write_lora
from model_formats.adapters.modules import lora_targets
from model_formats.adapters.sources import import_lora
from service_core.options.build import BuildOptions
from tests.adapters.peft_files import write_peft
from tests.adapters.peft_models import logits_of, make_lora, servable_modules
from tests.convert.helpers import convert, copy_of, edit_weights, refusal, run_native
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


def assert_merges(base, adapter, model, folder):
    prompt = [1, 3, 5, 40]
    tokens, logits = run_native(folder, convert(base, folder, merge_lora=str(adapter)).limits, prompt, 2)
    torch.testing.assert_close(logits[-2:], logits_of(model, prompt, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("field", ["velora_config", "monteclora_config"])
def test_a_variant_that_only_trains_differently_is_plain_lora(source, tmp_path, field):
    if field not in peft.LoraConfig.__dataclass_fields__:
        pytest.skip("needs a newer PEFT")
    model = make_lora(source("llama"), tmp_path / "adapter", **{field: {}})
    assert_merges(source("llama"), tmp_path / "adapter", model, tmp_path / "merged")


@pytest.mark.slow
@pytest.mark.skipif("nemotron-h" not in DECODERS, reason="needs a newer transformers")
def test_nemotrons_embeddings_are_a_vocabulary_table(source, tmp_path):
    base, adapter = source("nemotron-h"), tmp_path / "adapter"
    assert_merges(base, adapter, make_lora(base, adapter, target_modules=["embeddings"]), tmp_path / "merged")

    make_lora(base, adapter, target_modules=["q_proj"]).save_pretrained(adapter, save_embedding_layers=True)
    conversion = plan_conversion(base, BuildOptions())
    stacks = {folder or "decoder": tensors for folder, tensors in conversion.tensors.items()}
    assert {key.module for key in import_lora(adapter, conversion.spec, stacks)} == {"attn_q"}


@pytest.mark.slow
@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="their modules need transformers 5")
def test_an_adapted_embedding_never_changes_the_head_that_is_tied_to_it(tmp_path):
    from tests.hf_modules.sweep import write_tiny

    known, unknown, adapter = tmp_path / "known", tmp_path / "unknown", tmp_path / "adapter"
    write_tiny("modernbert-decoder", known)
    assert_merges(known, adapter, make_lora(known, adapter, target_modules=["tok_embeddings"]), tmp_path / "merged")

    write_tiny("ctrl", unknown)
    make_lora(unknown, adapter, target_modules=["w"])
    assert "transformer.w.weight and not the head" in refusal(unknown, merge_lora=str(adapter)).message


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
