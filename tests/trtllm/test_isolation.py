"""A grammar, a long stop sequence or a failed write costs other requests nothing."""

import time

import pytest

from model_formats.text.dialects.form import Function, ReplyForm
from model_formats.text.dialects.table import named
from service_core.errors import ResourceExhausted
from tests.guides.test_processes import ENDLESS
from tests.trtllm.engines import request


@pytest.fixture(scope="module")
def driver(plain):
    with plain.load() as driver:
        yield driver


def test_requests_pass_a_grammar_that_compiles_for_long_or_fails(driver):
    driver.submit(request(1, json_schema=ENDLESS), request(2, regex="("), request(3, regex="[0-9]{2}", n=2))
    while not (driver.answers[2].ended and driver.answers[3].ended):
        driver.poll()
    assert (driver.answers[2].failure.reason, driver.answers[3].reasons) == ("INVALID_GUIDE", {0: "end", 1: "end"})
    driver.executor.cancel(1)
    driver.run()
    assert driver.answers[1].reasons == {0: "cancelled"}


def test_a_long_stop_sequence_is_cheap(driver):
    began = time.thread_time()
    [answer] = driver.run(request(4, logit_bias=((5, 99.0),), stop_sequences=((5,) * 60_000,)))
    assert (answer.tokens[0], answer.reasons[0]) == ([5] * 4, "length")
    assert time.thread_time() - began < 1


def test_logits_that_cannot_be_written_fail_their_own_request(driver, monkeypatch):
    def refuse(rows):
        raise ResourceExhausted("DISK_FULL", "No room.")

    # Not the file itself, which the double also writes.
    monkeypatch.setattr("model_executors.trtllm.results.write_logits", refuse)
    held_back = {"logit_bias": ((5, 99.0),), "stop_sequences": ((5,) * 99,), "generation_logits": True}
    driver.submit(request(5, max_tokens=60, **held_back))
    while not (driver.answers[5].ended or driver.executor._open[5][0].reader.received):
        driver.poll()
    driver.executor.cancel(5)
    [unharmed] = driver.run(request(6))
    assert (driver.answers[5].failure.reason, len(unharmed.tokens[0])) == ("DISK_FULL", 4)


def test_a_required_call_follows_its_grammar(driver):
    form = ReplyForm(dialect=named("mistral"), functions=(Function("f"),), choice="required", parallel=False)
    [answer] = driver.run(request(40, reply=form, max_tokens=50))
    assert (answer.reasons, len(answer.tokens[0]) > 10) == ({0: "end"}, True)
