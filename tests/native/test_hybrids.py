"""Models with recurrent state, through the executor."""

import math

import pytest

from builder_service.convert import plan_conversion
from model_executors.protocol import Decoding, Request
from model_formats.spec.tensors import stack_tensors
from service_core.options.build import BuildOptions
from tests.native.cache_audit import audit
from tests.native.driving import Driver, convert
from tests.native.oracle import random_prompts


@pytest.mark.parametrize("family", ["qwen3.5", pytest.param("nemotron-h", marks=pytest.mark.slow)])
def test_a_chat_is_reused_and_drafts_and_beams_give_what_transformers_does(family, source, oracle, device, tmp_path):
    driver = Driver(convert(source(family), tmp_path, tokens_per_block=8)(device=device, overlap=True))
    stats, reference = driver.executor.stats, oracle(family)

    def ask(prompt, max_tokens=10, **options):
        before = stats().cached_tokens
        decoding = Decoding(max_tokens=max_tokens, **options)
        (answer,) = driver.run(Request(id=len(driver.answers), prompt=prompt, decoding=decoding))
        return answer.tokens[0], stats().cached_tokens - before

    def expected(prompt, max_tokens=10, **options):
        return reference.tokens(prompt, max_tokens, eos_token_id=[10**6], **options)

    history, opening, question = random_prompts([40, 3, 9])
    answer = expected(history + opening)
    draft = (*answer[:3], answer[3] ^ 1, *answer[4:])
    assert ask(history + opening, draft_tokens=draft) == (answer, 0)
    assert stats().drafted_tokens > stats().accepted_tokens == 3

    whole, without_reasoning = history + opening + answer + question, history + answer[6:] + question
    assert ask(whole, 3) == (expected(whole, 3), 48)
    assert ask(without_reasoning, 3, beam_width=3) == (expected(without_reasoning, 3, num_beams=3), 24)
    audit(driver.executor._scheduler)
    assert stats().free_pages == stats().total_pages


@pytest.mark.slow
def test_turns_that_lose_their_reasoning_and_a_system_prompt_are_reused(source, oracle, tmp_path):
    """As Qwen's template has it: reasoning stays through a turn's tool calls, and goes at the next question."""
    driver = Driver(convert(source("qwen3.5"), tmp_path)(device="cpu", overlap=True))
    system, think, reasoning, call, *questions = random_prompts([70, 7, 30, 21, 35, 38, 41, 44, 47])

    def recomputed(history, known):
        prompt, before = history + think, driver.executor.stats().cached_tokens
        (answer,) = driver.run(Request(id=len(driver.answers), prompt=prompt, decoding=Decoding(max_tokens=3)))
        assert answer.tokens[0] == oracle("qwen3.5").tokens(prompt, 3, eos_token_id=[10**6])
        return len(known) - (driver.executor.stats().cached_tokens - before)

    first = system + questions[0]
    second = first + call + questions[1]
    recomputed(first, [])
    assert recomputed(first + think + reasoning + call, first) < 32
    assert recomputed(second, first) < 32
    assert recomputed(second + call + questions[2], second) < 32
    assert [recomputed(system + question, system) for question in questions[3:]] == [70, 70 % 16]


def test_the_random_qwen3_5_has_the_published_size():
    spec = plan_conversion("random:qwen3.5-9b", BuildOptions()).spec.decoder
    assert sum(math.prod(info.shape) for info in stack_tensors(spec).values()) == pytest.approx(8.95e9, rel=0.01)
    assert [layer.mixer.name for layer in spec.layers] == (["recurrent"] * 3 + ["attention"]) * 8
