import torch

from tests.native.oracle import random_prompts

WINDOW, SINKS = 24, 3


def test_a_window_with_sinks_runs_past_the_size_of_the_cache(client, served, oracle):
    model = served("llama", attention_window=WINDOW, sink_tokens=SINKS, kv_cache_tokens=160)
    prompts = random_prompts([200, 5], seed=9)
    # The repeated prompt takes over pages, some of which have left the window.
    prompts.append(prompts[0])
    results = client.generate_many(model, prompts, max_tokens=220, ignore_eos=True, generation_logits=True)
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor([prompt + result.token_ids])
        keys = torch.arange(tokens.shape[1])
        distance = keys[:, None] - keys
        mask = torch.where((distance >= 0) & ((distance < WINDOW) | (keys < SINKS)), 0.0, -torch.inf)
        with torch.no_grad():
            expected = oracle("llama").model(tokens, attention_mask=mask[None, None]).logits[0, len(prompt) - 1 : -1]
        torch.testing.assert_close(torch.tensor(result.generation_logits), expected, atol=1e-4, rtol=0)
