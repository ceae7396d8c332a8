"""What gpt-oss, DeepSeek and Gemma 4 have beyond their entries among the tiny models."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file

from builder_service.convert import plan_conversion
from builder_service.verify.gate import verify
from builder_service.verify.reference import Original
from builder_service.verify.reference_model import load_model
from builder_service.verify.samples import Subject
from model_executors.native.kernels.weight import mxfp4_weight
from model_executors.native.model import load_transformer
from model_executors.native.model.group import Group
from model_executors.native.model.random_weights import RandomWeights
from model_formats.checkpoint.spec_file import read_spec
from model_formats.checkpoint.writer import stack_bytes
from model_formats.spec.feed_forward import Experts
from model_formats.spec.weight_formats import Float, Fp8, Mxfp4
from service_core.options.build import BuildOptions
from tests.convert.helpers import copy_of, edit_json, edit_weights
from tests.hf_modules.shrinking import write_tiny
from tests.model.running import all_logits, build, convert, token_lists
from tests.model.test_families import DEVICES
from tests.support.batches import make_batch
from tests.support.newer_models import SMALL_GEMMA4, in_mxfp4, needs_gemma4
from tests.support.tiny_models import VOCAB_SIZE, reference_model, tiny_model

SEQUENCES = token_lists(170, 5, 40)
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "mscale": 0.9, "mscale_all_dim": 0.7}
VARIANTS = [
    pytest.param("deepseek-v3", {"rope_scaling": YARN, "attention_bias": True}, id="yarn"),
    pytest.param("deepseek-v3", {"rope_interleave": False, "rms_norm_eps": 0.01}, id="halves"),
    pytest.param("deepseek-v3", {"rope_interleave": None, "norm_topk_prob": None}, id="nulls"),
    pytest.param("falcon", {"multi_query": None, "parallel_attn": None}, id="falcon-nulls"),
    pytest.param("deepseek-v2", {"topk_method": "greedy", "q_lora_rank": 24}, id="greedy"),
    pytest.param("nemotron-h", {"moe_latent_size": 40, "time_step_limit": [0.0, 1e308]}, id="latent-experts"),
    pytest.param("gemma4", SMALL_GEMMA4, id="small-gemma4", marks=needs_gemma4),
]


def logits_of(checkpoint, device="cpu", **options):
    return all_logits(load_transformer(checkpoint, torch.device(device), max_positions=512, **options), SEQUENCES)


@torch.inference_mode()
def assert_equal(logits, reference):
    for ours, ids in zip(logits, SEQUENCES, strict=True):
        torch.testing.assert_close(ours, reference(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)


def median_error(logits, exact):
    """Of the positions, relative to the logits' spread. A near tie in a router moves a few of them far."""
    logits, exact = torch.cat(logits), torch.cat(exact)
    return ((logits - exact).std(1) / exact.std(1)).median()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "config"), VARIANTS)
def test_variants_equal_transformers(family, config, device, tmp_path):
    source = tiny_model(family, tmp_path / "source", **config)
    assert_equal(logits_of(convert(source, tmp_path, dtype="float32", tp=2), device), reference_model(source))


@pytest.mark.parametrize("device", DEVICES)
def test_mxfp4_stays_packed_and_equals_what_transformers_expands(device, tmp_path):
    source = in_mxfp4(tiny_model("gpt-oss", tmp_path / "source"))
    checkpoint = convert(source, tmp_path, dtype="float32", tp=2)
    assert read_spec(checkpoint).decoder.weight_formats == {Float(), Mxfp4()}
    assert_equal(logits_of(checkpoint, device), load_model(source, None, torch.float32, False))


def test_mxfp4_is_verified_against_its_source(tmp_path):
    assert_verified(in_mxfp4(tiny_model("gpt-oss", tmp_path / "source")), tmp_path / "artifact")


def assert_verified(source, artifact):
    conversion = plan_conversion(source, BuildOptions(dtype="float32", max_seq_len=256))
    conversion.write(artifact)
    subject = Subject(folder=artifact, backend="native", limits=conversion.limits)
    verification = verify(subject, Original(source, None), None, print)
    assert verification.kind == "compared" and "matches transformers in float32" in verification.reason


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "config"),
    [("gpt-oss", {}), ("deepseek-v3", {}), pytest.param("gemma4", SMALL_GEMMA4, marks=needs_gemma4)],
)
def test_fp8_and_bfloat16_stay_near(family, config, device, tmp_path):
    source = tiny_model(family, tmp_path / "source", **config)
    packed = {Mxfp4()} if family == "gpt-oss" and in_mxfp4(source) else set()
    exact = logits_of(convert(source, tmp_path / "exact", dtype="float32"))
    options = {"quantization": "fp8", "kv_cache_quantization": "fp8", "calibration_prompts": ("Once upon a time.",)}
    checkpoint = build(source, tmp_path / "fp8", "float32" if device == "cpu" else "bfloat16", **options)
    spec = read_spec(checkpoint).decoder
    assert spec.fp8_cache and spec.weight_formats == {Fp8()} | packed
    # Random weights lose far more than trained ones, but a wrong scale gives an error of 1 or more.
    assert 1e-4 < median_error(logits_of(checkpoint, device), exact) < 0.5
    assert median_error(logits_of(convert(source, tmp_path / "half", dtype="bfloat16"), device), exact) < 0.08


class ThreadRank(Group):
    def __init__(self, rank, parts, barrier):
        self.rank, self.size, self._parts, self._barrier = rank, len(parts), parts, barrier

    def sum(self, x):
        self._parts[self.rank] = x
        self._barrier.wait()
        total = sum(self._parts)
        self._barrier.wait()
        return total


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt-oss", {}),
        ("deepseek-v3", {"attention_bias": True}),
        pytest.param("gemma4", SMALL_GEMMA4 | {"enable_moe_block": True}, marks=needs_gemma4),
    ],
)
def test_four_ranks_equal_one(family, config, tmp_path):
    """The cuts through gpt-oss's 96 units fall inside MXFP4's groups."""
    source = tiny_model(family, tmp_path / "source", **config)
    checkpoint = convert(in_mxfp4(source) if family == "gpt-oss" else source, tmp_path, dtype="float32")

    @torch.inference_mode()
    def hidden_states(group):
        model = load_transformer(checkpoint, torch.device("cpu"), max_positions=64, group=group)
        cache = model.reserved_cache(1, 40)
        return model.decode(make_batch(cache, runs=[(1, 0, 40)], ids=SEQUENCES[2:]), cache)

    parts, barrier = [None] * 4, threading.Barrier(4, timeout=60)
    with ThreadPoolExecutor(4) as pool:
        first, *_ = pool.map(hidden_states, [ThreadRank(rank, parts, barrier) for rank in range(4)])
    torch.testing.assert_close(first, hidden_states(Group()), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("deepseek-v2", {"rope_scaling": YARN}),
        pytest.param("gemma4", SMALL_GEMMA4 | {"sliding_window": 200}, marks=needs_gemma4),
    ],
)
def test_a_build_is_verified(family, config, tmp_path):
    assert_verified(tiny_model(family, tmp_path / "source", **config), tmp_path / "artifact")


@needs_gemma4
@torch.inference_mode()
def test_a_prompt_tables_row_has_the_padding_tokens_embeddings_in_the_layers(tmp_path):
    source = tiny_model("gemma4", tmp_path / "source", **SMALL_GEMMA4)
    model = load_transformer(convert(source, tmp_path, dtype="float32"), torch.device("cpu"), max_positions=64)
    rows = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    cache, text = model.reserved_cache(1, 16), reference_model(source).model
    batch = make_batch(cache, runs=[(1, 0, 4)], ids=[[VOCAB_SIZE, VOCAB_SIZE + 1, 7, 8]])
    ids = torch.tensor([[text.padding_idx, text.padding_idx, 7, 8]])
    embeddings = torch.cat([rows[None], text.embed_tokens(ids[:, 2:])], 1)
    expected = text(inputs_embeds=embeddings, per_layer_inputs=text.get_per_layer_inputs(ids, None)).last_hidden_state
    torch.testing.assert_close(model.decode(replace(batch, virtual=rows), cache), expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("shape", "gigabytes"),
    [("gpt-oss-20b", 13.8), ("deepseek-v2-lite", 31.4), ("qwen3-30b-a3b", 61.06), ("gemma-3-27b", 54.02)],
)
def test_a_random_shape_has_the_published_models_size(shape, gigabytes):
    spec = plan_conversion(f"random:{shape}", BuildOptions()).spec.decoder
    assert stack_bytes(spec) / 1e9 == pytest.approx(gigabytes, abs=0.06)


def test_random_mxfp4_weights_have_the_usual_spread():
    spec = plan_conversion("random:gpt-oss-20b", BuildOptions()).spec.decoder
    draw = RandomWeights(spec.map(Experts, lambda block: structs.replace(block, num_experts=1)), torch.device("cpu"))
    pairs, exponents = (draw(f"layers.0.mlp.up_proj.{name}")[0, :16] for name in ("weight", "weight_exponents"))
    matrix = mxfp4_weight(torch.stack([pairs & 15, pairs >> 4], -1).flatten(1), exponents, torch.float32).dequantize()
    assert 0.7 < matrix.std() * spec.hidden_size**0.5 < 1.42


def test_latent_attention_keeps_a_loads_window(tmp_path):
    source = tiny_model("deepseek-v3", tmp_path / "source")
    logits = logits_of(convert(source, tmp_path, dtype="float32"), attention_window=20, sink_tokens=2)[0]
    keys = torch.arange(len(logits))
    distance = keys[:, None] - keys
    mask = torch.where((distance >= 0) & ((distance < 20) | (keys < 2)), 0.0, -torch.inf)
    expected = reference_model(source)(torch.tensor(SEQUENCES[:1]), attention_mask=mask[None, None]).logits[0]
    torch.testing.assert_close(logits, expected.detach(), atol=1e-4, rtol=0)


def test_experts_are_written_one_at_a_time(tmp_path, monkeypatch):
    source, stack = tiny_model("deepseek-v3", tmp_path / "source"), torch.stack
    shapes = []
    monkeypatch.setattr(torch, "stack", lambda parts, *axis: shapes.append(parts[0].shape) or stack(parts, *axis))
    build(source, tmp_path / "artifact", quantization="fp8", calibration_prompts=("Hello",), tp=2)
    assert not {(32, 64), (64, 32)} & set(shapes)


def with_experts_apart(tensors):
    """As quantizers save them. Llama 4's fused tensors have their inputs first."""
    for name in [name for name in tensors if name.endswith(".experts.gate_up_proj")]:
        module = name.removesuffix(".gate_up_proj")
        fused = tensors.pop(name), tensors.pop(f"{module}.down_proj")
        gate_up, down = (each.mT.contiguous() if ".feed_forward." in module else each for each in fused)
        for matrix, stacked in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
            tensors |= {f"{module}.{index}.{matrix}_proj.weight": each.clone() for index, each in enumerate(stacked)}


@needs_gemma4
@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl_moe", "llama4"])
def test_experts_that_transformers_reads_only_fused_may_be_stored_apart(family, tmp_path):
    # Under transformers 4, importing it would skip this whole file.
    from tests.pictures.tiny import write_source

    (write_tiny if family == "llama4" else write_source)(family, fused := tmp_path / "fused")
    edit_weights(apart := copy_of(fused, tmp_path / "apart"), with_experts_apart)
    assert any(name.endswith(".experts.3.up_proj.weight") for name in load_file(apart / "model.safetensors"))
    expected, actual = (convert(each, each / "artifact") / "rank0.safetensors" for each in (fused, apart))
    assert actual.read_bytes() == expected.read_bytes()
    expected, actual = (load_model(each, None, torch.float32, False).state_dict() for each in (fused, apart))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@needs_gemma4
def test_gemma4_as_published(tmp_path):
    source = tiny_model("gemma4", tmp_path / "source", **SMALL_GEMMA4)
    reference, text = reference_model(source), json.loads((source / "config.json").read_text())
    del text["per_layer_config"]
    text |= {"global_head_dim": 32, "num_global_key_value_heads": None, "use_bidirectional_attention": "vision"}
    edit_json(source / "config.json", *text, "per_layer_config", model_type="gemma4", text_config=text)

    def wrap(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        for name in ("language_model.layers.3.self_attn.k_proj", "embed_vision.embedding_projection"):
            tensors[f"model.{name}.weight"] = torch.ones(64, 64)

    edit_weights(source, wrap)
    assert_equal(logits_of(convert(source, tmp_path, dtype="float32")), reference)
    assert_equal(logits_of(tmp_path / "checkpoint"), load_model(source, None, torch.float32, False))
