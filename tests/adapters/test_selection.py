"""A PEFT config's choice of modules and ranks, against the tensors beside it."""

import re

import peft
import pytest
import torch
import transformers

from model_formats.adapters.peft import read_lora
from model_formats.adapters.peft_selection import Selection, check_selection, sure_modules
from service_core.errors import InvalidArgument
from tests.adapters.peft_files import write_peft
from tests.adapters.peft_models import load_peft, logits_of, make_lora
from tests.convert.helpers import convert, copy_of, edit_json, refusal, run_native
from tests.support.tiny_models import DECODERS, ENCODER_DECODERS, reference_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
PROMPT = [1, 3, 5, 40, 77, 5]
TIED = {"tie_word_embeddings": True}


@pytest.fixture(scope="module")
def trained(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    make_lora(source("llama"), folder, target_modules=["q_proj", "v_proj", "down_proj"])
    return folder


@pytest.fixture
def edited(trained, tmp_path):
    def edited(changes):
        edit_json(copy_of(trained, tmp_path / "edited") / "adapter_config.json", **changes)
        return tmp_path / "edited"

    return edited


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["proj", "self_attn.v_proj", "model.layers.1.mlp.down_proj"]},
        {"target_modules": r".*\.0\..*_proj|v_proj"},
        {"target_modules": "all-linear"},
        {"exclude_modules": ["v_proj"]},
        {"exclude_modules": r".*1\.mlp.*"},
        {"layers_to_transform": [0]},
        {"layers_to_transform": 0},
        {"layers_to_transform": []},
        {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]},
        {"layers_to_transform": [0], "target_modules": ["q_proj", "v_proj", "model.layers.1.mlp.down_proj"]},
    ],
    ids=str,
)
def test_exactly_the_tensors_that_peft_would_not_load_are_refused(source, trained, edited, changes, monkeypatch):
    monkeypatch.setattr("model_formats.adapters.fit._EXAMPLES", 99)
    folder, paths, message = edited(changes), read_lora(trained).linears.keys(), ""
    try:
        read_lora(folder)
    except InvalidArgument as error:
        message = error.message
        assert any(field in message for field in changes)
    refused = {path for listed in re.findall("tensors of (.*)", message) for path in listed.split(", ")}
    assert refused == paths - set(load_peft(source("llama"), folder).targeted_module_names)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 8}, r"r is 8, but the rank is 4 in model\.layers\.0"),
        ({"rank_pattern": {"v_proj": 2}}, r"rank_pattern gives 2, but the rank is 4 in \S*v_proj"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save names lm_head"),
        ({"modules_to_save": ["norm"]}, "modules_to_save names norm"),
        ({"modules_to_save": ["v_proj"]}, "modules_to_save=.*v_proj"),
        ({"trainable_token_indices": [3]}, "trained tokens are missing"),
        ({"target_modules": "("}, "not a regular expression"),
        ({"target_modules": 7}, "target_modules"),
        ({"layers_to_transform": [0], "layers_pattern": "h"}, "layers_to_transform"),
    ],
    ids=str,
)
def test_what_peft_refuses_is_refused_by_name(source, edited, changes, message):
    folder = edited(changes)
    with pytest.raises((RuntimeError, KeyError, ValueError, TypeError, re.error)):
        load_peft(source("llama"), folder)
    with pytest.raises(InvalidArgument, match=message):
        read_lora(folder)
    assert re.search(message, refusal(source("llama"), merge_lora=str(folder)).message)


def test_a_regular_expression_that_was_saved_as_its_characters_is_read(trained, tmp_path):
    config = copy_of(trained, tmp_path / "split") / "adapter_config.json"
    edit_json(config, target_modules=list(r".*\.(q|v|down)_proj"))
    assert read_lora(config.parent).linears.keys() == read_lora(trained).linears.keys()
    edit_json(config, target_modules=list(r".*\.(q|v)_proj"))
    with pytest.raises(InvalidArgument, match=r"rules out .*down_proj"):
        read_lora(config.parent)


def test_a_merge_knows_every_module_of_the_model(source, edited):
    assert "names k_proj" in refusal(source("llama"), merge_lora=str(edited({"modules_to_save": ["k_proj"]}))).message


def test_a_whole_tensor_that_the_config_does_not_call_for_is_refused(source, tmp_path):
    make_lora(source("llama"), tmp_path, target_modules=["q_proj"], modules_to_save=["norm"])
    edit_json(tmp_path / "adapter_config.json", modules_to_save=None)
    with pytest.raises(InvalidArgument, match=r"modules_to_save .*norm\.weight"):
        read_lora(tmp_path)


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {}, {"exclude_modules": ["o_proj"], "rank_pattern": {"^model.layers.1.mlp.up_proj": 2, "q_proj": 3}}),
        ("llama", {}, {"target_modules": None, "modules_to_save": ["score", "wte"]}),
        ("llama", {}, {"target_modules": ["down_proj", "lm_head"], "modules_to_save": ["input_layernorm"]}),
        ("llama", TIED, {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("llama", TIED, {"trainable_token_indices": [3, 5]}),
        ("gpt2", {}, {"target_modules": ["c_attn", "wte"], "bias": "all", "modules_to_save": ["embed_tokens", "ln_f"]}),
        (
            "gpt2",
            {},
            {"target_modules": ["c_fc"], "layers_to_transform": 1, "layers_pattern": "h"},
        ),
        ("t5", {}, {"layers_to_transform": [1], "target_modules": ["q", "wo"]}),
        ("t5", {}, {}),
        ("gpt2", {}, {"bias": "lora_only"}),
    ],
)
@pytest.mark.parametrize("tables", ["auto", True])
def test_what_peft_writes_is_read(source, tmp_path, family, config, settings, tables):
    wanted = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(reference_model(source(family, **config)), wanted)
    model.save_pretrained(tmp_path, save_embedding_layers=tables)
    lora = read_lora(tmp_path)
    assert {*lora.linears, *lora.embeddings} == set(model.targeted_module_names)


def test_the_layer_of_a_t5_path_is_read_as_by_the_release_that_saved_it(tmp_path):
    path = "encoder.block.1.layer.0.SelfAttention.q"
    tensors = {f"{path}.lora_{part}.weight": torch.ones(2, 2) for part in "AB"}
    assert path in read_lora(write_peft(tmp_path, tensors, layers_to_transform=0, peft_version="0.19.0")).linears
    with pytest.raises(InvalidArgument, match="layers_to_transform"):
        read_lora(write_peft(tmp_path, tensors, layers_to_transform=0, peft_version="0.20.0"))


@pytest.mark.parametrize("family", DECODERS | ENCODER_DECODERS)
def test_a_model_has_the_modules_that_its_paths_imply(family):
    model_type, settings = (DECODERS | ENCODER_DECODERS)[family]
    kind = transformers.AutoModelForCausalLM if family in DECODERS else transformers.AutoModelForSeq2SeqLM
    with torch.device("meta"):
        model = kind.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    assert set() < set(sure_modules(paths)) <= {path.rpartition(".")[2] for path in paths}


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_tables_that_peft_saved_unasked_merge_as_it_loads_them(source, tmp_path, family):
    model = make_lora(source(family), tmp_path / "adapter")
    with torch.no_grad():
        model.get_input_embeddings().weight.mul_(1.5)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    limits = convert(source(family), tmp_path / "merged", merge_lora=str(tmp_path / "adapter")).limits
    prompt, inputs = ([0], {"source": PROMPT}) if family == "t5" else (PROMPT, {})
    tokens, logits = run_native(tmp_path / "merged", limits, prompt, 3, **inputs)
    expected = logits_of(load_peft(source(family), tmp_path / "adapter"), PROMPT, tokens)
    torch.testing.assert_close(logits[-3:], expected, atol=1e-4, rtol=1e-4)


ENDLESS = "(.*)*(.*)*!"


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ENDLESS},
        {"exclude_modules": ENDLESS},
        {"rank_pattern": {ENDLESS: 4}},
        {"alpha_pattern": {ENDLESS: 4}},
        {"layers_to_transform": 0, "layers_pattern": ENDLESS},
        {"target_modules": "a{99999999999999999999}"},
        {"alpha_pattern": {"(" * 5000 + ")" * 5000: 4}},
    ],
)
def test_regular_expressions_are_bounded(edited, changes, monkeypatch):
    monkeypatch.setattr("model_formats.adapters.peft_patterns.MOST_SECONDS", 0.05)
    with pytest.raises(InvalidArgument, match="its regular expressions"):
        read_lora(edited(changes))


def test_a_pattern_for_each_module_of_a_large_model_is_within_the_bound(monkeypatch):
    monkeypatch.setattr("model_formats.adapters.peft_patterns.MOST_SECONDS", 10)
    paths = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(560)]
    check_selection(Selection(r=1, rank_pattern=dict.fromkeys(paths, 2)), dict.fromkeys(paths, 2), [], [])
    with pytest.raises(InvalidArgument, match="rank_pattern gives 2"):
        check_selection(Selection(r=1, rank_pattern=dict.fromkeys(paths, 2)), {paths[-1]: 1}, [], [])
