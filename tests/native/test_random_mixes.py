"""Random options, adapters, cancels, deadlines and cache pressure: each request gives what it gives alone."""

import random
import time
import types

import pytest
import torch
from msgspec.structs import replace

from model_executors.protocol import Decoding, Request, Rows, TensorFile
from model_formats.adapters.lora import LoraModule, write_lora
from model_formats.adapters.modules import expert_axis, lora_targets
from model_formats.adapters.tables import PromptTable, write_table
from model_formats.checkpoint.spec_file import read_spec
from tests.native.cache_audit import audit
from tests.native.driving import Driver, convert

VOCABULARY = range(4, 320)
HOST = {"kv_host_bytes": 1 << 21}


def random_decoding(rng):
    options = {"max_tokens": rng.randint(1, 36), "priority": rng.choice([0, 0, 0, 1, 2])}
    kind = rng.choice(["greedy", "greedy", "sampled", "beams", "guided"])
    if kind == "sampled":
        options |= {"temperature": 0.9, "seed": rng.getrandbits(64), "n": rng.randint(1, 4)}
        options |= rng.choice([{}, {"top_k": 9}, {"top_p": 0.8, "top_p_decay": 0.9}, {"min_p": 0.1}])
    if kind == "beams":
        options |= {"beam_width": rng.randint(2, 4), "n": rng.randint(1, 2)}
    if kind == "guided":
        return Decoding(regex="[a-z]{3,40}", end_ids=(2,), **options)
    extras = [
        {"end_ids": tuple(rng.sample(VOCABULARY, 8)), "min_tokens": rng.randint(0, 1) * options["max_tokens"] // 2},
        {"logit_bias": ((50, 8.0), (60, 8.0)), "stop_sequences": ((50, 60, 60, 50),)},
        {"logit_bias": ((50, 8.0), (60, 8.0)), "draft_tokens": tuple(rng.choices([50, 60], k=9))},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.2},
        {"no_repeat_ngram_size": 2},
        {"logprobs": 1},
        {"prompt_logprobs": 0},
    ]
    for extra in rng.sample(extras, rng.randint(0, 2)):
        options |= extra
    return Decoding(**options)


def random_requests(rng, has_encoder, count):
    stems = [rng.choices(VOCABULARY, k=40) for _ in range(3)]
    for number in range(count):
        tokens = rng.choice(stems)[: rng.choice([0, 9, 16, 40])] + rng.choices(VOCABULARY, k=rng.randint(1, 9))
        inputs = {"prompt": tokens}
        if has_encoder:
            inputs = {"source": rng.choice([tokens, *stems]), "prompt": [0, *stems[0][: rng.choice([0, 0, 10])]]}
        yield Request(id=number, decoding=random_decoding(rng), **inputs)


def random_loras(spec, folder):
    for rank in (1, 3, 4):
        modules = {
            key: LoraModule(torch.randn(rank, *experts, inputs) / 8, torch.randn(outputs, *experts, rank) / 8)
            for key, (_, outputs, inputs) in lora_targets(spec).items()
            for experts in [expert_axis(spec, key)]
        }
        write_lora(folder / f"lora-{rank}", modules)
        yield TensorFile(f"lora-{rank}", str(folder / f"lora-{rank}"))


def random_tables(spec, folder):
    """Two are a page long, so that only their content tells their cached prefixes apart."""
    for number, count in enumerate((3, 8, 8)):
        write_table(folder / f"table-{number}", PromptTable(torch.randn(count, spec.decoder.hidden_size).numpy()))
        yield Rows(TensorFile(f"table-{number}", str(folder / f"table-{number}")), count)


def with_adapters_and_deadlines(rng, requests, artifact):
    torch.manual_seed(rng.getrandbits(32))
    spec = read_spec(artifact / "checkpoint")
    loras, tables = list(random_loras(spec, artifact)), list(random_tables(spec, artifact))
    for request in requests:
        yield replace(
            request,
            lora=rng.choice([None] * 4 + loras),
            prompt_table=rng.choice([None] * 6 + tables),
            decoding=replace(request.decoding, deadline_seconds=rng.randint(1, 60) if rng.random() < 0.25 else None),
        )


@pytest.mark.parametrize(
    "family, seed, load",
    [
        pytest.param("llama", 0, {}, marks=pytest.mark.slow),
        pytest.param("llama", 1, {"prompt_lookup_tokens": 3, "speculation": "always"}, marks=pytest.mark.slow),
        pytest.param(
            "llama", 2, {"attention_window": 10, "sink_tokens": 2, "kv_cache_tokens": 320}, marks=pytest.mark.slow
        ),
        pytest.param("gemma2", 8, {"kv_cache_tokens": 208} | HOST, marks=pytest.mark.slow),
        pytest.param(
            "gemma2",
            9,
            {"attention_window": 19, "sink_tokens": 9, "prompt_lookup_tokens": 3, "speculation": "always"},
            marks=pytest.mark.slow,
        ),
        pytest.param("bart", 10, {"attention_window": 6}, marks=pytest.mark.slow),
        pytest.param(
            "gpt2",
            14,
            {"chunked_prefill": False, "prefix_reuse": False, "kv_cache_tokens": 208},
            marks=pytest.mark.slow,
        ),
        pytest.param("flan-t5", 4, HOST, marks=pytest.mark.slow),
        pytest.param("bart", 5, {"overlap": False}, marks=pytest.mark.slow),
        pytest.param("llama", 6, {"lora_slots": 2}, marks=pytest.mark.slow),
        pytest.param("granite4", 11, {"kv_cache_tokens": 480} | HOST, marks=pytest.mark.slow),
        pytest.param(
            "qwen3-next",
            12,
            {"kv_cache_tokens": 336, "lora_slots": 2, "prompt_lookup_tokens": 3, "speculation": "always"},
            marks=pytest.mark.slow,
        ),
        pytest.param("flan-t5", 7, {"lora_slots": 2}, marks=pytest.mark.slow),
    ],
)
def test_each_request_gives_what_it_gives_alone(tmp_path, monkeypatch, source, device, family, seed, load):
    rng = random.Random(seed)
    adapters = {"max_lora_rank": 4, "max_virtual_tokens": 8, "lora_targets": ("all",)} if "lora_slots" in load else {}
    # Two of Gemma 2's three layers have a window, so that pages of two sizes share the pool.
    config = {"num_hidden_layers": 3} if family == "gemma2" else {}
    start = convert(source(family, **config), tmp_path, tokens_per_block=8, **adapters)
    requests = list(random_requests(rng, family in ("flan-t5", "bart"), 60))
    if adapters:
        requests = list(with_adapters_and_deadlines(rng, requests, tmp_path))
    # Time stands still in the serial run. In the mixed one a step is a second, on a machine of any speed.
    clock = types.SimpleNamespace(monotonic=lambda: 0, sleep=time.sleep)
    monkeypatch.setattr("model_executors.native.executor.time", clock)
    window = {name: load[name] for name in ("attention_window", "sink_tokens") if name in load}
    plain = {"overlap": False, "cuda_graphs": False, "prefix_reuse": False, "kv_cache_tokens": 16384}
    serial = Driver(start(device=device, **plain, **window)).in_lockstep()
    # One by one takes five times as long as the mix. The cases with adapters, one of each kind of model, pay for that.
    # The others run all requests at once, with room to spare.
    groups = [[request] for request in requests] if adapters else [requests]
    alone = [answer for group in groups for answer in serial.run(*group)]
    assert serial.executor.stats().preemptions == 0
    serial.executor.close()

    tight = {"overlap": True, "kv_cache_tokens": 288, "max_batch_size": 12, "max_num_tokens": 32}
    mixed = Driver(start(device=device, **tight | load)).in_lockstep(late_masks=0.4)
    clock.monotonic = lambda: mixed.executor.stats().steps
    cancelled = set()
    for request in requests:
        mixed.submit(request)
        for _ in range(rng.randint(0, 6)):
            mixed.poll()
            audit(mixed.executor._scheduler)
        if rng.random() < 0.25:
            cancelled.add(victim := rng.randint(max(0, request.id - 9), request.id))
            mixed.executor.cancel(victim, rng.choice([None, 0, 1]))
    mixed.run()
    audit(mixed.executor._scheduler)

    for request, expected in zip(requests, alone, strict=True):
        answer = mixed.answers[request.id]
        assert (answer.failure, expected.failure) == (None, None)
        interruptions = {"cancelled"} if request.id in cancelled else set()
        interruptions |= {"deadline"} if request.decoding.deadline_seconds else set()
        if interruptions and request.decoding.beam_width > 1:
            continue
        assert answer.reasons.keys() == expected.reasons.keys()
        for index, reason in answer.reasons.items():
            if reason in interruptions:
                assert answer.tokens[index][:-3] == expected.tokens[index][: max(0, len(answer.tokens[index]) - 3)]
            else:
                assert (answer.tokens[index], reason) == (expected.tokens[index], expected.reasons[index])
                assert answer.logprobs[index] == pytest.approx(expected.logprobs[index], abs=1e-4)
                assert answer.logprobs["prompt"] == pytest.approx(expected.logprobs["prompt"], abs=1e-4)
    stats = mixed.executor.stats()
    mixed.executor.close()
    assert sorted(mixed.end_order) == list(range(len(requests)))
    assert (stats.free_pages, stats.running, stats.waiting) == (stats.total_pages, 0, 0)
    assert stats.preemptions > 0
    assert bool(stats.restored_pages) == ("kv_host_bytes" in load)
    assert any("deadline" in answer.reasons.values() for answer in mixed.answers.values()) == bool(adapters)
