"""FP8 experts in one tensor for each layer, as Qwen3-VL's are published."""

import pytest
import torch

from builder_service.verify.reference_model import load_model
from tests.convert.helpers import copy_of, edit_json, edit_weights, refusal
from tests.pictures.tiny import write_source
from tests.quantized.samples import IDS, VOCABULARY, converted, error, logits


def in_blocks(weight, size=16):
    """Codes, scales and the floats that they make. The last block may be cut short."""
    scales = torch.nn.functional.max_pool2d(weight.abs(), size, ceil_mode=True) / 448
    spread = torch.kron(scales, torch.ones(1, size, size))[:, : weight.shape[1], : weight.shape[2]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def with_fused_experts(folder, inputs_first=False, **settings):
    """Returns a copy in the floats that the experts have become."""
    floats = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith((".experts.gate_up_proj", ".experts.down_proj"))]:
            codes, scales, floats[name] = in_blocks(tensors[name])
            for key, tensor in ((name, codes), (f"{name}_scale_inv", scales)):
                tensors[key] = (tensor.mT if inputs_first else tensor).contiguous()

    twin = copy_of(folder, folder.with_name("floats"))
    edit_weights(folder, quantize)
    edit_weights(twin, lambda tensors: tensors.update(floats))
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]} | settings
    edit_json(folder / "config.json", quantization_config=settings)
    return twin


@pytest.mark.slow
@pytest.mark.parametrize(("family", "inputs_first"), [("qwen3_vl_moe", True), ("gemma4", False)])
@torch.no_grad()
def test_fp8_experts_in_one_tensor_stay_packed(family, inputs_first, tmp_path):
    """Qwen3-VL's are 24 wide here, so one block lies across the gate's rows and the others."""
    twin = with_fused_experts(folder := write_source(family, tmp_path / "source"), inputs_first)
    converted(twin, tmp_path / "expected")
    conversion = converted(folder, tmp_path / "packed", weight_only=True)
    for matrix in ("gate_proj", "up_proj", "down_proj"):
        assert conversion.tensors[""][f"layers.1.mlp.{matrix}.weight"].dtype == torch.float8_e4m3fn
    assert error(logits(tmp_path / "packed"), expected := logits(tmp_path / "expected")) < 1e-5
    reference = load_model(folder, None, torch.float32, False)(torch.tensor([IDS])).logits[0]
    assert error(reference[:, :VOCABULARY], expected) < 1e-5


@pytest.mark.slow
def test_fused_experts_keep_a_static_input_scale_each(tmp_path):
    with_fused_experts(folder := write_source("gemma4", tmp_path / "source"), activation_scheme="static")
    assert refusal(folder).reason == "MISSING_TENSOR"
    scales = torch.tensor([1.0, 2, 3, 4])

    def add(tensors):
        tensors |= {n.replace("_scale_inv", "_activation_scale"): scales.clone() for n in tensors if "_scale_inv" in n}

    edit_weights(folder, add)
    kept = converted(folder, tmp_path).tensors[""]
    for matrix in ("gate_proj", "up_proj", "down_proj"):
        assert kept[f"layers.0.mlp.{matrix}.input_scale"].read().flatten().equal(scales)
