"""What training tools leave in models and adapters changes neither the conversion nor its reference."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from builder_service.verify.reference_model import load_model
from enginehouse import Error
from model_formats.adapters.sources import import_lora
from tests.adapters.peft_files import random_peft, write_peft
from tests.adapters.peft_models import ENABLED, GREEDY, assert_matches, logits_of
from tests.convert.helpers import convert, copy_of, edit_json, edit_weights, files_of, refusal, run_native
from tests.support.tiny_models import VOCAB_SIZE, reference_model

PROMPT = [1, 40, 77, 130, 9]
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}
WRAPPERS = {
    "compile": lambda name: f"_orig_mod.{name}",
    "ddp-and-compile": lambda name: f"module._orig_mod.{name}",
    "checkpointing": lambda name: name.replace("layers.0.", "layers.0._checkpoint_wrapped_module."),
    "trl": lambda name: f"pretrained_model.{name}",
    "peft": lambda name: f"base_model.model.{name}",
}


def rename(folder, wrap, extra):
    def edit(tensors):
        renamed = {wrap(name): tensors.pop(name) for name in list(tensors)}
        tensors.update(renamed | extra)

    edit_weights(folder, edit)


def assert_reference_is(expected, folder, adapter=None):
    models = load_model(folder, adapter, torch.float32, long_rope=False), expected
    torch.testing.assert_close(*(logits_of(model, PROMPT, [7, 8]) for model in models), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("wrap", "extra"),
    [*((wrap, VALUE_HEAD) for wrap in WRAPPERS.values()), (lambda name: f"model.{name}", {})],
    ids=[*WRAPPERS, "lightning"],
)
def test_a_wrapped_model(wrap, extra, source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "model")
    rename(folder, wrap, extra)
    convert(source("llama"), tmp_path / "clean")
    notes = convert(folder, tmp_path / "wrapped").notes
    assert files_of(tmp_path / "wrapped") == files_of(tmp_path / "clean")
    assert ["value head" in note for note in notes] == [True] * bool(extra)
    assert_reference_is(reference_model(source("llama")), folder)


def test_two_copies_of_a_tensor_are_refused(source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "model")
    rename(folder, str, {"module.model.norm.weight": torch.ones(64)})
    assert "model.norm.weight is in the file twice" in refusal(folder).message


@pytest.mark.parametrize(
    "wrap",
    [*WRAPPERS.values(), lambda name: name.replace(".weight", ".support.weight")],
    ids=[*WRAPPERS, "adapter-name"],
)
def test_a_wrapped_adapter(wrap, source, tmp_path):
    spec, clean = convert(source("llama"), tmp_path).spec, random_peft(source("llama"), tmp_path / "clean", 0)
    tensors = {wrap(f"base_model.model.{k}"): v for k, v in load_file(clean / "adapter_model.safetensors").items()}
    adapters = import_lora(write_peft(tmp_path / "wrapped", tensors | VALUE_HEAD), spec), import_lora(clean, spec)
    torch.testing.assert_close(*({key: one.b @ one.a for key, one in lora.items()} for lora in adapters))


@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5", "gemma"))])
def test_an_adapter_with_copies_of_the_tables_is_served_unless_they_changed(family, client, serve, tmp_path):
    served, config = serve(family, **ENABLED), peft.LoraConfig(r=4, init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(reference_model(served.folder), config).eval()
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert any("lora" not in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    client.put_lora(served.name, "with-tables", tmp_path)
    assert_matches(client.generate(served.name, PROMPT, lora="with-tables", **GREEDY), model, PROMPT)
    client.delete_adapter(served.name, "with-tables")

    model.get_output_embeddings().weight.data[VOCAB_SIZE - 1, 5] += 1e-3
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(Error, match=r"lm_head.*merge_lora"):
        client.put_lora(served.name, "with-tables", tmp_path)


@pytest.mark.parametrize(
    ("family", "targets"), [("mixtral", ["q_proj", "w1", "w2", "gate"]), ("gpt-neox", ["dense", "embed_out"])]
)
def test_an_adapter_that_uses_the_names_in_the_files_merges_into_both_sides(family, targets, source, tmp_path):
    merged, pairs = copy_of(source(family), tmp_path / "merged"), {}

    def merge(tensors):
        for name, weight in tensors.items():
            if name.split(".")[-2] in targets and weight.ndim == 2:
                a, b = torch.randn(2, weight.shape[1]) / 10, torch.randn(len(weight), 2) / 10
                pairs.update(
                    {
                        name.replace(".weight", f".lora_{part}.weight"): one
                        for part, one in zip("AB", (a, b), strict=True)
                    }
                )
                weight += b @ a

    torch.manual_seed(0)
    edit_weights(merged, merge)
    adapter, expected = write_peft(tmp_path / "adapter", pairs), reference_model(merged)
    assert_reference_is(expected, source(family), adapter)
    plan = convert(source(family), tmp_path / "artifact", merge_lora=str(adapter))
    tokens, logits = run_native(tmp_path / "artifact", plan.limits, PROMPT, 2)
    torch.testing.assert_close(logits[-2:], logits_of(expected, PROMPT, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"use_cache": None, "attention_bias": None, "initializer_range": 2},
        {"rms_norm_eps": "1e-6", "max_position_embeddings": 512.0, "mlp_bias": 0},
        {"pad_token_id": VOCAB_SIZE, "return_dict": False, "num_return_sequences": 3, "max_new_tokens": 0},
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"configuration_files": ["/absent/config.1.0.json"], "output_attentions": True},
    ],
)
def test_the_reference_reads_a_config_as_the_converter_does(changes, source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    convert(folder, tmp_path / "artifact")
    assert_reference_is(reference_model(source("llama")), folder)


def test_the_reference_takes_a_width_that_is_no_multiple_of_the_heads(source, tmp_path):
    original = source("mistral", num_attention_heads=6, head_dim=16, sliding_window=None)
    folder = copy_of(original, tmp_path / "model")
    edit_json(folder / "config.json", model_type="llama")
    assert_reference_is(reference_model(original), folder)
