"""Whole models on the Triton kernels, against the same models on the reference."""

import dataclasses

import pytest
import torch

from model_executors.native.model import load_transformer
from tests.model.running import all_logits, build, convert, token_lists
from tests.support.batches import make_batch
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "quantization"), [("llama", "int8"), ("mixtral", "int4")])
def test_weight_only_models_equal_their_reference(family, quantization, tmp_path):
    checkpoint = build(tiny_model(family, tmp_path / "source"), tmp_path, quantization=quantization)
    actual, expected = (
        torch.cat(all_logits(load_transformer(checkpoint, torch.device(device), max_positions=512), token_lists(150)))
        for device in ("cuda", "cpu")
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("weights", "cache"), [("fp8", "fp8"), ("int8-dynamic", None)])
def test_a_model_that_rounds_inputs_loses_no_more_than_its_reference(weights, cache, tmp_path):
    """One different rounding changes all later ones, so the two agree only in how far they stray."""
    source = tiny_model("llama", tmp_path / "source")
    lossy = build(source, tmp_path / "lossy", "bfloat16", quantization=weights, kv_cache_quantization=cache)
    exact, reference, actual = (
        torch.cat(all_logits(load_transformer(folder, torch.device(device), max_positions=512), token_lists(150, 9)))
        for folder, device in [(convert(source, tmp_path, dtype="float32"), "cpu"), (lossy, "cpu"), (lossy, "cuda")]
    )
    assert (actual - exact).norm() < 1.2 * (reference - exact).norm()


@torch.inference_mode()
def test_a_graph_replays_another_step_of_the_same_shape(tmp_path):
    checkpoint = convert(tiny_model("mixtral", tmp_path / "source"), tmp_path, dtype="float32")
    model = load_transformer(checkpoint, torch.device("cuda"), max_positions=512)
    ids, cache = token_lists(64, 64, 64), model.reserved_cache(3, 64)
    captured = make_batch(cache, [(1, 0)], [(2, 0, 20), (3, 0, 5)], ids, padding=1)
    following = make_batch(cache, [(2, 20)], [(3, 5, 8), (1, 1, 23)], ids, padding=1)
    model.decode(captured, cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hidden = model.decode(captured, cache)
    for field in dataclasses.fields(captured):
        if isinstance(tensor := getattr(captured, field.name), torch.Tensor):
            tensor.copy_(getattr(following, field.name))

    graph.replay()

    torch.testing.assert_close(hidden, model.decode(following, cache))
