"""Layers that differ, and the `spec.json` that says so."""

import json

import pytest
import torch
from msgspec.structs import replace

from builder_service.convert import plan_conversion
from model_executors.native.kernels.weight import int8_weight
from model_formats.checkpoint.spec_file import read_stack_spec
from model_formats.checkpoint.writer import write_stack
from model_formats.spec.stack import Sharding
from model_formats.spec.tensors import stack_tensors
from model_formats.spec.weight_formats import Int8
from model_formats.tensor_files import LazyTensor
from model_formats.trtllm.config import inexpressible
from service_core.errors import ServiceError
from service_core.options.build import BuildOptions
from tests.convert.helpers import convert, edit_json, run_native
from tests.support.tiny_models import reference_model


@torch.no_grad()
def uneven(source):
    """A spec with its tensors, and the same model for transformers, in which zeros stand for what is absent."""
    folder = source("llama", num_hidden_layers=4, attention_bias=True)
    conversion, model = plan_conversion(folder, BuildOptions()), reference_model(folder)
    (first, second, third, fourth), theirs = conversion.spec.decoder.layers, model.model.layers
    tensors = {name: tensor.read() for name, tensor in conversion.tensors[""].items()}

    first = replace(first, mixer=first.mixer.with_matrices("k_proj", format=Int8()).with_matrices("v_proj", bias=False))
    theirs[0].self_attn.k_proj.weight.copy_(int8_weight(theirs[0].self_attn.k_proj.weight).dequantize())
    theirs[0].self_attn.v_proj.bias.zero_()

    second = replace(second, mixer=None)
    theirs[1].self_attn.o_proj.weight.zero_(), theirs[1].self_attn.o_proj.bias.zero_()

    mlp = replace(third.feed_forward, intermediate_size=32).with_matrices("up_proj", format=Int8())
    third = replace(third, feed_forward=mlp)
    theirs[2].mlp.up_proj.weight.copy_(int8_weight(theirs[2].mlp.up_proj.weight).dequantize())
    theirs[2].mlp.down_proj.weight[:, 32:] = 0

    fourth = replace(fourth, feed_forward=None)
    theirs[3].mlp.down_proj.weight.zero_()

    spec = replace(conversion.spec.decoder, layers=(first, second, third, fourth))
    cut = {name: tensors[name][tuple(map(slice, info.shape))] for name, info in stack_tensors(spec).items()}
    return conversion, spec, {name: LazyTensor.of(tensor) for name, tensor in cut.items()}, model


@pytest.mark.parametrize("sharding", [Sharding(), Sharding(tp=4, pp=2, embedding_axis=0)], ids=["whole", "sharded"])
def test_layers_that_differ_give_the_logits_of_transformers(source, tmp_path, sharding):
    conversion, spec, tensors, model = uneven(source)
    spec = replace(spec, sharding=sharding)
    write_stack(tmp_path / "checkpoint", spec, tensors)
    assert read_stack_spec(tmp_path / "checkpoint") == spec
    # Without this file, release 0.1 cannot open the artifact, and so cannot run it wrongly.
    assert not (tmp_path / "checkpoint" / "config.json").exists()
    assert "cannot describe the layers" in inexpressible(spec)[0]

    prompt = list(range(5, 45))
    tokens, logits = run_native(tmp_path, conversion.limits, prompt, 4)
    expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0].detach()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_layers_with_other_heads_and_cache_types_share_one_cache(source, tmp_path):
    """Each layer keeps some of its heads, and the first numbers of each. For transformers the rest are zeros."""
    folder = source("gpt2", num_hidden_layers=5)
    conversion, model = plan_conversion(folder, BuildOptions()), reference_model(folder)
    tensors = {name: tensor.read() for name, tensor in conversion.tensors[""].items()}
    layers = []
    for index, (heads, size) in enumerate([(4, 16), (4, 8), (2, 16), (4, 8), (4, 16)]):
        layer, theirs = conversion.spec.decoder.layers[index], model.transformer.h[index].attn
        layers.append(replace(layer, mixer=replace(layer.mixer, num_heads=heads, num_kv_heads=heads, head_size=size)))
        kept = ((torch.arange(4) < heads)[:, None] & (torch.arange(16) < size)).flatten()
        theirs.c_attn.weight.mul_(kept.repeat(3)), theirs.c_attn.bias.mul_(kept.repeat(3))
        prefix = f"layers.{index}.attention"
        for name in (f"{prefix}.{matrix}_proj.{part}" for matrix in "qkv" for part in ("weight", "bias")):
            tensors[name] = tensors[name][kept]
        tensors[f"{prefix}.o_proj.weight"] = tensors[f"{prefix}.o_proj.weight"][:, kept]
    # The last one's cache is FP8. It adds nothing, so only its writes into a neighbour's memory could show.
    layers[-1] = replace(layers[-1], mixer=replace(layers[-1].mixer, kv_cache="fp8"))
    tensors |= {f"{prefix}.kv_scale": torch.ones(1), f"{prefix}.o_proj.weight": torch.zeros(64, 64)}
    theirs.c_proj.weight.zero_()
    spec = replace(conversion.spec.decoder, layers=tuple(layers))
    write_stack(tmp_path / "checkpoint", spec, {name: LazyTensor.of(tensor) for name, tensor in tensors.items()})

    prompt = list(range(5, 45))
    tokens, logits = run_native(tmp_path, conversion.limits, prompt, 4)
    torch.testing.assert_close(logits, model(torch.tensor([prompt + tokens[:-1]])).logits[0], atol=1e-4, rtol=1e-4)


def test_the_file_has_an_entry_for_each_layer_and_a_format_for_each_matrix(source, tmp_path):
    convert(source("gemma2"), tmp_path)
    written = json.loads((tmp_path / "checkpoint" / "spec.json").read_text())
    floats = {"format": {"kind": "float"}}
    attention = {"kind": "attention", "num_heads": 4, "num_kv_heads": 2, "head_size": 32, "scale": 24**-0.5}
    attention |= {"soft_cap": 5.0, "rope": {"dim": 32}} | dict.fromkeys(
        ("q_proj", "k_proj", "v_proj", "o_proj"), floats
    )
    mlp = {"kind": "mlp", "intermediate_size": 96, "activation": "gelu_tanh"}
    mlp |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), floats)
    assert written["version"] == 1
    assert written["stack"]["layers"] == [
        {"mixer": attention | {"window": 8}, "feed_forward": mlp},
        {"mixer": attention, "feed_forward": mlp},
    ]


def objects(value):
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects(item)
    if isinstance(value, dict):
        yield value


def test_an_unknown_field_kind_or_version_is_refused(source, tmp_path):
    convert(source("mixtral", rope_scaling={"rope_type": "linear", "factor": 2.0}), tmp_path)
    path = tmp_path / "checkpoint" / "spec.json"
    written = json.loads(path.read_text())
    for place in objects(written):
        for key, value in [("later", 1), *([("kind", "later")] if "kind" in place else [])]:
            original = dict(place)
            place[key] = value
            path.write_text(json.dumps(written))
            place.clear(), place.update(original)
            with pytest.raises(ServiceError, match="later") as caught:
                read_stack_spec(path.parent)
            assert caught.value.reason == "FORMAT_TOO_NEW"
    path.write_text(json.dumps(written))
    edit_json(path, version=2)
    with pytest.raises(ServiceError, match="version 2, and this Enginehouse reads up to 1"):
        read_stack_spec(path.parent)


def test_the_executor_reads_the_spec_and_not_the_export(source, tmp_path):
    conversion = convert(source("llama"), tmp_path)
    before = run_native(tmp_path, conversion.limits, [5, 6, 7], 4)[1]
    edit_json(tmp_path / "checkpoint" / "config.json", rotary_base=3.0)
    assert run_native(tmp_path, conversion.limits, [5, 6, 7], 4)[1].equal(before)
