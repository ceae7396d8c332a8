import pytest
import torch

import enginehouse
from tests.native.oracle import random_prompts

[PROMPT] = random_prompts([9])


def assert_close(served, found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected, atol=served.tolerance, rtol=served.tolerance)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_logits(model, family):
    served = model(family)
    result = served.generate(PROMPT, max_tokens=6, generation_logits=True, context_logits=True, repetition_penalty=2)
    expected = served.oracle.logits(PROMPT, result.token_ids[:-1])
    assert_close(served, result.generation_logits.copy(), expected[-6:])
    assert_close(served, result.context_logits.copy(), expected[:-5])


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 0},
        {"logprobs": 3},
        {"logprobs": 0, "temperature": 1.0, "top_k": 4, "seed": 1},
        {"logprobs": 0, "temperature": 0.5, "logit_bias": {9: 3.0}, "seed": 1},
        {"logprobs": 0, "beam_width": 2},
    ],
    ids=str,
)
def test_log_probabilities_are_the_models_own(model, options):
    served = model()
    if served.backend == "trtllm" and "beam_width" in options:
        with pytest.raises(enginehouse.Error, match="beam_width with logprobs"):
            served.generate(PROMPT, max_tokens=6, **options)
        return
    result = served.generate(PROMPT, max_tokens=6, ignore_eos=True, **options)
    expected = served.oracle.logits(PROMPT, result.token_ids[:-1])[-6:].log_softmax(1)
    chosen = expected[range(6), result.token_ids]
    assert_close(served, [entry.logprob for entry in result.logprobs], chosen)
    assert_close(served, result.cumulative_logprob, chosen.sum())
    assert [entry.top_ids for entry in result.logprobs] == expected.topk(options["logprobs"]).indices.tolist()


def test_prompt_log_probabilities(model):
    served = model()
    result = served.generate(PROMPT, max_tokens=3, prompt_logprobs=2, n=2, temperature=1.0, seed=1)
    expected = served.oracle.logits(PROMPT)[:-1].log_softmax(1)
    assert_close(served, [entry.logprob for entry in result.prompt_logprobs], expected[range(8), PROMPT[1:]])
    assert [entry.top_ids for entry in result.prompt_logprobs] == expected.topk(2).indices.tolist()


def test_a_stream_gives_each_token_once_and_ends_once(model):
    served = model()
    deltas = list(served.client.stream(served.name, PROMPT, max_tokens=20, temperature=0))
    assert [token for delta in deltas for token in delta.token_ids] == served.oracle.tokens(PROMPT, 20)
    assert [delta.summary is not None for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert (deltas[-1].summary.prompt_tokens, deltas[-1].summary.output_tokens) == (9, 20)
