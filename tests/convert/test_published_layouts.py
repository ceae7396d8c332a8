"""Checkpoints in the forms that their publishers give them, which transformers does not save by itself."""

import json
import math

import pytest
import torch
import transformers

from builder_service.convert.conversion import plan_conversion
from builder_service.verify.gate import verify
from builder_service.verify.reference import Original
from builder_service.verify.reference_model import load_model
from builder_service.verify.samples import Subject
from model_formats.conversion import binding
from model_formats.families.hf_config import HfConfig
from model_formats.families.registry import family_of
from model_formats.spec.rope import LinearScaling
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from tests.convert.helpers import convert, copy_of, edit_json, edit_weights, refusal
from tests.convert.test_logits import ORIGINAL, YARN, assert_matches
from tests.support.tiny_models import reference_model

CHUNKS = "dual_chunk_attention_config"


@pytest.mark.parametrize(
    "family",
    ["mixtral", "qwen2-moe", "qwen3-moe", "glm4-moe", "granitemoe", "deepseek-v3", "nemotron-h", "qwen3.5-moe"],
)
def test_tensors_as_transformers_holds_them_in_memory(family, source, tmp_path):
    folder, model = copy_of(source(family), tmp_path / "model"), reference_model(source(family))

    def as_in_memory(tensors):
        tensors.clear()
        tensors.update({name: tensor.clone() for name, tensor in model.state_dict().items()})

    edit_weights(folder, as_in_memory)
    assert_matches(folder, tmp_path / "artifact", model)


def test_a_layer_for_multi_token_prediction_is_left_out(source, tmp_path):
    folder = copy_of(source("glm4-moe"), tmp_path / "model")
    edit_json(folder / "config.json", "num_mtp_layers", num_nextn_predict_layers=1)
    edit_weights(folder, lambda tensors: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(64, 128)}))
    assert_matches(folder, tmp_path / "artifact", reference_model(source("glm4-moe")))


@pytest.mark.slow
def test_kimi_k2_is_built_and_verified_as_deepseek_v3(source, tmp_path):
    # With equal betas, YaRN's ramp is a step.
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 1.0, "beta_slow": 1.0}
    original = source(
        "deepseek-v3", n_group=1, topk_group=1, rope_scaling=yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}
    )
    folder = copy_of(original, tmp_path / "model")
    edit_json(folder / "config.json", "num_mtp_layers", model_type="kimi_k2", num_nextn_predict_layers=0)
    edit_weights(
        folder, lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(7)})
    )
    limits = assert_matches(folder, tmp_path / "artifact", reference_model(original)).limits
    subject = Subject(folder=tmp_path / "artifact", backend="native", limits=limits)
    assert "a reused prefix" in verify(subject, Original(folder, None), None, print).reason


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["tuned", "transformers"])
def test_yarns_attn_factor_multiplies_the_magnitude(implementation, source, tmp_path):
    if implementation == "transformers" and transformers.__version__.startswith("4."):
        pytest.skip("It needs transformers 5.")
    # As in DeepSeek-R1-0528-Qwen3-8B, it cancels what a factor of 4 adds.
    original = source("qwen3", rope_scaling=YARN | {"attention_factor": 1.0})
    folder = copy_of(original, tmp_path / "model")
    rope = YARN | {"attn_factor": 1 / (1 + 0.1 * math.log(4))}
    edit_json(folder / "config.json", "rope_parameters", rope_scaling=rope)
    plan = assert_matches(folder, tmp_path / "artifact", reference_model(original), implementation=implementation)
    assert load_model(folder, None, torch.float32, False).model.rotary_emb.attention_scaling == pytest.approx(1)
    assert plan.limits.max_seq_len == 512


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen2", {CHUNKS: {"chunk_size": 64, "local_size": 8, ORIGINAL: 128}}, CHUNKS),
        ("qwen3-moe", {CHUNKS: {"chunk_size": 128, "local_size": 8, ORIGINAL: 64}}, CHUNKS),
        ("mistral", {"llama_4_scaling": {"beta": 0.1, ORIGINAL: 64}}, "llama_4_scaling"),
        ("mistral", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1, ORIGINAL: 64}}, "llama_4_scaling_beta"),
    ],
)
def test_a_model_ends_where_its_attention_would_change(family, changes, named, source, tmp_path):
    folder = copy_of(source(family), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    plan = plan_conversion(folder, BuildOptions())
    assert plan.limits.max_seq_len == 64
    assert any(named in note for note in plan.notes)
    assert "the model's 64 positions" in refusal(folder, max_seq_len=65).message


def test_a_models_own_code_is_pointed_out(source, tmp_path):
    folder = copy_of(source("qwen2"), tmp_path / "model")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Diffusion"})
    assert any("(own.Diffusion), which is not run" in note for note in plan_conversion(folder, BuildOptions()).notes)


def test_the_spare_biases_of_gptq_experts_are_not_matched_as_patterns(monkeypatch):
    tried = []
    monkeypatch.setattr(binding, "fnmatchcase", lambda name, pattern: tried.append((name, pattern)))
    spare = [f"model.layers.0.mlp.experts.{expert}.up_proj.bias" for expert in range(60)]
    complaints = binding.Binder(dict.fromkeys([*spare, "stray.bias"])).complaints(["mtp.*", *spare])
    assert list(complaints) == ["UNKNOWN_TENSOR"]
    assert tried == [("stray.bias", "mtp.*")]


def test_gemma3_is_taken_from_its_wrapper_and_verified(source, tmp_path):
    folder = copy_of(source("gemma3", sliding_window=200), tmp_path / "model")
    text = reference_model(folder)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    wrapper = transformers.Gemma3ForConditionalGeneration(config)
    wrapper.model.language_model.load_state_dict(text.model.state_dict())
    wrapper.save_pretrained(folder)
    assert_matches(folder, tmp_path / "checked", text)
    limits = convert(folder, tmp_path / "artifact", dtype="float32").limits
    subject = Subject(folder=tmp_path / "artifact", backend="native", limits=limits)
    assert verify(subject, Original(folder, None), None, print).reason.endswith("88 tokens shorter")


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_qwen3_5_is_taken_from_its_wrapper_and_verified(family, source, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    folder = copy_of(source(family, rope_parameters=rope), tmp_path / "model")
    text = reference_model(folder)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"), text_config=text.config.to_dict(), vision_config=vision
    )
    torch.manual_seed(0)
    wrapper = transformers.AutoModelForImageTextToText.from_config(config).eval()
    wrapper.model.language_model.load_state_dict(text.model.state_dict())
    wrapper.save_pretrained(folder)
    edit_weights(folder, lambda tensors: tensors.update({"mtp.layers.0.mlp.experts.gate_up_proj": torch.ones(4, 8)}))
    limits = assert_matches(folder, tmp_path / "artifact", wrapper).limits
    subject = Subject(folder=tmp_path / "artifact", backend="native", limits=limits)
    assert "a reused prefix" in verify(subject, Original(folder, None), None, print).reason


def test_nemotron_hs_config_in_its_publishers_words(source, tmp_path):
    folder = copy_of(source("nemotron-h"), tmp_path / "model")
    new_keys = ("layers_block_type", "mtp_layers_block_type", "head_dim")
    old = {"hybrid_override_pattern": "M*-EM", "attention_head_dim": 16, "time_step_limit": [0.0, float("inf")]}
    edit_json(folder / "config.json", *new_keys, **old)
    assert_matches(folder, tmp_path / "artifact", reference_model(source("nemotron-h")))

    edit_json(folder / "config.json", time_step_limit=[0.0, 0.1])
    with pytest.raises(InvalidArgument, match="time_step_limit"):
        convert(folder, tmp_path / "refused")


def test_gemma3s_sparse_config_means_what_it_does_to_transformers(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    config = HfConfig(json.loads((tmp_path / "config.json").read_text()))
    spec, theirs = (
        family_of(config)(config, {}).decoder.spec,
        transformers.AutoConfig.from_pretrained(tmp_path).text_config,
    )
    assert not config.complaints
    assert (spec.vocab_size, spec.max_positions) == (theirs.vocab_size, theirs.max_position_embeddings)
    kinds = {"sliding_attention": (1024, 1e4, None), "full_attention": (None, 1e6, LinearScaling(factor=8.0))}
    for layer, kind in zip(spec.layers, theirs.layer_types, strict=True):
        ours = layer.mixer
        assert (ours.window, ours.rope.base, ours.rope.scaling) == kinds[kind]
        assert (ours.num_heads, ours.num_kv_heads, ours.head_size) == (8, 4, theirs.head_dim)
