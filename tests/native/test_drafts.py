import pytest

from tests.native.oracle import random_prompts

[PROMPT] = random_prompts([13], seed=8)


def with_stats(client, model, **options):
    """The tokens, and how many steps, drafts and accepted drafts they took."""
    before = client.get_model(model).stats
    tokens = client.generate(model, PROMPT, max_tokens=40, ignore_eos=True, **options).token_ids
    after = client.get_model(model).stats
    return tokens, *(getattr(after, n) - getattr(before, n) for n in ("steps", "drafted_tokens", "accepted_tokens"))


@pytest.mark.parametrize(
    "options", [{}, {"top_p": 0.9, "seed": 3}, {"repetition_penalty": 1.4, "logprobs": 1}], ids=str
)
def test_a_callers_draft_saves_steps_and_changes_nothing(client, served, options):
    model = served("llama")
    plain, *_ = with_stats(client, model, **options)
    assert with_stats(client, model, draft_tokens=plain, **options) == (plain, 1, 39, 39)
    flawed = [*plain[:20], plain[20] ^ 1, *plain[21:30]]
    assert with_stats(client, model, draft_tokens=flawed, **options) == (plain, 20, 30, 20)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 3}], ids=str)
def test_prompt_lookup_saves_steps_and_changes_nothing(client, served, options):
    options = options | {"logit_bias": {50: 9.0, 60: 9.0}}
    plain, *_ = with_stats(client, served("llama"), **options)
    tokens, steps, drafted, accepted = with_stats(
        client, served("llama", prompt_lookup_tokens=4, speculation="always"), **options
    )
    assert tokens == plain
    assert 0 < accepted < drafted
    assert steps == 40 - accepted
