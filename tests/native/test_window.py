import pytest
import torch

from model_executors.protocol import Decoding, Request
from tests.native.driving import Driver, convert
from tests.native.oracle import random_prompts
from tests.support.tiny_models import reference_model

WINDOW, SINKS = 24, 3


def window_mask(length, window, sinks):
    keys = torch.arange(length)
    distance = keys[:, None] - keys
    return torch.where((distance >= 0) & ((distance < window) | (keys < sinks)), 0.0, -torch.inf)[None, None]


def test_a_window_with_sinks_runs_past_the_size_of_the_cache(client, served, oracle):
    model = served("llama", attention_window=WINDOW, sink_tokens=SINKS, kv_cache_tokens=160)
    prompts = random_prompts([200, 5], seed=9)
    # The repeated prompt takes over pages, some of which have left the window.
    prompts.append(prompts[0])
    results = client.generate_many(model, prompts, max_tokens=220, ignore_eos=True, generation_logits=True)
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor([prompt + result.token_ids])
        mask = window_mask(tokens.shape[1], WINDOW, SINKS)
        with torch.no_grad():
            expected = oracle("llama").model(tokens, attention_mask=mask).logits[0, len(prompt) - 1 : -1]
        torch.testing.assert_close(torch.tensor(result.generation_logits), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "family, load",
    [
        ("gemma2", {}),
        ("gemma2", {"attention_window": WINDOW, "sink_tokens": SINKS}),
        ("mistral", {"attention_window": WINDOW, "sink_tokens": SINKS}),
    ],
)
def test_a_models_own_windows_with_sinks_and_reuse_beyond_the_caches_size(source, tmp_path, device, family, load):
    """Both have windows of 8 tokens, Gemma 2 in two layers of the three."""
    folder = source(family, num_hidden_layers=3)
    driver = Driver(convert(folder, tmp_path)(device=device, kv_cache_tokens=96, max_num_tokens=64, **load))
    [prompt] = random_prompts([100])
    decoding = Decoding(max_tokens=30, logprobs=0)
    [first] = driver.run(Request(id=0, prompt=prompt, decoding=decoding))
    prompt = prompt + first.tokens[0] + [9]
    [second] = driver.run(Request(id=1, prompt=prompt, decoding=decoding))
    assert driver.executor.stats().cached_tokens == 128

    tokens, sinks = torch.tensor([prompt + second.tokens[0]]), load.get("sink_tokens", 0)
    own, others = (window_mask(tokens.shape[1], size, sinks) for size in (8, load.get("attention_window", 512)))
    mask = {"sliding_attention": own, "full_attention": others} if family == "gemma2" else own
    with torch.no_grad():
        logprobs = reference_model(folder)(tokens, attention_mask=mask).logits[0].log_softmax(-1)
    expected = logprobs[:-1].gather(1, tokens[0, 1:, None])[:, 0].tolist()
    assert first.logprobs[0] + second.logprobs[0] == pytest.approx(expected[99:129] + expected[130:], abs=1e-4)
