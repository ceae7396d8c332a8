"""Tenants' shares of a batch, counted in steps."""

import pytest

from model_executors.native.adapters.assignment import Assignment
from model_executors.protocol import Decoding, Request, TensorFile
from tests.native.driving import Driver, convert
from tests.native.oracle import random_prompts

# One is short of rows, and the other of pages.
SHORTAGES = [{"max_batch_size": 4}, {"max_batch_size": 16, "kv_cache_tokens": 192}]


@pytest.fixture(scope="module")
def start(source, tmp_path_factory):
    executor = convert(source("llama"), tmp_path_factory.mktemp("artifact"))
    return lambda **load: Driver(executor(device="cpu", **load))


def request(number, tenant, max_tokens=20, **options):
    [prompt] = random_prompts([40], seed=number)
    return Request(id=number, prompt=prompt, decoding=Decoding(max_tokens=max_tokens, **options), tenant=tenant)


def steps_to_first_token(driver, running, newcomer):
    driver.submit(*running)
    for _ in range(3):
        driver.poll()
    driver.submit(newcomer)
    for steps in range(1, 1000):
        driver.poll()
        if driver.answers[newcomer.id].tokens[0]:
            return steps
    raise AssertionError("it never began")


@pytest.mark.parametrize("load", SHORTAGES)
def test_a_flood_delays_a_newcomer_by_no_step_and_changes_no_answer(start, load):
    flood, newcomer = [request(number, "bees") for number in range(10)], request(99, "ants")
    with_a_free_place = steps_to_first_token(start(**load), flood[:1], newcomer)
    driver = start(**load)
    assert steps_to_first_token(driver, flood, newcomer) == with_a_free_place
    driver.run()
    alone = start().run(*flood, newcomer)
    assert [answer.tokens for answer in driver.answers.values()] == [answer.tokens for answer in alone]


def test_tenants_that_both_wait_take_turns(start):
    driver = start(max_batch_size=1)
    driver.run(*(request(number, "bees" if number < 6 else "ants", max_tokens=2) for number in range(9)))
    assert [number >= 6 for number in driver.end_order[:6]].count(True) == 3


def test_a_higher_priority_gives_way_to_no_tenant(start):
    driver = start(max_batch_size=2)
    urgent = [request(number, "bees", max_tokens=8, priority=1) for number in range(4)]
    steps_to_first_token(driver, urgent, request(9, "ants"))
    assert sorted(driver.end_order) == [0, 1, 2, 3]


def test_a_flood_of_requests_that_each_fill_the_batch_delays_a_newcomer_by_one_of_them(start):
    flood = [request(number, "bees", n=4, temperature=1.0) for number in range(4)]
    assert steps_to_first_token(start(max_batch_size=4), flood, request(9, "ants")) <= 20


@pytest.mark.parametrize("slots", [1, 2])
def test_a_flood_of_adapters_does_not_keep_anothers_from_a_slot(slots):
    filled = []
    assignment = Assignment(slots, lambda slot, file: filled.append(file.digest))
    for digest, tenant in [*((f"bees-{number}", "bees") for number in range(9)), ("own", "ants")]:
        assignment.claim(TensorFile(digest, ""), tenant)
    assignment.pin("bees-0")
    assignment.unpin("bees-0", lambda slot: None)
    assert filled[slots:] == ["own"]
