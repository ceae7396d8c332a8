"""What the family tests leave out: windows with sinks, virtual tokens, and random weights."""

import pytest
import torch

from model_executors.native.model import load_transformer
from tests.model.running import all_logits, convert, token_lists
from tests.support.batches import make_batch
from tests.support.tiny_models import reference_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def llama(source, tmp_path_factory):
    folder = source("llama")
    return convert(folder, tmp_path_factory.mktemp("llama"), dtype="float32"), reference_model(folder)


@pytest.mark.parametrize("sinks", [0, 4])
@torch.inference_mode()
def test_a_window_equals_transformers_with_that_mask(llama, sinks):
    checkpoint, reference = llama
    model = load_transformer(checkpoint, CPU, max_positions=512, attention_window=24, sink_tokens=sinks)
    sequences = token_lists(200, 10)

    for ids, logits in zip(sequences, all_logits(model, sequences, chunk=50), strict=True):
        keys = torch.arange(len(ids))
        distance = keys[:, None] - keys
        mask = torch.where((distance >= 0) & ((distance < 24) | (keys < sinks)), 0.0, -torch.inf)
        expected = reference(torch.tensor([ids]), attention_mask=mask[None, None]).logits[0]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@torch.inference_mode()
def test_virtual_tokens_stand_in_for_embeddings(llama):
    checkpoint, reference = llama
    model = load_transformer(checkpoint, CPU, max_positions=16)
    virtual = torch.randn(2, model.hidden_size, generator=torch.Generator().manual_seed(0))
    cache = model.reserved_cache(1, 4)
    ids = [model.vocab_size + 1, model.vocab_size, 7, model.vocab_size - 1]

    hidden = model.decode(make_batch(cache, runs=[(1, 0, 4)], ids=[ids], virtual=virtual), cache)

    embeddings = torch.cat([virtual.flip(0), reference.get_input_embeddings()(torch.tensor(ids[2:]))])
    expected = reference(inputs_embeds=embeddings[None]).logits[0]
    torch.testing.assert_close(model.logits(hidden), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-neox", "mixtral", "bart"])
@torch.inference_mode()
def test_finishing_only_the_wanted_tokens_changes_none_of_them(family, source, tmp_path):
    model = load_transformer(convert(source(family), tmp_path, dtype="float32"), CPU, max_positions=32)
    ids, wanted, cache = token_lists(20, 9), torch.tensor([3, 19, 28]), model.reserved_cache(2, 32, 4)
    if model.spec.encoder:
        model.encode(make_batch(cache, runs=[(1, 0, 4), (2, 0, 4)], ids=ids), cache)
    whole, few = (
        model.decode(make_batch(cache, runs=[(1, 0, 20), (2, 0, 9)], ids=ids, wanted=each), cache)
        for each in (None, wanted)
    )
    torch.testing.assert_close(few[wanted], whole[wanted])


@pytest.mark.parametrize("shape", ["tiny-llama", "tiny-t5"])
@pytest.mark.parametrize("settings", [{}, {"quantization": "fp8", "kv_cache_quantization": "fp8"}])
def test_random_weights_give_logits_of_a_realistic_size(shape, settings, tmp_path):
    model = load_transformer(convert(f"random:{shape}", tmp_path, **settings), CPU, max_positions=64)
    (logits,) = all_logits(model, token_lists(20), token_lists(9) if model.spec.decoder.cross_attention else ())
    assert 0.2 < logits.std() < 5
