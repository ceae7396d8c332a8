import pytest
import torch
import transformers
from safetensors.torch import load_file

from model_executors.native.kernels.weight import int4_weight, int8_weight
from model_executors.native.model import load_transformer
from service_core.errors import ServiceError
from service_core.textfiles import read_json
from tests.model.running import all_logits, build, convert, token_lists
from tests.support.tiny_models import ENCODER_DECODERS, reference_model, tiny_model

FP8 = {"quantization": "fp8", "kv_cache_quantization": "fp8"}
PROMPT = "Only this sentence is used for calibration."


def logits(checkpoint, family):
    model = load_transformer(checkpoint, torch.device("cpu"), max_positions=64)
    return all_logits(model, token_lists(40), token_lists(20, seed=1) if family in ENCODER_DECODERS else ())[0]


@pytest.mark.parametrize("family", ["llama", "flan-t5"])
@pytest.mark.parametrize(("kind", "pack"), [("int8", int8_weight), ("int4", int4_weight)])
@torch.no_grad()
def test_weight_only_equals_transformers_with_rounded_weights(family, kind, pack, tmp_path):
    source = tiny_model(family, tmp_path / "source")
    reference = reference_model(source)
    for module in reference.modules():
        if isinstance(module, torch.nn.Linear) and module is not reference.lm_head:
            module.weight.copy_(pack(module.weight).dequantize())
    ids, source_ids = torch.tensor(token_lists(40)), torch.tensor(token_lists(20, seed=1))
    expected = reference(source_ids, decoder_input_ids=ids) if family in ENCODER_DECODERS else reference(ids)

    actual = logits(build(source, tmp_path, quantization=kind), family)

    torch.testing.assert_close(actual, expected.logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings", "largest_error"),
    [
        ("llama", {"kv_cache_quantization": "fp8"}, 0.2),
        ("llama", FP8 | {"tp": 2, "pp": 2}, 0.4),
        ("mixtral", FP8, 0.4),
        ("gpt-neox", FP8, 0.4),
        ("granite4", FP8, 0.4),
        ("qwen3.5", FP8, 0.4),
        ("bart", FP8, 0.4),
    ],
)
def test_fp8_logits_stay_near_the_unquantized_ones(family, settings, largest_error, tmp_path):
    """Random weights lose far more than trained ones, but a wrong scale gives an error of 1 or more."""
    source = tiny_model(family, tmp_path / "source")
    exact = logits(convert(source, tmp_path / "exact", dtype="float32"), family)
    quantized = logits(build(source, tmp_path / "quantized", **settings), family)
    assert 1e-4 < (quantized - exact).norm() / exact.norm() < largest_error


def test_scales_come_from_the_users_prompts(tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    stored = load_file(build(source, tmp_path, **FP8, calibration_prompts=(PROMPT,)) / "rank0.safetensors")

    reference, inputs = reference_model(source), []
    down = reference.model.layers[1].mlp.down_proj
    down.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    cached = reference(torch.tensor([tokenizer.encode(PROMPT)]), use_cache=True).past_key_values.layers[1]

    def scale(name):
        return stored[f"transformer.layers.1.{name}_scaling_factor"].item()

    peak = max(cached.keys.abs().max(), cached.values.abs().max()).item()
    assert scale("attention.kv_cache") == pytest.approx(2 * peak / 448, rel=1e-4)
    assert scale("mlp.proj.activation") == pytest.approx(2 * inputs[0].abs().max().item() / 448, rel=1e-4)
    weight = stored["transformer.layers.1.mlp.proj.weight"].float() * scale("mlp.proj.weights")
    torch.testing.assert_close(weight, down.weight.data, rtol=1 / 16, atol=1e-5)


def test_weight_only_changes_nothing_but_the_config(tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    plain, marked = convert(source, tmp_path / "a", dtype="float32"), build(source, tmp_path / "b", quantization="int4")
    assert (plain / "rank0.safetensors").read_bytes() == (marked / "rank0.safetensors").read_bytes()
    before, after = read_json(plain / "config.json"), read_json(marked / "config.json")
    assert after == before | {"quantization": before["quantization"] | {"quant_algo": "W4A16"}}


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [("nougat", FP8, "quantization=int8"), ("llama", FP8 | {"calibration_prompts": ("", " ")}, "calibration_prompts")],
)
def test_what_cannot_be_calibrated_is_refused(family, settings, words, tmp_path):
    with pytest.raises(ServiceError, match=words):
        build(tiny_model(family, tmp_path / "source"), tmp_path, **settings)


def test_an_fp8_build_reports_its_loss_and_serves(client, serve):
    # Weights of its own, since equal artifacts share their verification.
    served = serve("llama", config={"seed": 8150}, verify=True, **FP8)
    assert 0 < served.artifact.verification.loss < 1
    assert len(client.generate(served.name, "Hello", max_tokens=4, ignore_eos=True).token_ids) == 4
