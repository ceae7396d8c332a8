import json
import re

import pytest
import torch

from builder_service.planning.preview import preview_config
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from tests.convert.helpers import edit_json, edit_weights, refusal
from tests.quantized.samples import SAMPLES, sample
from tests.support.marks import quick

UP = "model.layers.0.mlp.up_proj"


def compressed(inputs=None, format="pack-quantized", **weights):
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "group_size": 128} | weights,
        "input_activations": inputs,
    }
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "aqlm"}, "aqlm"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "uint4"}}}, "Quark with dtype=uint4"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with bits=3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits=2"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "scale_fmt": "ue5m3"}, "scale_fmt=ue5m3"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed(num_bits=2), "int2 by group of 128"),
        (compressed({"num_bits": 8, "strategy": "token", "dynamic": True}), "int4 .* inputs of int8 by token"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
    ],
)
def test_another_scheme_is_refused_by_its_config_and_the_names_of_its_tensors(settings, named, tmp_path):
    config = tmp_path / "config.json"
    config.write_text((SAMPLES / "awq" / "config.json").read_text())
    edit_json(config, quantization_config=settings)
    for suffix in ("qweight", "weight_scale", "codes"):
        with pytest.raises(InvalidArgument, match=f"quantized with .*{named}"):
            preview_config(config, BuildOptions(), tensor_names=[f"{UP}.{suffix}"].copy)
    # A config that was left behind over float weights, and weights whose names cannot be told.
    for names in ([f"{UP}.weight", "model.layers.0.router.per_expert_scale"], []):
        preview_config(config, BuildOptions(), tensor_names=names.copy)


SCALES = {
    "gptq-4-act-order": ["scales", "qzeros", "g_idx"],
    "awq": ["scales", "qzeros"],
    "ct-fp8-static": ["weight_scale", "input_scale"],
    "ct-nvfp4": ["weight_scale", "weight_global_scale", "input_global_scale"],
    "ct-mixed": ["weight_scale", "weight_zero_point"],
    "modelopt-nvfp4": ["weight_scale", "weight_scale_2"],
    "fp8-block": ["weight_scale_inv"],
    "bnb-nf4": ["weight.absmax", "weight.nested_absmax"],
}


@pytest.mark.parametrize("name", quick(SCALES, "gptq-4-act-order", "ct-nvfp4"))
def test_missing_scales_wrong_shapes_and_truncated_files_are_named(name, tmp_path):
    folder = sample(name, tmp_path / "source")
    whole = (file := folder / "model.safetensors").read_bytes()
    for key in (f"{UP}.{suffix}" for suffix in SCALES[name]):
        edits = {
            "MISSING_TENSOR": lambda t, k=key: t.pop(k),
            "WRONG_SHAPE": lambda t, k=key: t.update({k: t[k].repeat(3, 1)}),
        }
        for reason, edit in edits.items():
            edit_weights(folder, edit)
            error = refusal(folder)
            assert (error.reason, key.removesuffix("_inv") in error.message) == (reason, True)
            file.unlink()
            file.write_bytes(whole)
    file.unlink()
    file.write_bytes(whole[:-100])
    assert refusal(folder).reason == "FILE_TRUNCATED"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"group_size": 64}, "qzeros does not fit"),
        ({"bits": 8}, "qzeros does not fit"),
        ({"dynamic": {"(": {}}}, "pattern"),
    ],
)
def test_tensors_that_contradict_the_scheme(changes, named, tmp_path):
    folder = sample("gptq-4-act-order", tmp_path / "source")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)
    assert named in refusal(folder).message


def test_packed_matrices_that_contradict_the_models_sizes(tmp_path):
    folder = sample("awq", tmp_path / "source")
    edit_json(folder / "config.json", intermediate_size=64)
    error = refusal(folder)
    assert error.reason == "WRONG_SHAPE" and UP in error.message


@pytest.mark.parametrize(
    ("name", "edit", "named"),
    [
        ("gptq-4-act-order", lambda t: t[f"{UP}.g_idx"][3].fill_(2), "g_idx .* outside 0 to 1"),
        ("ct-fp8-static", lambda t: t[f"{UP}.input_scale"].zero_(), "input_scale is 0.0"),
        ("ct-w8a8", lambda t: t.update({f"{UP}.weight_zero_point": torch.ones(128, 1).char()}), "symmetric"),
    ],
)
def test_values_that_cannot_be_right(name, edit, named, tmp_path):
    edit_weights(folder := sample(name, tmp_path / "source"), edit)
    assert re.search(named, refusal(folder).message)


def test_a_packed_checkpoint_of_tensorrt_llm_is_not_quantized_again(tmp_path):
    assert "already packed" in refusal(sample("qnemo-awq", tmp_path / "source"), quantization="int8").message
