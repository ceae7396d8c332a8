"""Sinks, latent attention and shared keys, where sequences fork and lose their pages."""

import pytest
from msgspec.structs import replace

from model_executors.protocol import Decoding, Request
from tests.native.cache_audit import audit
from tests.native.driving import Driver, convert
from tests.native.oracle import Oracle, random_prompts
from tests.support.newer_models import SMALL_GEMMA4
from tests.support.tiny_models import reference_model

TOKENS = 20


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v3", "gemma4"])
def test_beams_and_samples_equal_transformers_through_preemption(family, source, device, tmp_path):
    folder = source(family, **SMALL_GEMMA4 | {"enable_moe_block": True} if family == "gemma4" else {})
    start, oracle = convert(folder, tmp_path, tokens_per_block=8), Oracle(reference_model(folder))
    driver = Driver(start(device=device, overlap=True, kv_cache_tokens=512, max_batch_size=6, max_num_tokens=16))
    prompts = random_prompts([21, 19, 27, 13])
    beams = Decoding(max_tokens=TOKENS, beam_width=3, n=3)
    samples = Decoding(max_tokens=TOKENS, temperature=1.0, n=3, seed=1, logprobs=0)
    requests = [Request(id=i, prompt=prompt, decoding=(beams, samples)[i % 2]) for i, prompt in enumerate(prompts)]
    driver.submit(*requests[:2])
    while driver.executor.stats().steps < 15:
        driver.poll()
    # These need all rows of the batch.
    driver.run(*(replace(request, decoding=replace(request.decoding, priority=1)) for request in requests[2:]))
    for request, answer in zip(requests, driver.answers.values(), strict=True):
        sequences, prompt = [answer.tokens[index] for index in range(3)], request.prompt
        if request.decoding is beams:
            options = {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": [10**6]}
            assert sequences == oracle.generate(prompt, TOKENS, **options)[0]
            continue
        assert len(set(map(tuple, sequences))) == 3
        for index, tokens in enumerate(sequences):
            expected = oracle.logits(prompt, tokens).log_softmax(-1)[len(prompt) - 1 :][range(TOKENS), tokens]
            assert answer.logprobs[index] == pytest.approx(expected.tolist(), abs=1e-4)
    audit(driver.executor._scheduler)
    stats = driver.executor.stats()
    assert stats.preemptions == 2
    assert stats.free_pages == stats.total_pages
