"""Which implementation a build takes, and what the survey refuses."""

import re

import pytest
import transformers

from builder_service.sources.hf.generation import read_generation
from model_formats.families.hf_config import HfConfig
from model_formats.families.registry import map_model
from model_formats.hf_modules import patches
from model_formats.hf_modules.dry_run import DryRun
from service_core.errors import InvalidArgument
from tests.convert.helpers import convert, copy_of, edit_json, edit_weights, refusal
from tests.hf_modules.shrinking import tiny_config
from tests.hf_modules.sweep import judge

OLMO2 = "transformers.models.olmo2.modeling_olmo2"


def test_auto_prefers_a_family_and_leaves_it_for_a_config_that_it_refuses(source, tmp_path):
    assert convert(source("llama"), tmp_path / "plain").spec.decoder.hf_model is None
    assert judge("llama", tmp_path, hidden_act="mish") == ("transformers", "")
    assert "'mish'" in refusal(tmp_path / "source", implementation="tuned").message


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("glm4_moe", "scoring_func", "softmax"),
        ("glm4_moe_lite", "topk_method", "greedy"),
        ("llama", "partial_rotary_factor", 0.5),
    ],
)
def test_auto_keeps_the_refusal_of_a_key_that_transformers_ignores(model_type, key, value):
    config = HfConfig(tiny_config(model_type).to_dict() | {key: value})
    assert map_model(config, {}, "auto").decoder.spec.hf_model is None
    assert key in config.complaints[0]


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("apertus", "rope_scaling", None),
        ("cohere2_moe", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("mimo_v2_flash", "rope_theta", 1e7),
        ("mimo_v2_flash", "swa_rope_theta", 5e4),
    ],
)
def test_a_rotary_key_that_the_library_passes_over_is_refused(model_type, key, value):
    with pytest.raises(InvalidArgument, match=f"passes over its {key}="):
        map_model(HfConfig({"model_type": model_type, key: value}), {}, "auto")


def test_a_rotary_factor_that_no_float_holds_is_refused():
    scaling = {"rope_type": "yarn", "factor": 2.0, "attn_factor": 10**400}
    with pytest.raises(InvalidArgument, match="attn_factor"):
        map_model(HfConfig({"model_type": "olmo2", "rope_scaling": scaling}), {}, "auto")


def test_two_rotary_bases_that_differ_are_refused():
    values = tiny_config("dbrx", attn_config={"rope_theta": 5e5}).to_dict()
    with pytest.raises(InvalidArgument, match="contradict rope_theta=500000"):
        map_model(HfConfig(values), {}, "auto")


def test_token_ids_that_a_config_leaves_out_are_those_of_its_class(tmp_path):
    config = HfConfig({"model_type": "mistral3", "text_config": {"model_type": "ministral3"}})
    assert read_generation(tmp_path, config)[0].end_ids == (2,)


def test_a_mistral_that_lists_its_layers_keeps_its_full_attention():
    values = tiny_config("mistral").to_dict() | {"layer_types": ["full_attention", "sliding_attention"]}
    assert map_model(HfConfig(values), {}, "transformers").decoder.spec.windows == [None, 12]


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": {"quant_method": "bitnet", "quantization_mode": "online"}}, "bitnet"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention|both ways"),
    ],
)
def test_what_only_the_config_shows_is_refused(changes, named, implementation, source, tmp_path):
    folder = copy_of(source("gemma2"), tmp_path / "source")
    edit_json(folder / "config.json", **changes)
    assert re.search(named, refusal(folder, implementation=implementation).message)


def test_an_implementation_that_cannot_be_had_is_refused(tiny, source):
    assert "has no tuned implementation" in refusal(tiny("olmo2")[0], implementation="tuned").message
    assert "no decoder-only" in refusal(source("t5"), implementation="transformers").message
    nemo = "tests/data/checkpoints/llama/torch_dist.nemo"
    assert "needs a Hugging Face source" in refusal(nemo, implementation="transformers").message


def test_a_checkpoints_own_code_never_runs(tiny, tmp_path):
    folder = copy_of(tiny("olmo2")[0], tmp_path / "source")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", auto_map=own, _attn_implementation="org/kernel")
    kept = convert(folder, tmp_path / "artifact").spec.decoder.hf_model.config
    assert "own.Model" not in kept and "org/kernel" not in kept
    edit_json(folder / "config.json", model_type="own")
    assert "own code is never run" in refusal(folder).message
    assert not (tmp_path / "ran").exists()


def test_tensors_are_accounted_for(tiny, tmp_path):
    folder = copy_of(tiny("olmo2")[0], tmp_path / "source")
    edit_weights(folder, lambda tensors: tensors.update(gate=tensors.pop("model.norm.weight")))
    error = refusal(folder)
    assert "missing: model.norm.weight" in error.message and "would be lost: gate" in error.message


@pytest.mark.slow
def test_options_that_a_model_cannot_take_are_refused(tiny):
    assert "no plan that splits it" in refusal(tiny("stablelm")[0], tp=2).message
    assert "does not divide the 2 key-value heads" in refusal(tiny("smollm3")[0], tp=4).message
    assert "256 positions" in refusal(tiny("smollm3")[0], max_seq_len=300).message
    assert "int4-gptq needs a tuned implementation" in refusal(tiny("olmo2")[0], quantization="int4-gptq").message
    assert "no module 'moe_router'" in refusal(tiny("olmoe")[0], max_lora_rank=4, lora_targets=["moe_router"]).message
    assert "max_virtual_tokens cannot" in refusal(tiny("gemma3n_text")[0], max_virtual_tokens=4).message


@pytest.mark.slow
def test_a_threshold_that_no_prompt_reaches_is_found_at_full_size(monkeypatch):
    """Llama 4's temperature begins at 8,192 tokens. Its 100 billion weights are never made."""
    config = HfConfig(transformers.Llama4TextConfig(num_hidden_layers=4).to_dict())
    assert map_model(config, {}, "auto").decoder.spec.layers[0].module.calls[0].chunk == 8192
    monkeypatch.delitem(patches._PATCHES, "Llama4TextDecoderLayer")
    with pytest.raises(InvalidArgument, match=r"layers\.3\.self_attn takes positions from the cache's length"):
        map_model(config, {}, "auto")


def smoothed(original):
    return lambda self, x: original(self, x + 0.1 * x.roll(1, 1))


def by_longest(original):
    return lambda self, x, position_ids: original(self, x, position_ids / (1 + (position_ids.max() > 200)))


def sharpened(original):
    return lambda module, q, *args, **named: original(module, 2 * q, *args, **named)


@pytest.mark.parametrize(
    ("target", "change", "named"),
    [
        ("Olmo2MLP.forward", smoothed, "its neighbours"),
        ("Olmo2RotaryEmbedding.forward", by_longest, "the batch's length"),
        ("eager_attention_forward", sharpened, "more than a softmax"),
    ],
)
def test_a_type_is_judged_by_what_it_does_and_not_by_its_name(target, change, named, tiny, monkeypatch):
    folder, _ = tiny("olmo2")
    original = transformers.models.olmo2.modeling_olmo2
    for name in target.split("."):
        original = getattr(original, name)
    monkeypatch.setattr(f"{OLMO2}.{target}", change(original))
    assert named in refusal(folder, verify=False).message


def test_a_preview_runs_the_model_once(tiny, monkeypatch):
    config, passes, trace = HfConfig(tiny("olmo2")[1].config.to_dict()), [], DryRun.trace
    monkeypatch.setattr(DryRun, "trace", lambda *args: passes.append(None) or trace(*args))
    assert map_model(config, {}, "auto", preview=True).decoder.spec.max_positions == 256
    assert len(passes) == 1
