"""Each deterministic option against transformers, with all of them in one batch."""

import pytest
import torch
from transformers import LogitsProcessorList

from tests.native.oracle import random_prompts
from tests.support.marks import quick

LENGTH = 30


def counting_penalty(presence, frequency, skip):
    def penalise(input_ids, scores):
        counts = torch.bincount(input_ids[0, skip:], minlength=scores.shape[1])
        return scores - presence * (counts > 0) - frequency * counts

    return LogitsProcessorList([penalise])


def cases(plain, prompt_len):
    """(our options, transformers' options), each chosen to change the `plain` output."""
    bias = {plain[1]: -30.0, 7: 1.5}
    bans = [[plain[2]], plain[:2]]
    yield {"repetition_penalty": 0.6}, {"repetition_penalty": 0.6}
    yield {"logit_bias": bias}, {"sequence_bias": [[[token], value] for token, value in bias.items()]}
    yield {"bad_sequences": bans}, {"bad_words_ids": bans}
    yield {"end_ids": [plain[5], plain[9]]}, {"eos_token_id": [plain[5], plain[9]]}
    yield {"end_ids": [plain[2]], "min_tokens": 6}, {"eos_token_id": [plain[2]], "min_new_tokens": 6}
    yield {"presence_penalty": -2.0}, {"logits_processor": counting_penalty(-2.0, 0, 0)}
    yield (
        {"presence_penalty": 0.5, "frequency_penalty": -2.0, "prompt_ignore_length": 9},
        {"logits_processor": counting_penalty(0.5, -2.0, min(9, prompt_len))},
    )
    for size in (1, 2, 3):
        repeating = {"repetition_penalty": 0.3, "no_repeat_ngram_size": size}
        yield repeating, repeating


@pytest.mark.parametrize("family", quick(["llama", "flan-t5", "bart"], "llama"))
def test_options_mean_what_they_mean_in_transformers(client, served, oracle, family):
    reference, requests, expected = oracle(family), [], []
    for prompt in random_prompts([12, 130]):
        plain = reference.tokens(prompt, LENGTH)
        requests.append({"prompt": prompt})
        expected.append(plain)
        for ours, theirs in cases(plain, 1 if reference.has_encoder else len(prompt)):
            requests.append({"prompt": prompt, **ours})
            expected.append(reference.tokens(prompt, LENGTH, **theirs))
    results = client.generate_many(served(family), requests, max_tokens=LENGTH, temperature=0)
    assert [result.token_ids for result in results] == expected
    assert len({tuple(tokens) for tokens in expected}) > 0.7 * len(expected), "the options must have an effect"


def test_a_stop_sequence_is_left_out_and_a_false_start_is_released(client, served, oracle):
    [prompt] = random_prompts([9])
    plain = oracle("llama").tokens(prompt, LENGTH)
    false_start = [*plain[1:3], plain[3] ^ 1]
    options = {"max_tokens": LENGTH, "stop_sequences": [plain[8:11], false_start], "logprobs": 0}
    chunks = list(client.stream(served("llama"), prompt, **options))
    assert [token for chunk in chunks for token in chunk.token_ids] == plain[:8]
    assert [entry.token_id for chunk in chunks for entry in chunk.logprobs] == plain[:8]
    assert client.generate(served("llama"), prompt, **options).finish_reason == "stop"
    cut_short = client.generate(served("llama"), prompt, **options | {"max_tokens": 10})
    assert (cut_short.token_ids, cut_short.finish_reason) == (plain[:10], "length")


def test_a_decoder_prefix_is_forced(client, served, oracle):
    [prompt] = random_prompts([20])
    result = client.generate(served("flan-t5"), prompt, max_tokens=12, decoder_prefix=[40, 41, 42])
    assert result.token_ids == oracle("flan-t5").tokens(prompt, 12, decoder_prefix=[40, 41, 42])


def test_banning_every_token_fails_that_request_alone(client, served, oracle):
    [prompt] = random_prompts([5])
    everything = {"prompt": prompt, "bad_sequences": [[token] for token in range(320)]}
    failed, unharmed = client.generate_many(served("llama"), [everything, prompt], max_tokens=8, raise_errors=False)
    assert failed.summary.error.reason == "NO_TOKEN_ALLOWED"
    assert unharmed.token_ids == oracle("llama").tokens(prompt, 8)
