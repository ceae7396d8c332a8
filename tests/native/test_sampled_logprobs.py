import pytest
import torch

from model_executors.protocol import Decoding, Request
from tests.native.driving import Driver, convert
from tests.native.oracle import random_prompts
from tests.native.test_sampling import exact_distribution

[PROMPT] = random_prompts([8], seed=4)
CASES = [
    {"temperature": 0.7},
    {"temperature": 1.4, "top_k": 6},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 1.0, "min_p": 0.15},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.7, "min_p": 0.1},
    {"temperature": 0.9, "top_p": 0.9, "top_p_decay": 0.5},
    {"temperature": 1.0, "top_k": 9, "logit_bias": ((50, 6.0),), "draft_tokens": (50, 50)},
]


def test_they_are_those_of_transformers_warpers_in_a_mixed_batch(source, oracle, device, tmp_path):
    driver = Driver(convert(source("llama"), tmp_path)(device=device, overlap=True))
    cases = [(options, True) for options in CASES] + [(CASES[4], False), ({}, True), ({}, False)]
    answers = driver.run(
        *(
            Request(
                id=i, prompt=PROMPT, decoding=Decoding(max_tokens=4, logprobs=1, sampled_logprobs=sampled, **options)
            )
            for i, (options, sampled) in enumerate(cases)
        )
    )
    for (options, sampled), answer in zip(cases, answers, strict=True):
        tokens, expected = answer.tokens[0], []
        for step, logits in enumerate(oracle("llama").logits(PROMPT, tokens[:-1])[-4:]):
            for token, bias in options.get("logit_bias", ()):
                logits[token] += bias
            decayed = {"top_p": 0.9 * 0.5**step} if "top_p_decay" in options else {}
            settings = (options | decayed or {"top_k": 1}) if sampled else {}
            expected.append(torch.log(exact_distribution(logits, settings)[tokens[step]]).item())
        assert answer.logprobs[0] == pytest.approx(expected, abs=1e-4), options
    assert answers[4].tokens == answers[len(CASES)].tokens
