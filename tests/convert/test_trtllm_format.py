"""The parameters and config keys of TensorRT-LLM 1.2's model classes, transcribed from their constructors."""

import json

import pytest
from msgspec.structs import replace
from safetensors import safe_open

from model_formats.checkpoint.spec_file import write_stack_spec
from model_formats.spec.attention import Attention
from model_formats.trtllm.config import inexpressible
from tests.convert.helpers import convert, refusal
from tests.convert.test_logits import LLAMA3, LONGROPE, ORIGINAL, YARN

LINEARS = "attention.qkv attention.dense mlp.fc mlp.proj"
NORMS = "input_layernorm post_layernorm"
GATED = f"{LINEARS} mlp.gate {NORMS}"
# By family: the class, the modules of a layer without a bias, those with one, and keys that the class needs.
CLASSES = {
    "mistral": ("MistralForCausalLM", GATED, "", {"runtime_defaults": {"max_attention_window": [8, 8]}}),
    "mixtral": (
        "MixtralForCausalLM",
        f"{LINEARS} mlp.router {NORMS}",
        "",
        {"hidden_act": "swiglu", "rotary_base": 1e6, "moe": {"num_experts": 4, "top_k": 2, "normalization_mode": 1}},
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        GATED,
        "attention.qkv",
        {"qwen_type": "qwen2", "attn_bias": True, "seq_length": 8192},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        f"{GATED} attention.q_layernorm attention.k_layernorm",
        "",
        {"qwen_type": "qwen3", "attn_bias": False, "head_size": 32},
    ),
    "gemma": ("GemmaForCausalLM", GATED, "", {"head_size": 32, "hidden_act": "gelu_new"}),
    "gemma2": (
        "Gemma2ForCausalLM",
        f"{GATED} pre_feedforward_layernorm post_feedforward_layernorm",
        "",
        {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 30.0},
    ),
    "phi3": ("Phi3ForCausalLM", f"{LINEARS} {NORMS}", "", {"hidden_act": "swiglu", "rotary_pct": 1.0}),
    "starcoder": ("GPTBigCodeForCausalLM", "", f"{LINEARS} {NORMS}", {"num_key_value_heads": 1, "bias": True}),
    "starcoder2": ("Starcoder2ForCausalLM", "", f"{LINEARS} {NORMS}", {"position_embedding_type": "rope_gpt_neox"}),
    "nemotron": (
        "NemotronForCausalLM",
        LINEARS,
        NORMS,
        {"hidden_act": "squared-relu", "rotary_pct": 0.5, "bias": False},
    ),
    "falcon": (
        "FalconForCausalLM",
        LINEARS,
        "input_layernorm",
        {"parallel_attention": True, "new_decoder_architecture": False, "bias": False},
    ),
    "gpt-neox": (
        "GPTNeoXForCausalLM",
        "",
        f"{LINEARS} input_layernorm post_attention_layernorm",
        {"rotary_pct": 0.25, "rotary_emb_base": 10000},
    ),
    "gptj": ("GPTJForCausalLM", LINEARS, "mlp.fc mlp.proj input_layernorm", {"rotary_dim": 8}),
    "opt": ("OPTForCausalLM", "", f"{LINEARS} {NORMS}", {"do_layer_norm_before": True, "hidden_act": "relu"}),
    "bloom": ("BloomForCausalLM", "", f"{LINEARS} {NORMS}", {"position_embedding_type": "alibi"}),
}
OUTSIDE_LAYERS = {
    "starcoder": {"transformer.position_embedding.weight"},
    "opt": {"transformer.position_embedding.weight"},
    "gptj": {"lm_head.bias"},
    "bloom": {"transformer.ln_embed.weight", "transformer.ln_embed.bias"},
}


def config_of(artifact, stack=""):
    return json.loads((artifact / "checkpoint" / stack / "config.json").read_text())


def names_in(artifact, stack=""):
    with safe_open(artifact / "checkpoint" / stack / "rank0.safetensors", "pt") as file:
        return set(file.keys())


@pytest.mark.parametrize("family", CLASSES)
def test_names_and_keys_are_those_of_the_model_class(family, source, tmp_path):
    architecture, plain, biased, keys = CLASSES[family]
    conversion = convert(source(family, **{"intermediate_size": 256} if family == "gpt-neox" else {}), tmp_path)
    layer = {f"{module}.weight" for module in f"{plain} {biased}".split()} | {f"{name}.bias" for name in biased.split()}
    outside = {"transformer.vocab_embedding.weight", "transformer.ln_f.weight", "lm_head.weight"}
    outside |= OUTSIDE_LAYERS.get(family, set()) | ({"transformer.ln_f.bias"} if "layernorm" in biased else set())
    assert names_in(tmp_path) == outside | {f"transformer.layers.{i}.{name}" for i in range(2) for name in layer}
    config = config_of(tmp_path)
    assert {key: config[key] for key in ("architecture", *keys)} == {"architecture": architecture, **keys}
    assert inexpressible(conversion.spec.decoder) == []


@pytest.mark.parametrize(
    ("family", "config", "keys"),
    [
        ("llama", {"rope_scaling": LLAMA3}, {"type": "llama3", "factor": 8, "low_freq_factor": 1, ORIGINAL: 64}),
        ("qwen2", {"rope_scaling": YARN}, {"type": "yarn", "factor": 4, ORIGINAL: 128}),
    ],
)
def test_rope_scaling_keeps_its_keys(family, config, keys, source, tmp_path):
    assert inexpressible(convert(source(family, **config), tmp_path).spec.decoder) == []
    assert config_of(tmp_path)["rotary_scaling"].items() >= keys.items()


def test_the_export_has_no_rope_field_that_release_0_1_would_ignore(source, tmp_path):
    spec = convert(source("llama", rope_scaling=YARN | {"attention_factor": 1.3}), tmp_path).spec.decoder
    assert list(config_of(tmp_path)["enginehouse"]["spec"]["rope"]) == ["dim", "base", "style", "scaling", "magnitude"]
    newer = spec.map(Attention, lambda block: replace(block, rope=replace(block.rope, turning_pairs=2)))
    write_stack_spec(tmp_path / "checkpoint", newer)
    assert not (tmp_path / "checkpoint" / "config.json").exists()
    assert "Build from the original model" in refusal(tmp_path / "checkpoint").message


def test_longrope_has_keys_of_its_own(source, tmp_path):
    assert inexpressible(convert(source("phi3", rope_scaling=LONGROPE, **{ORIGINAL: 64}), tmp_path).spec.decoder) == []
    config = config_of(tmp_path)
    assert (config["position_embedding_type"], config[ORIGINAL]) == ("long_rope", 64)
    assert config["longrope_scaling_long_factors"] == LONGROPE["long_factor"]


def test_the_options_of_a_decoder_reach_its_config(source, tmp_path):
    convert(source("t5"), tmp_path, implicit_relative_attention=True, skip_cross_kv=True)
    config = config_of(tmp_path, "decoder")
    assert config["use_implicit_relative_attention"] is config["skip_cross_kv"] is True
    assert "rel_attn_table" not in names_in(tmp_path, "decoder")


def test_final_logits_bias_is_kept(source, tmp_path):
    assert inexpressible(convert(source("bart"), tmp_path).spec.decoder) == []
    assert config_of(tmp_path, "decoder")["has_lm_head_bias"] is True
    assert "lm_head.bias" in names_in(tmp_path, "decoder")


def test_gemma_splits_its_embedding_unasked(source, tmp_path):
    convert(source("gemma"), tmp_path, tp=2)
    assert config_of(tmp_path)["use_parallel_embedding"] is True


@pytest.mark.parametrize(
    ("family", "config", "options", "named"),
    [
        ("gpt-neox", {}, {}, "intermediate_size=96"),
        ("opt", {}, {"pp": 2}, "no pipeline parallelism"),
        ("qwen3", {"attention_bias": True}, {}, "dense_bias=true"),
        ("falcon", {"bias": True}, {"tp": 2}, "mlp_bias=true"),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 1.3}}, {}, '"magnitude": 1.3'),
    ],
)
def test_what_a_class_cannot_do_is_named(family, config, options, named, source, tmp_path):
    assert named in "; ".join(inexpressible(convert(source(family, **config), tmp_path, **options).spec.decoder))
