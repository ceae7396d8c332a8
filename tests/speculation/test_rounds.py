"""Drafts save steps and change no result. A model that drafts for itself must have every draft accepted."""

import itertools
import random
import shutil

import pytest
import torch
from msgspec.structs import replace

from builder_service.calibrate.quantize import quantize
from model_executors.native.runner.cuda_graphs import Graphs
from model_executors.native.runner.warm_up import warm_up
from model_executors.native.speculation.tuner import Tuner
from model_executors.protocol import Decoding, Request
from service_core.options.build import BuildOptions
from tests.convert.helpers import edit_weights
from tests.native.cache_audit import audit
from tests.native.oracle import random_prompts
from tests.native.test_random_mixes import HOST, random_requests, with_adapters_and_deadlines
from tests.speculation.heads import TARGET, Eagle3, with_mtp_layer
from tests.speculation.support import assert_idle, convert, generate
from tests.support.graphs import stand_in_for_graphs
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
def self_drafting(source, tmp_path_factory):
    return convert(source("llama"), source("llama"), tmp_path_factory.mktemp("self_drafting"))


@pytest.mark.parametrize("overlap", [True, False])
def test_a_model_accepts_all_of_its_own_drafts(self_drafting, oracle, device, overlap):
    driver = self_drafting(device=device, overlap=overlap, max_num_tokens=32)
    tokens, drafted, accepted = generate(driver, PROMPTS)
    assert tokens == [oracle("llama").tokens(prompt, 24, eos_token_id=[10**6]) for prompt in PROMPTS]
    assert drafted == accepted > 48
    sampled = {"temperature": 1.0, "top_k": 30, "top_p": 0.9, "seed": 5}
    steps = driver.executor.stats().steps
    tokens, drafted, accepted = generate(driver, PROMPTS[2:], 26, **sampled)
    assert (drafted, accepted, driver.executor.stats().steps - steps) == (20, 20, 6)
    assert generate(self_drafting(device=device, speculation="off"), PROMPTS[2:], 26, **sampled) == (tokens, 0, 0)


@pytest.mark.parametrize("overlap", [True, False])
def test_a_drafter_that_runs_out_of_memory_fails_no_request(self_drafting, oracle, overlap, monkeypatch):
    driver, calls = self_drafting(overlap=overlap, max_num_tokens=32), itertools.count(1)
    drafter = driver.executor._rank.drafter
    forward = drafter._forward

    def scarce(*arguments):
        if next(calls) % 7 == 0:
            raise torch.OutOfMemoryError
        return forward(*arguments)

    monkeypatch.setattr(drafter, "_forward", scarce)
    tokens, drafted, _ = generate(driver, PROMPTS, 40)
    assert tokens == [oracle("llama").tokens(prompt, 40, eos_token_id=[10**6]) for prompt in PROMPTS]
    assert drafted and next(calls) > 14


def test_with_overlap_a_round_is_launched_before_the_last_is_read(self_drafting, device, monkeypatch):
    driver, pending = self_drafting(device=device), []
    launch = driver.executor._runner.launch
    monkeypatch.setattr(
        driver.executor._runner, "launch", lambda step: pending.append(step.chunks[0].pending) or launch(step)
    )
    generate(driver, PROMPTS[1:2], 26)
    assert pending == [False] + [True] * 5


@slow
@pytest.mark.parametrize("overlap", [True, False])
def test_one_tenants_drafts_leave_room_for_anothers_prompt(self_drafting, overlap):
    driver = self_drafting(overlap=overlap, max_batch_size=8, max_num_tokens=24)
    driver.submit(*(Request(id=id, prompt=[9], decoding=Decoding(max_tokens=90), tenant="a") for id in range(6)))
    for _ in range(3):
        driver.poll()
    driver.submit(Request(id=6, prompt=PROMPTS[1], decoding=Decoding(max_tokens=1), tenant="b"))
    for _ in range(4):
        driver.poll()
    assert driver.end_order == [6]
    assert driver.executor.stats().accepted_tokens > 0


@slow
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_rounds_fit_into_graphs(source, tmp_path, monkeypatch, family):
    folder = source(family) if family == "llama" else with_mtp_layer(family, source(family), tmp_path)
    drafter = blurred(folder, tmp_path / "small") if family == "llama" else "mtp"
    start = convert(folder, drafter, tmp_path / "artifact")
    options, load = {"max_tokens": 12, "temperature": 3.0}, {"device": "cpu", "max_batch_size": 3, "max_num_tokens": 64}
    expected = generate(start(**load), PROMPTS, **options)

    stand_in_for_graphs(monkeypatch)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    rank = (driver := start(**load)).executor._rank
    with rank.active():
        rank.drafter.warm_up()
        warm_up(rank.runner, rank.sizes)
    shapes = []
    fitting = Graphs.decoder_shape
    monkeypatch.setattr(Graphs, "decoder_shape", lambda *arguments: shapes.append(fitting(*arguments)) or shapes[-1])
    assert generate(driver, PROMPTS, **options) == expected
    assert shapes and None not in shapes


@pytest.mark.gpu
@pytest.mark.parametrize("load", [{}, {"prompt_lookup_tokens": 4}], ids=str)
def test_no_round_waits_for_the_device(self_drafting, load):
    driver = self_drafting(device="cuda", **load)
    options = {"temperature": 1.0, "top_k": 30, "repetition_penalty": 1.1, "logit_bias": ((50, 9.0), (60, 9.0))}
    expected = generate(driver, PROMPTS, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert generate(driver, PROMPTS, **options)[0] == expected[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")


@slow
def test_a_sequence_takes_up_drafts_when_the_load_falls(source, oracle, tmp_path, device, monkeypatch):
    monkeypatch.setattr(Tuner, "length", lambda tuner, adapter, load: 4 if load == 1 else 0)
    monkeypatch.setattr(Tuner, "wants_plain_step", lambda tuner, load: False)
    driver = convert(source("llama"), source("llama"), tmp_path)(device=device, speculation="auto")
    long, first, second = (
        Request(id=id, prompt=PROMPTS[1], decoding=Decoding(max_tokens=count)) for id, count in enumerate((120, 8, 12))
    )
    driver.submit(long, first)
    drafted = []
    for step in range(60):
        driver.submit(*[second] * (step == 20))
        driver.poll()
        drafted.append(driver.executor.stats().drafted_tokens)
    assert 0 == drafted[8] < drafted[23] == drafted[33] < drafted[-1]
    assert driver.answers[0].tokens[0] == oracle("llama").tokens(PROMPTS[1], 120, eos_token_id=[10**6])
    assert driver.executor.stats().accepted_tokens == drafted[-1]


def test_only_a_few_sequences_try_drafts_until_their_acceptance_is_known(source, tmp_path, device, monkeypatch):
    monkeypatch.setattr(Tuner, "length", lambda tuner, adapter, load: 2)
    driver = convert(source("llama"), source("llama"), tmp_path)(device=device, speculation="auto")
    for first, drafting in ((0, 8), (12, 12)):
        ids = range(first, first + 12)
        driver.submit(*(Request(id=id, prompt=[id + 3] * 4, decoding=Decoding(max_tokens=12)) for id in ids))
        driver.poll()
        assert sum(bool(job.drafting) for job in driver.executor._scheduler.running) == drafting
        while driver.executor.stats().running:
            driver.poll()
    assert not driver.executor._speculator._followers


@slow
def test_a_grammar_takes_the_drafts_that_it_allows(self_drafting, device):
    drafting, plain = self_drafting(device=device).in_lockstep(), self_drafting(device=device, speculation="off")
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
        pytest.param("llama", "model", 0, {"kv_cache_tokens": 144}, marks=slow),
        pytest.param("llama", "eagle3", 1, {"speculation": "auto"} | HOST, marks=slow),
        pytest.param("gemma2", "model", 2, {"kv_cache_tokens": 208, "max_draft_tokens": 8}, marks=slow),
        pytest.param("qwen3.5", "mtp", 3, {"kv_cache_tokens": 336} | HOST, marks=slow),
    ],
)
def test_in_a_crowded_mix_each_request_gives_what_it_gives_without_drafts(
    source, tmp_path, device, untimed, family, drafter, seed, load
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
    mixed, cancelled = start(device=device, **tight | load).in_lockstep(late_masks=0.4), set()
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
    assert bool(stats.restored_pages) == ("kv_host_bytes" in load)
    assert stats.preemptions > 0 and 0 < stats.accepted_tokens < stats.drafted_tokens
    plain.executor.close()
    mixed.executor.close()


def for_drafts(rng, request, guided):
    """Mostly single sequences, and some so hot that any drafter is often right."""
    decoding = replace(request.decoding, deadline_seconds=None, regex=request.decoding.regex if guided else None)
    if rng.random() < 0.6:
        decoding = replace(decoding, beam_width=1, n=1, temperature=5.0, seed=request.id)
    return replace(request, decoding=decoding)


@slow
def test_a_sequence_that_loses_its_drafter_in_the_middle_of_a_replay_goes_on(source, tmp_path, monkeypatch):
    """A recurrent state computes accepted drafts again, and a full step cuts that short of a draw."""
    start = convert(source("qwen3.5"), None, tmp_path)
    driver, options = start(prompt_lookup_tokens=3, overlap=False), {"logit_bias": ((50, 99.0),)}
    drafter, states = driver.executor._rank.drafter, driver.executor._cache.states
    monkeypatch.setattr(states, "chunk_limit", lambda sequence, tokens: 1 if sequence.generated else tokens)
    monkeypatch.setattr(drafter, "reserve", lambda run, count: run.end >= len(run.sequence.tokens))
    driver.submit(Request(id=0, prompt=[50] * 9, decoding=Decoding(max_tokens=8, **options)))
    for _ in range(12):
        driver.poll()
    assert driver.executor.stats().accepted_tokens > 0
    assert driver.answers[0].tokens[0] == [50] * 8


def test_a_draw_that_runs_out_of_memory_among_drafts_fails_only_its_request(self_drafting, monkeypatch):
    monkeypatch.setattr("model_executors.native.sampling.sampler.COPIED_ROWS", 2)
    driver = self_drafting()
    draw = driver.executor._sampler._draw

    def short_of_memory(logits, sequences, rows):
        if sequences[0].guess_of:
            raise torch.OutOfMemoryError
        return draw(logits, sequences, rows)

    monkeypatch.setattr(driver.executor._sampler, "_draw", short_of_memory)
    [answer] = driver.run(Request(id=0, prompt=PROMPTS[1], decoding=Decoding(max_tokens=9, logprobs=0)))
    assert answer.failure.reason == "OUT_OF_MEMORY"
    assert_idle(driver.executor)
