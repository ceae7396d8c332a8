import json
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch

import enginehouse
from builder_service.convert.merge_lora import edit_targets
from builder_service.verify.reference_model import load_model
from model_formats.adapters.peft_edits import Edit
from service_core.errors import InvalidArgument
from tests.adapters.peft_models import GREEDY, assert_matches, logits_of, make_lora
from tests.support.tiny_models import VOCAB_SIZE, reference_model

NEMO = Path(__file__).parents[1] / "data" / "checkpoints" / "llama"
PROMPT = [1, 3, 5, 40, 77, 5]
TIED = {"tie_word_embeddings": True}
slow = pytest.mark.slow


def case(name, family, config, *marks, **settings):
    return pytest.param(family, config, settings, id=name, marks=marks)


CASES = [
    case(
        "embedding-and-saved-modules",
        "llama",
        TIED,
        target_modules=["q_proj", "embed_tokens"],
        modules_to_save=["lm_head", "norm"],
    ),
    case("conv1d-and-biases", "gpt2", {}, target_modules=["c_attn", "c_proj"], bias="all", lora_bias=True),
    case("conv1d-and-head", "gpt2", {}, slow, target_modules=["c_fc", "lm_head"]),
    case("t5-tables", "t5", {}, slow, target_modules=["q", "wo", "embed_tokens", "lm_head"]),
    case("tied-tokens", "llama", TIED, slow, target_modules=["v_proj"], trainable_token_indices=[3, 5]),
    case(
        "untied-tokens", "llama", {}, slow, target_modules=["v_proj"], trainable_token_indices={"embed_tokens": [3, 5]}
    ),
    case("saved-tied-embedding", "llama", TIED, slow, target_modules=["v_proj"], modules_to_save=["embed_tokens"]),
    case("dora-embedding", "llama", TIED, slow, target_modules=["v_proj", "embed_tokens"], use_dora=True),
    case(
        "gemma-norms", "gemma", {}, slow, target_modules=["v_proj", "embed_tokens"], modules_to_save=["input_layernorm"]
    ),
    case("bart", "bart", {}, slow, bias="lora_only", use_rslora=True),
    case("mbart-tables", "mbart", {}, slow, target_modules=["fc1", "embed_tokens"], modules_to_save=["lm_head"]),
    case("t5-tokens", "t5", {}, slow, target_modules=["q"], trainable_token_indices=[3, 5]),
]


@pytest.fixture
def merged(client):
    def merged(base, adapter, **options):
        artifact = client.build(base, "merged", dtype="float32", merge_lora=adapter, **options).wait()
        client.load("merged")
        return artifact

    yield merged
    with suppress(enginehouse.Error):
        client.unload("merged")


def generate(client, prompt):
    return client.generate("merged", prompt, **GREEDY)


@pytest.mark.parametrize("family, config, settings", CASES)
def test_a_merged_build_equals_peft_and_is_verified(client, source, merged, tmp_path, family, config, settings):
    base = source(family, **config)
    model = make_lora(base, tmp_path, **settings)
    assert merged(base, tmp_path).verification.kind == "compared"
    result = generate(client, PROMPT)
    expected = logits_of(model, PROMPT, list(result.token_ids))
    torch.testing.assert_close(torch.tensor(result.generation_logits), expected, atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize("saved", [["embed_tokens", "lm_head"], None], ids=["saved-modules", "adapted-embedding"])
def test_an_adapter_may_grow_the_vocabulary(client, source, merged, tmp_path, saved):
    base = source("llama", **TIED)
    grown = reference_model(base)
    torch.manual_seed(0)
    grown.resize_token_embeddings(VOCAB_SIZE + 8, mean_resizing=False)
    targets = ["q_proj"] if saved else ["q_proj", "embed_tokens"]
    config = peft.LoraConfig(target_modules=targets, modules_to_save=saved, init_lora_weights=False)
    model = peft.get_peft_model(grown, config).eval()
    model.save_pretrained(tmp_path)
    assert merged(base, tmp_path).verification.kind == "compared"
    assert_matches(generate(client, [1, VOCAB_SIZE + 3, 9]), model, [1, VOCAB_SIZE + 3, 9])


def test_the_reference_that_verify_uses_is_the_merged_model(source, tmp_path):
    model = make_lora(source("gpt2"), tmp_path, use_dora=True, modules_to_save=["ln_f"])
    reference = load_model(source("gpt2"), tmp_path, torch.float32, long_rope=False)
    torch.testing.assert_close(*(logits_of(one, PROMPT, [7, 8]) for one in (reference, model)), atol=1e-4, rtol=1e-4)


@slow
def test_a_nemo_adapter_merges_into_a_nemo_model(client, merged):
    expected = json.loads((NEMO / "lora_all.expected.json").read_text())["cases"]
    merged(NEMO / "torch_dist.nemo", NEMO / "lora_all.nemo")
    result = client.generate("merged", expected[0]["input_ids"], temperature=0, context_logits=True)
    assert result.text.strip() == expected[0]["greedy_text"]
    logits = torch.tensor(result.context_logits)
    torch.testing.assert_close(logits, torch.tensor(expected[0]["logits"])[:, : logits.shape[1]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stored", ["model.", "model.language_model.", "language_model.model."])
def test_only_the_text_models_layers_are_found_under_another_root(stored):
    tail = "layers.0.mlp.down_proj.weight"
    for root in ("", "model.", "language_model.", "model.language_model.", "language_model.model."):
        assert edit_targets([Edit(root + tail, torch.clone)], [stored + tail])[0][0] == stored + tail
    with pytest.raises(InvalidArgument, match=r"mtp\.layers\.0.*does not have"):
        edit_targets([Edit(f"mtp.{tail}", torch.clone)], [stored + tail])


def test_an_adapter_of_another_model_fails_the_build(client, source, tmp_path):
    make_lora(source("gpt2"), tmp_path)
    with pytest.raises(enginehouse.Error, match=r"h\.0\.attn\.c_attn\.weight.*does not have"):
        client.build(source("llama"), "mismerged", merge_lora=tmp_path).wait()
