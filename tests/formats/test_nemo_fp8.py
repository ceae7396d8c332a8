"""The scales of FP8 training, as Transformer Engine saves them in each of NeMo's layouts."""

import io
import pickle

import pytest
import torch

from model_formats.spec.weight_formats import Float, Fp8
from tests.convert.helpers import refusal
from tests.formats import nemo_writer as writer

MODULES = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")


def factors(layer, module):
    """Of the input, the weight and the output."""
    return torch.tensor([8.0 + layer, 256.0 + 16 * MODULES.index(module) + layer, 1.0])


def in_buffer(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer


def in_tensor(state):
    return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)


def trained(source, folder, layout, encode, factors=factors):
    plan, tensors = writer.converted(source("llama"))
    spec = plan.spec.decoder
    state = writer.megatron_state(spec, tensors)
    keys = {"activation": "swiglu", "normalization": "rmsnorm", "position_embedding_type": "rope", "bias": False}
    writer.write_config(folder, writer.nemo1_config(spec, fp8=True, **keys))
    extras = {(i, module): encode({"scale_fwd": factors(i, module)}) for i in range(2) for module in MODULES}
    shards = {f"model.decoder.layers.{module}._extra_state/shard_{i}_2": extra for (i, module), extra in extras.items()}
    if layout == "ranks":
        state |= {f"decoder.layers.{i}.{module}._extra_state": extra for (i, module), extra in extras.items()}
        writer.write_ranks(folder, {"": state})
    elif layout == "torch_dist":
        # Megatron stores each object as a list of its replicas.
        objects = {key: (extra,) for key, extra in shards.items()}
        writer.write_torch_dist(folder / "model_weights", writer.stacked(state) | objects)
    else:
        writer.write_zarr(folder / "model_weights", writer.stacked(state))
        for key, extra in shards.items():
            (path := folder / "model_weights" / f"{key}.pt").parent.mkdir(exist_ok=True)
            torch.save(extra, path)
    return tensors


@pytest.mark.parametrize(
    ("layout", "encode"),
    [("ranks", in_buffer), ("torch_dist", in_buffer), ("torch_dist", in_tensor), ("zarr", in_buffer)],
)
def test_the_scales_of_training_are_taken(layout, encode, source, tmp_path):
    floats = trained(source, tmp_path, layout, encode)
    plan, tensors = writer.converted(tmp_path, tokenizer=str(source("llama")))
    assert plan.spec.decoder.weight_formats == {Fp8()}
    for name, module in (("attention.k_proj", MODULES[0]), ("mlp.up_proj", MODULES[2]), ("mlp.down_proj", MODULES[3])):
        of_input, of_weight, _ = factors(1, module).tolist()
        assert tensors[f"layers.1.{name}.input_scale"].item() == pytest.approx(1 / of_input)
        assert tensors[f"layers.1.{name}.weight_scale"].item() == pytest.approx(1 / of_weight)
        cast = (floats[f"layers.1.{name}.weight"] * of_weight).to(torch.float8_e4m3fn).float()
        assert (tensors[f"layers.1.{name}.weight"] == cast).float().mean() > 0.999


def test_the_floats_stay_within_reach_and_a_bad_scale_is_named(source, tmp_path):
    trained(source, tmp_path, "ranks", in_tensor, lambda *_: torch.zeros(3))
    tokenizer = str(source("llama"))
    assert "linear_qkv._extra_state" in refusal(tmp_path, tokenizer=tokenizer).message
    plan, _ = writer.converted(tmp_path, tokenizer=tokenizer, quantization="none")
    assert plan.spec.decoder.weight_formats == {Float()}
