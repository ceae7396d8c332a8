"""The tuner against a simulated device, whose costs differ from its formula."""

import random

import pytest

from model_executors.native.speculation.tuner import Tuner, Work


def simulate(acceptance, load, steps=2500, pass_cost=0.07, tuner=None):
    """Tokens in the time of one sequence's plain step, and each adapter's last length. 1 is the rate without drafts."""
    rng, tuner = random.Random(0), tuner or Tuner(4, 0.06, 300, 2048)
    tokens = elapsed = 0
    for _ in range(steps):
        lengths = {adapter: tuner.length(adapter, load) for adapter in acceptance}
        plain = not any(lengths.values()) or tuner.wants_plain_step(load)
        drafts, each = 0, load // len(acceptance)
        for adapter, length in () if plain else lengths.items():
            for _ in range(each if length else 0):
                accepted = next((depth for depth in range(length) if rng.random() >= acceptance[adapter]), length)
                tuner.count(adapter, length, accepted)
                drafts, tokens = drafts + length, tokens + accepted
        passes = 0 if plain else max(lengths.values())
        cost = 1 + drafts / (200 + load) + passes * pass_cost
        tuner.end_step(Work(load, load, drafts, passes, not plain), 0.005 * cost * rng.uniform(1, 1.05))
        tokens, elapsed = tokens + load, elapsed + cost
    return tokens / elapsed / load, lengths


@pytest.mark.parametrize("load", [1, 8, 64, 256, 2048])
def test_a_drafter_that_is_always_wrong_costs_next_to_nothing(load):
    assert simulate({"": 0.0}, load)[0] > 0.99


def test_the_length_follows_the_load():
    results = [simulate({"": 0.8}, load, 300) for load in (1, 128, 2048)]
    assert results[0][0] > 2.4 and all(rate >= 1 for rate, _ in results)
    one, many, all_at_once = (lengths[""] for _, lengths in results)
    assert 4 == one > many > all_at_once == 0


def test_each_adapter_has_its_own_length():
    assert simulate({"": 0.9, "fine-tune": 0.0}, 4, 300)[1] == {"": 4, "fine-tune": 0}


def test_drafts_that_take_longer_than_the_formula_says_are_given_up():
    assert simulate({"": 0.8}, 1, pass_cost=1.0)[0] > 0.97


def test_drafts_come_back_when_the_traffic_changes():
    tuner = Tuner(4, 0.06, 300, 2048)
    assert simulate({"": 0.0}, 1, 500, tuner=tuner)[1] == {"": 0}
    assert simulate({"": 0.9}, 1, 2000, tuner=tuner)[1] == {"": 4}


def test_a_long_prompt_with_a_short_answer_is_not_worth_the_drafters_pass():
    tuner = Tuner(4, 0.06, 300, 2048)
    assert tuner.repays_prompt(8000, 100)
    assert not tuner.repays_prompt(8000, 5)
