"""What the executor does for transformers' modules besides plain decoding."""

from contextlib import closing

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from model_executors import open_executor
from model_executors.native.kernels.weight import int4_weight, int8_weight
from model_executors.native.model import load_transformer, weights
from model_executors.protocol import Decoding, Request
from model_formats.spec.weight_formats import Float
from service_core.errors import FailedPrecondition
from service_core.options.load import LoadOptions
from tests.convert.helpers import convert, edit_json
from tests.hf_modules.shrinking import write_tiny
from tests.hf_modules.sweep import LOAD, TOLERANCE, error_against, judge, prompts
from tests.model.running import all_logits, build, token_lists
from tests.native.driving import Driver
from tests.quantized import samples
from tests.speculation import support as speculation
from tests.support.marks import quick
from tests.support.tiny_models import reference_model

LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 32, "factor": 8.0}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [1.0 + pair for pair in range(8)]}


def opened(source, folder, build=None, **load):
    limits = convert(source, folder, **build or {}).limits
    return closing(open_executor("native", folder, limits, LoadOptions(**LOAD | load)))


def loaded(checkpoint):
    return load_transformer(checkpoint, torch.device("cpu"), max_positions=64)


@pytest.mark.parametrize("model_type", quick(("olmo3", "llama4_text"), "olmo3"))
def test_windows_and_chunks_release_their_pages(model_type, tmp_path):
    kind = "sliding_attention" if model_type == "olmo3" else "chunked_attention"
    model = write_tiny(model_type, tmp_path / "source", layer_types=[kind] * 2, num_hidden_layers=2)
    prompt = prompts()[-1]
    with opened(tmp_path / "source", tmp_path / "artifact", kv_cache_tokens=64) as executor:
        (answer,) = Driver(executor).run(Request(id=1, prompt=prompt, decoding=Decoding(max_tokens=8)))
    logits = model(torch.tensor([prompt + answer.tokens[0]])).logits[0]
    assert answer.tokens[0] == logits[len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.slow
def test_dynamic_scaling_does_not_read_the_host(tmp_path):
    assert judge("olmo2", tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 4.0}) == ("transformers", "")


@pytest.mark.slow
def test_long_rope_depends_on_the_artifact_and_never_on_the_batch(tmp_path):
    model = write_tiny("olmo2", tmp_path / "source", rope_parameters=LONG_ROPE)
    assert convert(tmp_path / "source", tmp_path / "short").limits.max_seq_len == 32
    ids = token_lists(30)
    short = load_transformer(tmp_path / "short/checkpoint", torch.device("cpu"), max_positions=32)
    torch.testing.assert_close(all_logits(short, ids)[0], model(torch.tensor(ids)).logits[0], atol=1e-4, rtol=0)

    always_long = write_tiny(
        "olmo2", tmp_path / "same", rope_parameters=LONG_ROPE | {"short_factor": LONG_ROPE["long_factor"]}
    )
    with opened(tmp_path / "source", tmp_path / "long", {"max_seq_len": 256}, cuda_graphs=True) as executor:
        assert error_against(always_long, executor) < TOLERANCE
        assert "CPU" in executor.capabilities.unapplied_options["cuda_graphs"]


@pytest.mark.slow
def test_phimoe_takes_its_long_factors(tmp_path):
    rope = LONG_ROPE | {"short_mscale": 1.2, "long_mscale": 1.2}
    write_tiny("phimoe", tmp_path / "source", rope_parameters=rope)
    always_long = write_tiny("phimoe", tmp_path / "same", rope_parameters=rope | {"short_factor": rope["long_factor"]})
    with opened(tmp_path / "source", tmp_path / "long", {"max_seq_len": 256}) as executor:
        assert error_against(always_long, executor) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["dbrx", "olmo3"])
def test_a_rotary_base_in_the_keys_of_version_4_reaches_every_layer(model_type, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    if model_type == "dbrx":
        published = {"attn_config": {"rope_theta": 50, "clip_qkv": 2, "kv_n_heads": 2}}
    else:
        rope, published = {"sliding_attention": rope, "full_attention": rope}, {"rope_theta": 50}
    model = write_tiny(model_type, tmp_path / "source", rope_parameters=rope)
    edit_json(tmp_path / "source/config.json", "rope_parameters", **published)
    with opened(tmp_path / "source", tmp_path / "artifact", {}) as executor:
        assert error_against(model, executor) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "pack"), [("int8", int8_weight), ("int4", int4_weight)])
@torch.no_grad()
def test_weight_only_equals_transformers_with_rounded_maps_and_experts(kind, pack, tmp_path):
    model = write_tiny("olmoe", tmp_path / "source")
    for name, weight in model.model.layers.named_parameters():
        if "_proj" in name:
            weight.copy_(pack(weight).dequantize())
    ids = token_lists(40)
    actual = all_logits(loaded(build(tmp_path / "source", tmp_path, quantization=kind)), ids)[0]
    torch.testing.assert_close(actual, model(torch.tensor(ids)).logits[0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_fp8_weights_and_cache_round_as_the_tuned_layers_do(source, tmp_path):
    def logits(implementation):
        checkpoint = build(source("llama"), tmp_path / implementation, implementation=implementation, **fp8)
        return all_logits(loaded(checkpoint), token_lists(40))[0]

    fp8 = {"quantization": "fp8", "kv_cache_quantization": "fp8", "calibration_prompts": ("One sentence is enough.",)}
    exact = reference_model(source("llama"))(torch.tensor(token_lists(40))).logits[0]
    ours, tuned = ((logits(name) - exact).norm() for name in ("transformers", "tuned"))
    assert 0.8 * tuned < ours < 1.2 * tuned


@pytest.mark.slow
def test_layers_compile_whole_and_share_their_code(tiny, tmp_path):
    folder, model = tiny("olmoe")
    convert(folder, tmp_path)
    ours, ids = loaded(tmp_path / "checkpoint"), token_lists(40)
    torch._dynamo.reset()
    counters.clear()
    ours.prepare_for_graphs(backend="eager")
    torch.testing.assert_close(all_logits(ours, ids)[0], model(torch.tensor(ids)).logits[0], atol=1e-4, rtol=0)
    assert not counters["graph_break"]
    # One for a single token and one for more, whatever the number of layers.
    assert counters["stats"]["unique_graphs"] == 2


def test_modules_that_a_later_transformers_changed_are_refused(tiny, tmp_path, monkeypatch):
    convert(tiny("olmo2")[0], tmp_path)
    kind = transformers.models.olmo2.modeling_olmo2.Olmo2DecoderLayer
    make = kind.__init__

    def with_one_more(self, *args, **named):
        make(self, *args, **named)
        self.gain = torch.nn.Parameter(torch.ones(1))

    monkeypatch.setattr(kind, "__init__", with_one_more)
    with pytest.raises(FailedPrecondition, match=r"layers\.0\.gain") as caught:
        loaded(tmp_path / "checkpoint")
    assert caught.value.reason == "IMPLEMENTATION_MISMATCH"


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["olmo3", "olmoe", "llama4", "phimoe", "minicpm3", "granite_swa", "jetmoe"])
def test_compiled_layers_in_graphs_equal_transformers(model_type, tiny, tmp_path):
    folder, model = tiny(model_type)
    with opened(folder, tmp_path, device="cuda") as executor:
        assert error_against(model, executor) < TOLERANCE
        assert ("cuda_graphs" in executor.capabilities.unapplied_options) == (model_type == "jetmoe")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tolerance"), [("ct-fp8-block", 1e-5), ("gptq-4-act-order", 4e-3), ("ct-fp8-experts", 1e-5)]
)
def test_a_quantized_source_stays_packed(name, tolerance, tmp_path):
    conversion = samples.converted(samples.sample(name, tmp_path / "source"), tmp_path, implementation="transformers")
    assert Float() not in conversion.spec.decoder.weight_formats
    assert samples.error(samples.logits(tmp_path), samples.library_logits(name)) < tolerance


@pytest.mark.slow
def test_experts_that_cannot_be_joined_take_any_activation(tmp_path, monkeypatch):
    folder = samples.sample("gptq-experts", tmp_path / "source")
    edit_json(folder / "config.json", hidden_act="gelu")
    for name in ("tuned", "transformers"):
        samples.converted(folder, tmp_path / name, implementation=name)
    expected = samples.logits(tmp_path / "tuned")
    monkeypatch.setattr(weights, "joinable", lambda reader, format, matrices: [[name] for name in matrices])
    assert samples.error(samples.logits(tmp_path / "transformers"), expected) < 1e-5


@pytest.mark.slow
def test_a_small_model_drafts_for_it(source, tmp_path):
    """The drafter is the same model, tuned, so nearly every draft is accepted."""
    folder, model = source("llama"), reference_model(source("llama"))
    driver, prompt = speculation.convert(folder, folder, tmp_path, implementation="transformers")(), prompts()[1]
    with closing(driver.executor):
        (tokens,), drafted, accepted = speculation.generate(driver, [prompt], max_tokens=12)
    assert tokens == model(torch.tensor([prompt + tokens[:-1]])).logits[0, -12:].argmax(-1).tolist()
    assert accepted > drafted / 2
