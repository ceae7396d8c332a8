import json

import pytest
import torch
from safetensors.torch import load_file

from builder_service.convert import plan_conversion
from builder_service.planning.preview import preview_config
from model_formats.checkpoint.reader import open_stack
from model_formats.checkpoint.spec_file import read_spec
from model_formats.trtllm.config import uniform
from model_formats.trtllm.uniform import Quantization
from service_core.options.build import BuildOptions, EngineOptions
from tests.convert.helpers import convert, copy_of, edit_json, edit_weights, files_of, run_native
from tests.convert.test_logits import PROMPT, assert_matches
from tests.quantized.samples import sample
from tests.support.tiny_models import reference_model

FP8 = torch.float8_e4m3fn


def whole(weight):
    return weight.abs().max() / 448


def by_row(weight):
    return weight.abs().amax(1, keepdim=True) / 448


def by_tile(weight):
    return torch.nn.functional.max_pool2d(weight.abs()[None], 32)[0] / 448


def quantized(original, folder, scale_of, static=False):
    """Write an FP8 copy, and return the model that its rounded weights make."""
    model = reference_model(original)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight, module = tensors[name], name.removesuffix(".weight")
            scale = tensors[f"{module}.weight_scale" + "_inv" * (scale_of is by_tile)] = scale_of(weight)
            if scale_of is by_tile:
                scale = torch.kron(scale, torch.ones(32, 32))
            tensors[name] = (weight / scale).to(FP8)
            model.get_parameter(name).data = tensors[name].float() * scale
            if static:
                tensors[f"{module}.input_scale"] = torch.tensor([0.25])
                attention = module.rpartition(".")[0].replace("mlp", "self_attn")
                tensors.update({f"{attention}.k_scale": torch.tensor(0.05), f"{attention}.v_scale": torch.tensor(0.04)})

    edit_weights(copy_of(original, folder), quantize)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    return model


@pytest.mark.parametrize("scale_of", [whole, by_row, by_tile])
def test_weights_without_rounded_inputs_keep_their_values(scale_of, source, tmp_path):
    model = quantized(source("llama"), tmp_path / "model", scale_of)
    settings = {"quant_method": "fbgemm_fp8", "weight_block_size": [32, 32]}
    edit_json(tmp_path / "model" / "config.json", quantization_config=settings)
    assert_matches(tmp_path / "model", tmp_path / "artifact", model)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_the_option_fp8_keeps_static_scales_in_tensorrt_llms_form(family, source, tmp_path):
    model = quantized(source(family), tmp_path / "model", whole, static=True)
    conversion = convert(tmp_path / "model", tmp_path, tp=2, quantization="fp8")
    assert uniform(conversion.spec.decoder).quantization == Quantization(weights="fp8", kv_cache="fp8")
    given = load_file(tmp_path / "model" / "model.safetensors")
    kept = {name: tensor.read() for name, tensor in open_stack(tmp_path / "checkpoint").items()}
    assert kept["layers.1.mlp.down_proj.weight"].float().equal(given["model.layers.1.mlp.down_proj.weight"].float())
    assert (
        kept["layers.1.mlp.down_proj.weight_scale"].item() == given["model.layers.1.mlp.down_proj.weight_scale"].item()
    )
    assert kept["layers.1.attention.q_proj.input_scale"].item() == 0.25
    assert kept["layers.1.attention.kv_scale"].item() == pytest.approx(0.05)
    _, logits = run_native(tmp_path, conversion.limits, PROMPT, 1)
    expected = model(torch.tensor([PROMPT])).logits[0]
    assert torch.cosine_similarity(logits, expected, dim=-1).mean() > 0.95


@pytest.mark.parametrize("scale_of", [whole, by_tile])
def test_the_builder_publishes_an_fp8_checkpoint(scale_of, client, source, tmp_path):
    quantized(source("llama"), tmp_path / "model", scale_of, static=scale_of is whole)
    name = f"fp8-{scale_of.__name__.replace('_', '-')}"
    assert client.build(tmp_path / "model", name, quantization="fp8").wait().verification.kind == "compared"
    client.pull(name, tmp_path / "pulled")
    assert uniform(read_spec(tmp_path / "pulled" / "checkpoint").decoder).quantization.weights == "fp8"


@pytest.mark.parametrize("options", [{"quantization": "none"}, {"engine": EngineOptions(gpu="sm90")}])
def test_nothing_is_packed_for_an_engine_or_with_none(options, source, tmp_path):
    for scale_of, weights in ((whole, "fp8"), (by_tile, None)):
        quantized(source("llama"), folder := tmp_path / scale_of.__name__, scale_of, static=scale_of is whole)
        assert uniform(plan_conversion(folder, BuildOptions(**options)).spec.decoder).quantization.weights == weights


def test_another_quantization_starts_from_the_expanded_weights(source, tmp_path):
    quantized(source("llama"), tmp_path / "model", whole, static=True)
    assert not convert(tmp_path / "model", tmp_path, quantization="int4").spec.decoder.quantized


def test_a_leftover_config_does_not_make_floats_quantized(source, tmp_path):
    folder = copy_of(source("llama"), tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    preview_config(folder / "config.json", BuildOptions())
    assert "plain floats" in convert(folder, tmp_path / "artifact").notes[0]


def test_quarks_fp8_is_read(source, tmp_path):
    model = quantized(source("llama"), tmp_path / "model", by_row)
    weight = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0, "is_dynamic": False}
    settings = {"quant_method": "quark", "global_quant_config": {"weight": weight, "input_tensors": None}}
    edit_json(tmp_path / "model" / "config.json", quantization_config=settings)
    assert_matches(tmp_path / "model", tmp_path / "artifact", model)


def cache_scales(tensors):
    return [name for name in tensors if name.endswith((".k_scale", ".v_scale"))]


def without_cache_scales(tensors):
    for name in cache_scales(tensors):
        del tensors[name]


FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8"}], ids=str)
@pytest.mark.parametrize(
    ("scheme", "edit"),
    [
        (FP8_CACHE, without_cache_scales),
        (FP8_CACHE, lambda tensors: tensors.pop("model.layers.0.self_attn.v_scale")),
        (None, lambda tensors: tensors.pop("model.layers.0.self_attn.v_scale")),
        (FP8_CACHE | {"strategy": "attn_head"}, lambda t: t.update({k: torch.ones(2, 1, 1) for k in cache_scales(t)})),
        (FP8_CACHE | {"type": "int"}, len),
    ],
    ids=["no scales", "one missing", "undeclared", "by head", "int8"],
)
def test_a_cache_without_usable_scales_stays_in_floats(scheme, edit, options, tmp_path):
    folder, plain = sample("ct-fp8-static", tmp_path / "model"), sample("ct-fp8-static", tmp_path / "plain")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    for model, declared, change in ((folder, scheme, edit), (plain, None, without_cache_scales)):
        edit_json(model / "config.json", quantization_config=settings | {"kv_cache_scheme": declared})
        edit_weights(model, change)
    conversion, expected = convert(folder, tmp_path / "a", **options), convert(plain, tmp_path / "b", **options)
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")
    assert conversion.spec.decoder.quantized and not conversion.spec.decoder.fp8_cache
    [note] = set(conversion.notes) - set(expected.notes)
    assert note.startswith("The cache stays in floats")
    assert note not in plan_conversion(folder, BuildOptions(kv_cache_quantization="fp8")).notes


@pytest.mark.parametrize("declared", ["FP8", "NVFP4"])
def test_modelopts_cache_without_usable_scales_stays_in_floats(declared, tmp_path):
    folder = sample("modelopt-fp8", tmp_path / "model")
    settings = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    edit_json(folder / "hf_quant_config.json", quantization=settings | {"kv_cache_quant_algo": declared})
    edit_weights(folder, without_cache_scales)
    conversion = plan_conversion(folder, BuildOptions())
    assert not conversion.spec.decoder.fp8_cache
    assert "The cache stays in floats" in " ".join(conversion.notes)
