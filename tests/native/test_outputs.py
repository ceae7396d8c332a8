import pytest
import torch

from tests.native.oracle import random_prompts


def assert_entries(entries, logits, tokens, top):
    logprobs = logits.log_softmax(-1)
    assert [entry.token_id for entry in entries] == tokens
    assert [entry.logprob for entry in entries] == pytest.approx(
        logprobs[range(len(tokens)), tokens].tolist(), abs=1e-4
    )
    assert [entry.top_ids for entry in entries] == logprobs.topk(top).indices.tolist()
    found = torch.tensor([entry.top_logprobs for entry in entries])
    torch.testing.assert_close(found, logprobs.topk(top).values, atol=1e-4, rtol=0)


def test_logprobs_and_logits_are_the_models_own(client, served, oracle):
    [prompt] = random_prompts([230], seed=5)
    asked = {"logprobs": 3, "prompt_logprobs": 2, "context_logits": True, "generation_logits": True}
    shaping = {"temperature": 0.5, "repetition_penalty": 1.5, "seed": 1, "ignore_eos": True}
    # The first request leaves the prompt in the cache, which the second must not take instead of scoring it.
    client.generate(served("llama"), prompt, max_tokens=1)
    result = client.generate(served("llama"), prompt, max_tokens=10, **asked, **shaping)

    logits = oracle("llama").logits(prompt, result.token_ids)
    torch.testing.assert_close(torch.tensor(result.context_logits), logits[:230], atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.tensor(result.generation_logits), logits[229:-1], atol=1e-4, rtol=0)
    assert_entries(result.prompt_logprobs, logits[:229], prompt[1:], 2)
    assert_entries(result.logprobs, logits[229:-1], result.token_ids, 3)
    assert result.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in result.logprobs), abs=1e-4)
    assert (result.summary.prompt_tokens, result.summary.output_tokens, result.finish_reason) == (230, 10, "length")
    assert 0 < result.summary.first_token_seconds <= result.summary.total_seconds


def test_a_prefix_is_reused_only_where_it_is_the_same(client, served, oracle):
    common, tail, other_head = random_prompts([48, 10, 16], seed=6)
    first = client.generate(served("llama"), common, max_tokens=20, ignore_eos=True)
    for prompt, cached in [(common + tail, 48), (common + first.token_ids, 64), (other_head + common[16:], 0)]:
        result = client.generate(served("llama"), prompt, max_tokens=6)
        assert (result.summary.cached_tokens, result.token_ids) == (cached, oracle("llama").tokens(prompt, 6))


def test_a_decoders_prefix_is_reused_only_under_the_same_source(client, served, oracle):
    source, prefix = random_prompts([40, 20], seed=7)
    for prompt, cached in [(source, 0), (source, 40), ([*source[:-1], source[-1] ^ 1], 0)]:
        result = client.generate(served("flan-t5"), prompt, max_tokens=6, decoder_prefix=prefix, generation_logits=True)
        expected = oracle("flan-t5").logits(prompt, prefix + result.token_ids)[20:-1]
        torch.testing.assert_close(torch.tensor(result.generation_logits), expected, atol=1e-4, rtol=0)
        assert result.summary.cached_tokens == cached
