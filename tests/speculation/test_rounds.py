"""Drafts save steps and change no result. A model that drafts for itself must have every draft accepted."""

import random
import shutil

import pytest
import torch
from msgspec.structs import replace

from builder_service.calibrate.quantize import quantize
from service_core.options.build import BuildOptions
from tests.convert.helpers import edit_weights
from tests.native.cache_audit import audit
from tests.native.oracle import random_prompts
from tests.native.test_random_mixes import random_requests, with_adapters_and_deadlines
from tests.speculation.heads import TARGET, Eagle3, with_mtp_layer
from tests.speculation.support import assert_idle, convert, generate
from tests.support.tiny_models import reference_model

slow = pytest.mark.slow
PROMPTS = random_prompts([1, 13, 40], seed=8)


def blurred(source, folder):
    """A small model that agrees with `source` part of the time."""

    def blur(tensors):
        generator = torch.Generator().manual_seed(0)
        for tensor in tensors.values():
            tensor *= 1 + 0.05 * torch.randn(tensor.shape, generator=generator)

    edit_weights(shutil.copytree(source, folder), blur)
    return folder


@pytest.fixture(scope="module")
def twins(source, tmp_path_factory):
    return convert(source("llama"), source("llama"), tmp_path_factory.mktemp("twins"))


@pytest.mark.parametrize("overlap", [True, False])
def test_every_draft_of_a_twin_is_accepted(twins, oracle, device, overlap):
    driver = twins(device=device, overlap=overlap, max_num_tokens=32)
    tokens, drafted, accepted = generate(driver, PROMPTS)
    assert tokens == [oracle("llama").tokens(prompt, 24, eos_token_id=[10**6]) for prompt in PROMPTS]
    assert drafted == accepted > 48
    sampled = {"temperature": 1.0, "top_k": 30, "top_p": 0.9, "seed": 5}
    steps = driver.executor.stats().steps
    tokens, drafted, accepted = generate(driver, PROMPTS[2:], 26, **sampled)
    assert (drafted, accepted, driver.executor.stats().steps - steps) == (20, 20, 6)
    assert generate(twins(device=device, speculation="off"), PROMPTS[2:], 26, **sampled) == (tokens, 0, 0)


def test_with_overlap_a_round_is_launched_before_the_last_is_read(twins, device, monkeypatch):
    driver, pending = twins(device=device), []
    launch = driver.executor._runner.launch
    monkeypatch.setattr(
        driver.executor._runner, "launch", lambda step: pending.append(step.chunks[0].pending) or launch(step)
    )
    generate(driver, PROMPTS[1:2], 26)
    assert pending == [False] + [True] * 5


@slow
def test_a_grammar_takes_the_drafts_that_it_allows(twins, device, monkeypatch):
    monkeypatch.setattr("model_executors.native.sampling.guidance._PATIENCE_SECONDS", 10)
    drafting, plain = twins(device=device), twins(device=device, speculation="off")
    for regex in (r"[^a-m]{30,40}", r"[\x00-\x7f]{7}"):
        options = {"regex": regex, "end_ids": (2,), "temperature": 1.0, "seed": 2}
        tokens, _, accepted = generate(drafting, PROMPTS, **options)
        assert tokens == generate(plain, PROMPTS, **options)[0]
        assert accepted > 0
    drafting.executor.close()
    plain.executor.close()


@slow
def test_a_quantized_model_gives_its_own_tokens(source, tmp_path, device):
    start = convert(source("llama"), source("llama"), tmp_path)
    quantize(tmp_path / "checkpoint", BuildOptions(quantization="int8"), None, lambda *_: None)
    tokens, drafted, accepted = generate(start(device=device), PROMPTS)
    assert tokens == generate(start(device=device, speculation="off"), PROMPTS)[0]
    assert 0 < accepted < drafted


@pytest.mark.parametrize(
    "family, drafter, seed, load",
    [
        pytest.param("llama", "model", 0, {}, marks=slow),
        pytest.param("llama", "eagle3", 1, {"speculation": "auto"}, marks=slow),
        pytest.param("gemma2", "model", 2, {"kv_cache_tokens": 208, "max_draft_tokens": 8}, marks=slow),
        pytest.param("qwen3.5", "mtp", 3, {"kv_cache_tokens": 336}, marks=slow),
    ],
)
def test_in_a_crowded_mix_each_request_gives_what_it_gives_without_drafts(
    source, tmp_path, device, family, drafter, seed, load
):
    rng, folder = random.Random(seed), source(family, **(TARGET if drafter == "eagle3" else {}))
    if drafter == "mtp":
        folder = with_mtp_layer(family, folder, tmp_path)
    elif drafter == "model":
        drafter = blurred(folder, tmp_path / "small")
    else:
        drafter = Eagle3(reference_model(folder)).save(tmp_path / "head")
    start = convert(folder, drafter, tmp_path / "artifact", max_lora_rank=4, max_virtual_tokens=8)
    requests = with_adapters_and_deadlines(rng, random_requests(rng, False, 22), tmp_path / "artifact")
    requests = [for_drafts(rng, request, guided=seed == 0) for request in requests]
    plain = start(device=device, speculation="off", overlap=False, prefix_reuse=False, kv_cache_tokens=4096)
    expected = plain.run(*requests)

    tight = {"kv_cache_tokens": 240, "max_batch_size": 8, "max_num_tokens": 40, "lora_slots": 2}
    mixed, cancelled = start(device=device, **tight | load), set()
    for request in requests:
        mixed.submit(request)
        for _ in range(rng.randint(0, 4)):
            mixed.poll()
            audit(mixed.executor._scheduler)
        if rng.random() < 0.15:
            cancelled.add(victim := rng.randint(max(0, request.id - 4), request.id))
            mixed.executor.cancel(victim)
    mixed.run()
    assert_idle(mixed.executor)
    for request, alone in zip(requests, expected, strict=True):
        answer = mixed.answers[request.id]
        assert answer.failure is None
        if request.id not in cancelled:
            assert (answer.tokens, answer.reasons) == (alone.tokens, alone.reasons)
            for index, logprobs in alone.logprobs.items():
                assert answer.logprobs[index] == pytest.approx(logprobs, abs=1e-4)
    stats = mixed.executor.stats()
    assert stats.preemptions > 0 and 0 < stats.accepted_tokens < stats.drafted_tokens
    plain.executor.close()
    mixed.executor.close()


def for_drafts(rng, request, guided):
    """Mostly single sequences, and some so hot that any drafter is often right."""
    decoding = replace(request.decoding, deadline_seconds=None, regex=request.decoding.regex if guided else None)
    if rng.random() < 0.6:
        decoding = replace(decoding, beam_width=1, n=1, temperature=5.0, seed=request.id)
    return replace(request, decoding=decoding)
