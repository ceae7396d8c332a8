"""Drafters in builds and loads: what is refused, what is reported, and what runs on several ranks."""

import json

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from builder_service.convert import plan_conversion
from builder_service.drafters.plan import plan_drafter
from builder_service.sources import wanted_files
from builder_service.verify.prompts import GATE_TEXTS, encode
from enginehouse.bench import Workload, measure
from service_core.errors import ServiceError
from service_core.options.build import BuildOptions
from tests.convert.helpers import copy_of, edit_json, edit_weights, hub_folder
from tests.native.oracle import random_prompts
from tests.speculation.heads import TARGET, Eagle3, with_mtp_layer
from tests.speculation.support import convert, generate
from tests.support.tiny_models import reference_model

_IDS = "eagle_aux_hidden_state_layer_ids"


def refusal(source, drafter, **options):
    with pytest.raises(ServiceError) as caught:
        plan_drafter(str(drafter), source, plan_conversion(source, BuildOptions(**options)))
    assert "drafter" in caught.value.message
    return caught.value.message


def test_an_mtp_layer_in_a_file_beside_the_only_other_is_found(source, tmp_path):
    folder = with_mtp_layer("qwen3.5", source("qwen3.5"), tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    places = {name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert set(places.values()) < set(wanted_files([path.name for path in folder.iterdir()]))
    assert plan_drafter("mtp", folder, plan_conversion(folder, BuildOptions()))


def test_a_head_that_does_not_fit_is_refused(source, tmp_path):
    target = source("llama", **TARGET)
    head = Eagle3(reference_model(target))
    assert "before layers [2, 1, -1]" in refusal(source("llama"), head.save(tmp_path / "shallow"))
    assert "width 128" in refusal(target, head.save(tmp_path / "wide", target_hidden_size=128))
    assert "speculators_model_type" in refusal(target, head.save(tmp_path / "other", speculators_model_type="dflash"))
    for said, edit in {
        "made for 9 tokens": lambda tensors: tensors.update(t2d=torch.ones(9, dtype=torch.bool)),
        "d2t": lambda tensors: tensors["d2t"].add_(300),
        "missing: layers.0.mlp.up_proj.weight": lambda tensors: tensors.pop("layers.0.mlp.up_proj.weight"),
        "no place in this architecture": lambda tensors: tensors.update(extra=torch.ones(1)),
        "no EAGLE-3 head": lambda tensors: tensors.pop("layers.0.hidden_norm.weight"),
    }.items():
        edit_weights(folder := head.save(tmp_path / said), edit)
        assert said in refusal(target, folder)


def test_other_drafters_that_do_not_fit_are_refused(source, tmp_path):
    assert "this model is llama" in refusal(source("llama"), "mtp")
    assert "no MTP layer" in refusal(source("qwen3.5"), "mtp")
    assert "recurrent layers" in refusal(source("llama"), source("qwen3.5"))
    assert "decoder-only" in refusal(source("bart"), source("llama"))
    assert "decoder-only" in refusal(source("llama"), source("bart"))
    assert "implementation=tuned" in refusal(source("llama"), "mtp", implementation="transformers")
    other = copy_of(source("llama"), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())["model"]
    tokenizer["vocab"] |= {"a": tokenizer["vocab"]["b"], "b": tokenizer["vocab"]["a"]}
    edit_json(other / "tokenizer.json", model=tokenizer)
    assert "2 tokens have other ids" in refusal(source("llama"), other)
    (other / "config.json").unlink()
    assert "no config.json" in refusal(source("llama"), other)


def test_options_that_find_no_use_are_listed(source, tmp_path):
    start = convert(source("llama"), None, tmp_path)
    for load, drafter, unapplied in [
        ({"max_draft_tokens": 2}, "", {"speculation", "max_draft_tokens"}),
        ({"prompt_lookup_tokens": 3, "max_draft_tokens": 2}, "prompt_lookup", {"max_draft_tokens"}),
        ({"prompt_lookup_tokens": 3, "speculation": "off"}, "", {"prompt_lookup_tokens"}),
    ]:
        capabilities = start(**load).executor.capabilities
        assert (capabilities.drafter, capabilities.unapplied_options.keys()) == (drafter, unapplied)


@pytest.mark.slow
def test_a_sequence_that_is_admitted_without_drafts_never_runs_the_head(source, tmp_path, monkeypatch, untimed):
    target = source("llama", **TARGET)
    start = convert(target, Eagle3(reference_model(target)).save(tmp_path / "head"), tmp_path / "artifact")
    driver = start(speculation="auto", max_batch_size=64, kv_cache_tokens=4096)
    drafter, passes = driver.executor._rank.drafter, []
    forward = drafter._forward
    monkeypatch.setattr(drafter, "_forward", lambda *arguments: passes.append(1) or forward(*arguments))
    generate(driver, random_prompts([4] * 64), 4)
    assert not passes
    # Alone, a sequence tries the head, until that has proved wrong.
    _, drafted, _ = generate(driver, random_prompts([9]), 60)
    assert 0 < drafted < 40
    passes.clear()
    generate(driver, random_prompts([9], seed=1), 8)
    assert not passes


@pytest.mark.slow
def test_a_build_keeps_its_drafter_and_two_ranks_use_it(client, source, tmp_path):
    folder = with_mtp_layer("qwen3.5", source("qwen3.5"), tmp_path)
    artifact = client.build(folder, "with-mtp", drafter="mtp").wait()
    assert 0 <= artifact.verification.acceptance < 0.2
    prompts, options = random_prompts([5, 30]), {"max_tokens": 24, "ignore_eos": True, "temperature": 5.0, "seed": 1}
    plain = convert(folder, None, tmp_path / "plain")(speculation="off")
    expected = generate(plain, prompts, 24, temperature=5.0, seed=1)[0]
    model = client.load("with-mtp", device="cpu", ranks=2, overlap=True, speculation="always")
    try:
        assert model.drafter == "mtp"
        before = client.get_model("with-mtp").stats
        results = client.generate_many("with-mtp", prompts, **options)
        assert [result.token_ids for result in results] == expected
        assert all(0 < result.summary.accepted_tokens < result.summary.drafted_tokens for result in results)
        accepted = client.get_model("with-mtp").stats.accepted_tokens - before.accepted_tokens
        assert accepted == sum(result.summary.accepted_tokens for result in results)
        report = measure(client, "with-mtp", Workload(1, 1, 4, 12, {"temperature": 50.0}, warmup=0))
        assert 0 < report.accepted_tokens <= report.drafted_tokens
    finally:
        client.unload("with-mtp")


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_360m_drafted_by_135m_gives_its_own_tokens(tmp_path):
    large, small = (hub_folder(f"HuggingFaceTB/SmolLM2-{size}-Instruct") for size in ("360M", "135M"))
    driver = convert(large, small, tmp_path, max_seq_len=128, max_input_len=64)(max_draft_tokens=2)
    prompts = encode(tmp_path, GATE_TEXTS[:1])
    for options in ({}, {"temperature": 1.0, "seed": 1}):
        tokens, _, accepted = generate(driver, prompts, 12, **options)
        # Of several samples, none takes drafts, and the first has the noise of a single one.
        assert generate(driver, prompts, 12, n=2, **options) == (tokens, 0, 0)
        assert accepted > 0


def test_a_head_of_llamas_layers_may_have_its_models_type(source, tmp_path):
    """As SpecForge's heads for QwQ and Phi-4 have."""
    target = source("llama", **TARGET)
    head, model = Eagle3(reference_model(target)), plan_conversion(target, BuildOptions())
    folders = (head.save(tmp_path / kind, "sglang", model_type=kind) for kind in ("llama", "phi3", "qwen3"))
    first, *others = (plan_drafter(str(folder), target, model).spec for folder in folders)
    assert others == [first, first]
    gpt_oss = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLMEagle3"]}
    assert "type gpt_oss" in refusal(target, head.save(tmp_path / "experts", "sglang", **gpt_oss))


@pytest.mark.parametrize(
    "keys, form",
    [
        # SpecForge's and AngelSlim's heads for Qwen2.5-VL.
        ({"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}, {}),
        ({"aux_hidden_states_layer_ids": [0, 2, 5]}, {"target_layers": (1, 3, 6)}),
        ({"eagle_config": {_IDS: [0, 2, 6]}}, {"target_layers": (1, 3), "final_residual": True}),
        ({"eagle_config": {_IDS: [1, 3, 7]}}, {"target_layers": (1, 3), "final_residual": True}),
        ({"eagle_config": {"norm_before_residual": True}}, {"norm_before_residual": True}),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {"target_layers": ()}),
        ({"self": 1}, {}),
    ],
)
def test_a_heads_settings_are_read_where_its_trainer_writes_them(source, tmp_path, keys, form):
    target = source("llama", **TARGET)
    head, model = Eagle3(reference_model(target)), plan_conversion(target, BuildOptions())
    folders = head.save(tmp_path / "plain", "sglang"), head.save(tmp_path / "other", "sglang", **keys)
    plain, other = (plan_drafter(str(folder), target, model).spec for folder in folders)
    assert other == replace(plain, draft_head=replace(plain.draft_head, **form))
