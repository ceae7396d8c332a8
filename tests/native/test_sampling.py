import pytest
import torch
import transformers

from tests.native.oracle import random_prompts
from tests.support.chi_square import p_value

[PROMPT] = random_prompts([8], seed=4)
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def exact_distribution(logits, options):
    scores = logits[None].double()
    for name, warper in WARPERS.items():
        if name in options:
            scores = warper(options[name])(None, scores)
    return scores[0].softmax(-1)


def assert_drawn_from(tokens, distribution):
    counts = torch.bincount(torch.as_tensor(tokens), minlength=len(distribution)).double()
    assert counts[distribution == 0].sum() == 0
    expected = distribution * len(tokens)
    common, rare = expected >= 5, (expected < 5) & (expected > 0)
    assert common.sum() >= 3
    pooled = [
        [*each[common].tolist(), *([each[rare].sum().item()] if rare.any() else [])] for each in (counts, expected)
    ]
    assert p_value(*pooled) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 1.4, "top_k": 6},
        {"top_p": 0.6},
        {"min_p": 0.15},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.7, "min_p": 0.1},
    ],
    ids=str,
)
def test_samples_follow_the_exact_distribution(client, served, oracle, options):
    requests = [{"prompt": PROMPT, "seed": seed} for seed in range(50)]
    results = client.generate_many(served("llama"), requests, max_tokens=1, n=40, ignore_eos=True, **options)
    tokens = [sequence.token_ids[0] for result in results for sequence in result.sequences]
    assert_drawn_from(tokens, exact_distribution(oracle("llama").logits(PROMPT)[-1], options))


def test_a_seed_gives_the_same_samples_whatever_shares_the_batch(client, served):
    seeded = {"prompt": PROMPT, "seed": 2**64 - 1, "n": 3, "top_p": 0.9}
    others = [{"prompt": prompt, "top_k": 5} for prompt in random_prompts(range(1, 200, 20))]
    alone = client.generate(served("llama"), max_tokens=20, **seeded)
    among = client.generate_many(served("llama"), [*others, seeded, seeded | {"seed": 1}], max_tokens=20)
    samples = [[sequence.token_ids for sequence in result.sequences] for result in (alone, *among[-2:])]
    assert samples[0] == samples[1] != samples[2]
    assert len({tuple(tokens) for tokens in samples[0]}) == 3


def test_each_of_several_samples_continues_its_own_tokens(client, served, oracle):
    [prompt] = random_prompts([21])
    options = {"n": 4, "temperature": 1.0, "seed": 5, "ignore_eos": True, "generation_logits": True}
    for sample in client.generate(served("llama"), prompt, max_tokens=20, **options).sequences:
        expected = oracle("llama").logits(prompt, sample.token_ids)[len(prompt) - 1 : -1]
        torch.testing.assert_close(torch.tensor(sample.generation_logits), expected, atol=1e-4, rtol=0)


def test_top_p_decays_to_its_minimum_and_resets(client, served, oracle):
    """A decay this steep leaves only the likeliest token, except at the start and after the reset token."""

    def sampled_positions(tokens):
        likeliest = oracle("llama").logits(PROMPT, tokens)[len(PROMPT) - 1 : -1].argmax(-1).tolist()
        return [position for position, token in enumerate(tokens) if token != likeliest[position]]

    def generate(**options):
        options = {"temperature": 50.0, "top_p_decay": 1e-6, "top_p_min": 1e-6, "seed": 1} | options
        return client.generate(served("llama"), PROMPT, max_tokens=12, ignore_eos=True, **options).token_ids

    decayed = generate()
    assert sampled_positions(decayed) == [0]
    assert sampled_positions(generate(top_p_reset_id=decayed[4]))[:2] == [0, decayed.index(decayed[4]) + 1]
    assert len(sampled_positions(generate(top_p_min=0.9))) > 9
