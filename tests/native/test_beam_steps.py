"""Beams are chosen on the device, so they run in every step of the overlap, on every kind of cache."""

import math

import pytest

from model_executors.protocol import Decoding, Request
from tests.native.cache_audit import audit
from tests.native.driving import Driver, convert
from tests.native.oracle import random_prompts
from tests.support.marks import quick

TOKENS = 21


@pytest.mark.parametrize("family", quick(["llama", "gemma2", "qwen3-next", "flan-t5"], "llama"))
def test_beams_miss_no_step_and_equal_transformers(tmp_path, source, oracle, device, family):
    start = convert(source(family), tmp_path, tokens_per_block=8)
    driver = Driver(start(device=device, overlap=True, kv_cache_tokens=2048))
    prompts, widths = random_prompts([7, 8, 9, 30]), [4, 2, 4, 3]
    requests = [
        Request(
            id=number,
            decoding=Decoding(max_tokens=TOKENS, beam_width=width, n=width),
            **{"source": prompt, "prompt": [0]} if oracle(family).has_encoder else {"prompt": prompt},
        )
        for number, (prompt, width) in enumerate(zip(prompts, widths, strict=True))
    ]
    driver.submit(*requests)
    polls = 0
    while len(driver.end_order) < len(requests):
        driver.poll()
        audit(driver.executor._scheduler)
        polls += 1
        # Each step is launched before the one before it has been read.
        assert all(beam.unread for job in driver.executor._scheduler.running if job.forked for beam in job.sequences)
    # A recurrent state takes one more step for its snapshot of a prompt.
    assert polls == driver.executor.stats().steps + 1 <= TOKENS + 1 + (family == "qwen3-next")
    for number, (prompt, width) in enumerate(zip(prompts, widths, strict=True)):
        theirs = {"num_beams": width, "num_return_sequences": width, "eos_token_id": [10**6]}
        assert list(driver.answers[number].tokens.values()) == oracle(family).generate(prompt, TOKENS, **theirs)[0]


def test_a_cancelled_search_gives_no_vacant_beam(tmp_path, source):
    executor = convert(source("llama"), tmp_path)(device="cpu", overlap=True, kv_cache_tokens=256)
    decoding = Decoding(max_tokens=9, beam_width=4, n=4, beam_widths=(2, 2, 4))
    executor.submit([Request(id=0, prompt=[5, 6, 7], decoding=decoding)])
    assert not executor.poll(0) + executor.poll(0) + executor.poll(0)
    executor.cancel(0)
    outputs = executor.poll(0)
    assert [(len(each.token_ids), math.isfinite(each.details.score)) for each in outputs] == [(2, True)] * 2
