"""Whole models on the compiled CPU kernels, and their replayed steps."""

import pytest
import torch

from model_executors.native.kernels import kernels_for, uses_llvm
from model_executors.native.kernels import reference as reference_kernels
from model_executors.native.model import load_transformer
from model_executors.native.model.parts import Parts
from model_formats.checkpoint.reader import open_stack
from tests.model.running import all_logits, convert, token_lists
from tests.native.oracle import Oracle
from tests.support.batches import make_batch
from tests.support.marks import quick
from tests.support.tiny_models import ENCODER_DECODERS, reference_model

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not uses_llvm(CPU, 256), reason="needs llvmlite and AVX2")

# Weights of its own, since equal artifacts share their verification.
WIDE = {"hidden_size": 256, "seed": 8151}
# Whether all of a decoder's work is compiled.
FAMILIES = dict.fromkeys(["llama", "flan-t5", "gpt2", "mistral"], True)
FAMILIES |= dict.fromkeys(["qwen3", "gemma2", "mixtral", "granite4", "bart"], False)


@pytest.fixture
def replays(monkeypatch):
    """Has tiny models take the compiled kernels too, on two threads, and lists the replays."""
    from model_executors.native.kernels.llvm.recording import Recording

    monkeypatch.setattr("model_executors.native.kernels._LEAST_COMPILED_WIDTH", 0)
    seen, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: seen.append(self) or replay(self))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield seen
    torch.set_num_threads(threads)


def test_an_older_llvmlite_is_left_alone(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.44.0")
    assert kernels_for(CPU, 256) is reference_kernels


@pytest.mark.parametrize("family", quick(FAMILIES, "llama"))
@torch.inference_mode()
def test_logits_equal_transformers(family, source, tmp_path, replays):
    folder = source(family)
    model = load_transformer(convert(folder, tmp_path, dtype="float32"), CPU, max_positions=512)
    sequences = token_lists(170, 25, 40)
    sources = token_lists(7, 150, 33, seed=1) if family in ENCODER_DECODERS else ()
    reference = reference_model(folder)

    for index, logits in enumerate(all_logits(model, sequences, sources, decoded=20)):
        ids = torch.tensor([sequences[index]])
        expected = reference(torch.tensor([sources[index]]), decoder_input_ids=ids) if sources else reference(ids)
        torch.testing.assert_close(logits, expected.logits[0], atol=1e-4, rtol=0)
    assert bool(replays) == FAMILIES[family]


@torch.inference_mode()
def test_a_replay_follows_new_weights(source, tmp_path, replays):
    checkpoint, parts = convert(source("llama"), tmp_path, dtype="float32"), Parts(CPU)
    model = load_transformer(checkpoint, CPU, max_positions=64, parts={"": parts})
    stored, name = open_stack(checkpoint), "layers.1.mlp.down_proj.weight"
    cache = model.reserved_cache(1, 16)
    batch = make_batch(cache, [(1, 0)], ids=[[9]])
    before = model.decode(batch, cache)
    assert torch.equal(model.decode(batch, cache), before) and len(replays) == 1

    for key in parts.touched_by({name}):
        for write in parts.remake(key, {name}, lambda each: stored[each].read() * (-1 if each == name else 1)):
            write()
    other_cache = model.reserved_cache(1, 16)
    expected = model.decode(batch, other_cache)
    assert not torch.allclose(expected, before)
    assert all(torch.equal(model.decode(batch, cache), expected) for _ in range(2)) and len(replays) == 2


@pytest.mark.slow
def test_it_is_served_with_the_tokens_of_transformers(client, serve):
    served = serve("llama", config=WIDE, load={"device": "cpu"}, verify=True)
    prompts, oracle = token_lists(5, 60), Oracle(reference_model(served.folder))
    for prompt in prompts:
        assert client.generate(served.name, prompt, max_tokens=20).token_ids == oracle.tokens(prompt, 20)


@pytest.mark.slow
def test_int8_dynamic_reports_its_loss_and_serves(client, serve):
    served = serve("llama", config=WIDE, load={"device": "cpu"}, verify=True, quantization="int8-dynamic")
    assert served.artifact.verification.kind == "compared" and 0 < served.artifact.verification.loss < 0.2
    assert len(client.generate(served.name, [5, 6, 7], max_tokens=4, ignore_eos=True).token_ids) == 4
