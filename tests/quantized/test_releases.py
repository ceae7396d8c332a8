"""What publishers' releases have, and the samples from the formats' libraries do not."""

import json

import pytest
import torch
from safetensors.torch import load_file

from builder_service.sources.hf.weights import open_model_weights
from builder_service.sources.quantized.reading import read_quantized
from builder_service.verify.expansion import expand_quantized
from model_formats.families.hf_config import HfConfig
from tests.convert.helpers import edit_json, edit_weights
from tests.quantized.samples import converted, logits, sample

UP = "model.layers.0.mlp.up_proj"


def both_readings(folder, name):
    """The converter's and verification's."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    expand_quantized(tensors, folder, config, torch.float32)
    return read_quantized(folder, HfConfig(config), open_model_weights(folder)[0])[0][name].read(), tensors[name]


@pytest.mark.parametrize(
    ("bits", "stored", "declared", "value"),
    [
        *((bits, stored, {}, 0.5) for bits, stored in ((4, 0x88), (4, 0x77), (8, 0x80), (8, 0x7F))),
        (4, 0x77, {"checkpoint_format": "gptq_v2"}, 0.5),
        (4, 0x66, {"sym": False}, 1.0),
    ],
)
def test_only_symmetric_gptq_has_its_zero_point_in_the_middle_in_either_format(bits, stored, declared, value, tmp_path):
    def words(byte, *shape):
        return torch.full(shape, byte, dtype=torch.uint8).view(torch.int32)

    def replace(tensors):
        tensors.clear()
        # Every code is one above the middle.
        tensors[f"{UP}.qweight"] = words(0x99 if bits == 4 else 0x81, 2 * bits, 8 * 4)
        tensors |= {f"{UP}.qzeros": words(stored, 2, bits), f"{UP}.scales": torch.full((2, 8), 0.5).half()}

    edit_weights(folder := sample("gptq-8-v2", tmp_path / "source"), replace)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": True}
    edit_json(folder / "config.json", quantization_config=settings | declared)
    for weight in both_readings(folder, f"{UP}.weight"):
        assert weight.equal(torch.full((8, 64), value))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.uint8], ids=str)
def test_scales_that_are_only_exponents_are_read_exactly(dtype, tmp_path):
    floats, exponents = sample("fp8-block", tmp_path / "floats"), sample("fp8-block", tmp_path / "exponents")

    def rounded(tensors, store):
        tensors |= {name: store(scale.log2().ceil()) for name, scale in tensors.items() if name.endswith("_scale_inv")}

    edit_weights(floats, lambda tensors: rounded(tensors, torch.exp2))
    edit_weights(exponents, lambda tensors: rounded(tensors, lambda power: (power + 127).byte().view(dtype)))
    settings = json.loads((floats / "config.json").read_text())["quantization_config"]
    edit_json(exponents / "config.json", quantization_config=settings | {"scale_fmt": "ue8m0"})
    expected, _ = both_readings(floats, f"{UP}.weight")
    assert all(weight.equal(expected) for weight in both_readings(exponents, f"{UP}.weight"))
    converted(floats, tmp_path / "a")
    converted(exponents, tmp_path / "b")
    assert logits(tmp_path / "a").equal(logits(tmp_path / "b"))
