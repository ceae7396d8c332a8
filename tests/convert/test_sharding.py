import json

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.torch import load_file

from model_formats.checkpoint.layout import is_scale
from model_formats.checkpoint.reader import open_stack
from model_formats.checkpoint.spec_file import read_stack_spec
from model_formats.checkpoint.writer import write_stack
from model_formats.spec.rope import RopeSpec
from model_formats.spec.stack import RelativeSpec, Sharding
from model_formats.spec.tensors import stack_tensors
from model_formats.tensor_files import LazyTensor
from model_formats.trtllm.architectures import ARCHITECTURES, Encoder
from model_formats.trtllm.config import from_config
from model_formats.trtllm.uniform import MoeSpec, Quantization, UniformStack
from service_core.errors import ServiceError
from tests.convert.helpers import convert, edit_json

FLAGS = ("gated", "qkv_bias", "dense_bias", "mlp_bias", "head_bias", "embedding_norm", "final_norm", "qk_norm")
POSITIONS = [
    {"learned_positions": True},
    {"rope": RopeSpec(dim=2)},
    {"relative": RelativeSpec(num_buckets=8, max_distance=16)},
    {"alibi_scale": 1.0},
]


@st.composite
def specs(draw):
    """Any spec under any architecture, with any valid sharding."""
    tp = draw(st.sampled_from([1, 2, 3, 4]))
    heads, layers = tp * draw(st.integers(1, 2)), draw(st.integers(1, 4))
    spec = UniformStack(
        architecture=draw(st.sampled_from(sorted(ARCHITECTURES))),
        dtype=draw(st.sampled_from(["float32", "float16", "bfloat16"])),
        vocab_size=draw(st.integers(1, 11)),
        hidden_size=12,
        intermediate_size=tp * draw(st.integers(1, 3)),
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=draw(st.sampled_from([count for count in range(1, heads + 1) if heads % count == 0])),
        head_size=4,
        max_positions=draw(st.integers(2, 9)),
        encoder_hidden_size=draw(st.sampled_from([None, 12, 5])),
        norm=draw(st.sampled_from(["layer", "rms"])),
        norm_epsilon=1e-5,
        norm_position=draw(st.sampled_from(["pre", "post", "sandwich"])),
        activation=draw(st.sampled_from(["silu", "gelu_tanh", "squared_relu"])),
        moe=draw(st.sampled_from([None, MoeSpec(num_experts=3, top_k=2, renormalize=False)])),
        attention_scale=0.5,
        quantization=draw(st.sampled_from([Quantization(), Quantization(weights="fp8", kv_cache="fp8")])),
        sharding=Sharding(tp=tp, pp=draw(st.integers(1, layers)), embedding_axis=draw(st.sampled_from([None, 0, 1]))),
        **draw(st.sampled_from(POSITIONS)),
        **{flag: draw(st.booleans()) for flag in FLAGS},
    ).layered()
    assume(not spec.sharding_complaints())
    # Only T5's stacks have relative positions, and the decoder-only classes refuse them.
    assume(spec.relative is None or isinstance(ARCHITECTURES[spec.architecture], Encoder))
    return spec


@pytest.mark.slow
@given(specs())
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
def test_shard_then_merge_is_the_identity(tmp_path_factory, spec):
    folder, generator = tmp_path_factory.mktemp("stack"), torch.Generator().manual_seed(0)
    tensors = {}
    for name, info in stack_tensors(spec).items():
        values = torch.full(info.shape, 0.5) if is_scale(name) else torch.randn(info.shape, generator=generator)
        tensors[name] = values.to(getattr(torch, info.dtype))
    write_stack(folder, spec, {name: LazyTensor.of(tensor) for name, tensor in tensors.items()})
    assert read_stack_spec(folder) == from_config(json.loads((folder / "config.json").read_text())) == spec
    merged = {name: tensor.read() for name, tensor in open_stack(folder).items()}
    assert {name: tensor.dtype for name, tensor in merged.items()} == {name: t.dtype for name, t in tensors.items()}
    assert all(merged[name].float().equal(tensor.float()) for name, tensor in tensors.items())


def test_ranks_beyond_the_key_value_heads_hold_copies(source, tmp_path):
    convert(source("llama"), tmp_path, tp=4)
    original = load_file(source("llama") / "model.safetensors")
    q, k, v = (original[f"model.layers.1.self_attn.{part}_proj.weight"].split(16) for part in "qkv")
    for rank in range(4):
        stored = load_file(tmp_path / "checkpoint" / f"rank{rank}.safetensors")
        assert stored["transformer.layers.1.attention.qkv.weight"].equal(
            torch.cat([q[rank], k[rank // 2], v[rank // 2]])
        )


def test_each_rank_of_an_expert_has_its_up_rows_before_its_gate_rows(source, tmp_path):
    convert(source("mixtral"), tmp_path, tp=2, dtype="bfloat16")
    original = load_file(source("mixtral") / "model.safetensors")
    up, gate = (original[f"model.layers.0.block_sparse_moe.experts.2.{name}.weight"][48:] for name in ("w3", "w1"))
    stored = load_file(tmp_path / "checkpoint" / "rank1.safetensors")
    assert stored["transformer.layers.0.mlp.fc.weight"][2].equal(torch.cat([up, gate]).bfloat16())
    assert stored["transformer.layers.0.mlp.router.weight"].dtype == torch.float32


def test_an_uneven_vocabulary_is_padded_with_zeros(source, tmp_path):
    convert(source("flan-t5"), tmp_path, tp=3, use_parallel_embedding=True)
    stored = load_file(tmp_path / "checkpoint" / "decoder" / "rank2.safetensors")
    for name in ("lm_head.weight", "transformer.vocab_embedding.weight"):
        assert stored[name].shape == (107, 64)
        assert stored[name].any(dim=1).tolist() == [True] * 106 + [False]


def test_a_stack_can_be_rewritten_in_its_own_folder(source, tmp_path):
    conversion = convert(source("t5"), tmp_path, skip_cross_kv=True)
    folder, spec = tmp_path / "checkpoint" / "decoder", replace(conversion.spec.decoder, dtype="bfloat16")
    write_stack(folder, spec, open_stack(folder), json.loads((folder / "config.json").read_text()))
    assert json.loads((folder / "config.json").read_text())["skip_cross_kv"] is True
    assert all(
        t.read().equal(conversion.tensors["decoder"][name].read().bfloat16()) for name, t in open_stack(folder).items()
    )


@pytest.mark.parametrize(
    ("changes", "reason", "named"),
    [
        (
            {"attn_bias": True},
            "INVALID_CHECKPOINT",
            "transformer.layers.0.attention.qkv.bias in rank0.safetensors is missing",
        ),
        ({"intermediate_size": 32}, "INVALID_CHECKPOINT", "has the shape [96, 64], not [32, 64]"),
        ({"architecture": "MambaForCausalLM"}, "UNSUPPORTED_CONFIG", "MambaForCausalLM"),
        ({"residual_multiplier": 0.2}, "UNSUPPORTED_CONFIG", "residual_multiplier=0.2"),
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, "UNSUPPORTED_CONFIG", "W4A16_AWQ"),
        ({"enginehouse": {"spec": {"sinks": True}}}, "UNSUPPORTED_CONFIG", "unknown field `sinks`"),
        ({"enginehouse": {"layers": []}}, "UNSUPPORTED_CONFIG", "unknown field `layers`"),
        ({"enginehouse": {"version": 7}}, "FORMAT_TOO_NEW", "version 7, and this Enginehouse reads up to 1"),
    ],
)
def test_a_checkpoint_that_contradicts_its_config_is_refused(changes, reason, named, source, tmp_path):
    convert(source("llama"), tmp_path)
    (tmp_path / "checkpoint" / "spec.json").unlink()
    edit_json(tmp_path / "checkpoint" / "config.json", **changes)
    with pytest.raises(ServiceError) as caught:
        open_stack(tmp_path / "checkpoint")
    assert caught.value.reason == reason
    assert named in caught.value.message
