"""Spellings of options and of publishers' configs."""

from builder_service.api.submissions import read_submission
from builder_service.sources.quantized.schemes import read_quantization, read_settings
from enginehouse.v1 import builder_pb2
from model_formats.families.hf_config import HfConfig


def codes(settings, *modules):
    return [scheme and scheme.codes for scheme in read_quantization(HfConfig(settings)).schemes(modules).values()]


def test_none_reaches_the_build():
    given = {"quantization": "None", "kv_cache_quantization": "none"}
    options = read_submission(builder_pb2.SubmitBuildRequest(source="org/model", options=given)).options
    assert (options.quantization, options.kv_cache_quantization) == ("none", None)


def test_modelopt_names_a_layers_experts_together_and_an_algorithm_in_either_case():
    layers = {"layers.0.mlp.experts": {"quant_algo": "NVFP4"}, "layers.0.o_proj": {"quant_algo": "fp8_pb_wo"}}
    modules = "layers.0.mlp.experts.7.up_proj", "layers.0.o_proj", "layers.1.mlp.experts.7.up_proj"
    assert codes({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, *modules) == ["nvfp4", "fp8", None]


def test_overlapping_targets_go_by_the_alphabet_as_in_compressed_tensors():
    groups = {
        "group_0": {"targets": ["re:.*proj"], "weights": {"num_bits": 4}},
        "group_1": {"targets": ["re:.*down_proj"], "weights": {"num_bits": 8}},
    }
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    assert codes(settings, "mlp.up_proj", "mlp.down_proj") == ["int4", "int8"]


def test_e4m3_may_be_spelt_as_in_torch():
    assert codes({"quant_method": "fp8", "fmt": "float8_e4m3fn"}, "mlp.up_proj") == ["fp8"]


def test_a_wrapper_may_keep_the_settings_in_its_text_config(tmp_path):
    settings = {"quant_method": "awq", "bits": 4}
    assert read_settings(tmp_path, HfConfig({"text_config": {"quantization_config": settings}})).values == settings
