"""Our queue in front of the library's capacity scheduler, and long outputs in pieces."""

import pytest

from tests.native.oracle import Oracle
from tests.support.services import wait_until
from tests.support.tiny_models import reference_model
from tests.trtllm.double import TOLERANCE, double_only
from tests.trtllm.engines import build, edited, held, library, request
from tests.trtllm.test_adapters import lora_file, table_file

PROMPT = [5, 6, 7]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("model_executors.trtllm.pieces.LEAST_PIECE", 4)


@double_only
def test_a_higher_priority_does_not_strand_a_half_read_prompt(fused):
    """Both need two of the three pages, and a step reads one page."""
    with fused.load(kv_cache_tokens=96, max_num_tokens=32) as driver:
        driver.run(request(0))
        inside = library(driver)
        schedule = inside.engine.scheduler.schedule

        def hold_after_this_step(active):
            inside.engine.scheduler.schedule = schedule
            inside.running.clear()
            return schedule(active)

        inside.engine.scheduler.schedule = hold_after_this_step
        driver.submit(request(1, [5] * 50))
        wait_until(lambda: not inside.running.is_set())
        driver.submit(request(2, [6] * 50), request(3, [7] * 50, priority=9))
        inside.running.set()
        driver.run()
    assert driver.end_order == [0, 1, 3, 2]


@double_only
def test_steps_that_schedule_nothing_are_not_counted(plain):
    with plain.load() as driver:
        driver.run(request(1))
        inside = library(driver)
        wait_until(lambda: driver.executor.stats().steps == 4)
        inside.engine.scheduler.schedule = lambda active: {}
        driver.submit(request(2))
        driver.executor.cancel(2)
        wait_until(lambda: inside._steps > 20)
        stats = driver.executor.stats()
    # The library still holds the cancelled request, so it is not idle either.
    assert (stats.steps, stats.running) == (4, 1)


@double_only
def test_requests_that_may_fill_the_context_run_side_by_side(fused, small_pieces):
    with fused.load(kv_cache_tokens=128) as driver:
        [alone] = driver.run(request(9, max_tokens=61))
        with held(driver):
            driver.submit(*(request(number, max_tokens=61) for number in range(4)))
        driver.run()
        assert library(driver).largest_batch == 4
    assert [driver.answers[number].tokens for number in range(4)] == [alone.tokens] * 4
    assert (len(alone.tokens[0]), alone.reasons) == (61, {0: "length"})


@pytest.fixture(scope="module")
def driver(plain):
    with plain.load() as driver:
        yield driver


@pytest.mark.parametrize("logprobs", [0, 2])
def test_pieces_join_into_what_transformers_gives(source, driver, small_pieces, logprobs):
    oracle = Oracle(reference_model(source("llama")))
    [answer] = driver.run(request(1, max_tokens=20, logprobs=logprobs, repetition_penalty=1 + logprobs / 4))
    assert answer.tokens[0] == oracle.tokens(PROMPT, 20, repetition_penalty=1 + logprobs / 4, eos_token_id=None)
    expected = oracle.logits(PROMPT, answer.tokens[0][:-1])[-20:].log_softmax(1)[range(20), answer.tokens[0]]
    assert answer.logprobs[0] == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_no_option_notices_where_a_piece_ends(driver, monkeypatch):
    greedy = driver.run(request(1, max_tokens=12))[0].tokens[0]
    cases = [
        {"stop_sequences": (tuple(greedy[3:5]),)},
        {"bad_sequences": (tuple(greedy[3:5]),)},
        *({"end_ids": (greedy[step],)} for step in (3, 4)),
        *({"end_ids": (greedy[4],), "min_tokens": least} for least in (4, 5, 6)),
        {"end_ids": (2,), "forced_first_id": 9, "forced_last_id": 2},
        {"presence_penalty": 1.0, "frequency_penalty": 0.5, "prompt_ignore_length": 3, "no_repeat_ngram_size": 2},
        {"regex": "a{5}b{5}c{5}"},
        {"temperature": 1.0, "top_p": 0.9, "top_p_decay": 0.5},
    ]

    def answers():
        return [driver.run(request(1, max_tokens=12, **fields))[0] for fields in cases]

    whole = answers()
    monkeypatch.setattr("model_executors.trtllm.pieces.LEAST_PIECE", 4)
    assert answers() == whole
    assert not any(answer.failure for answer in whole)


def test_adapters_follow_their_sequence_into_each_piece(fused, tmp_path, monkeypatch):
    requests = [request(seed, max_tokens=12, lora=lora_file(tmp_path, seed)) for seed in range(2)]
    requests.append(request(2, max_tokens=12, prompt_table=table_file(tmp_path, 0)))
    with fused.load(lora_slots=1, lora_host_bytes=1) as driver:
        whole = driver.run(*requests)
        monkeypatch.setattr("model_executors.trtllm.pieces.LEAST_PIECE", 4)
        assert driver.run(*requests) == whole


@double_only
def test_a_seed_repeats_and_each_piece_draws_other_numbers(driver, small_pieces):
    sampled = {"max_tokens": 16, "temperature": 5.0, "seed": 3, "n": 2}
    [alone] = driver.run(request(1, **sampled))
    seeds = [sent.sampling_config.seed for sent in library(driver).requests[-6:]]
    assert driver.run(request(2, max_tokens=30), request(3, **sampled))[1] == alone
    assert len(set(seeds)) == 6


@double_only
def test_log_probabilities_need_no_max_tokens(source, tmp_path, monkeypatch):
    monkeypatch.setattr("model_executors.trtllm.pieces.LOGITS_BYTES", 4 * 320 * 10)
    with build(source("llama"), tmp_path / "artifact").load() as driver:
        cut, whole = driver.run(
            request(1, max_tokens=30, logprobs=1),
            request(2, max_tokens=30, logprobs=1, temperature=1.0, top_p_decay=0.5),
        )
    assert len(cut.logprobs[0]) == 30
    assert "max_tokens above 10" in whole.failure.message


@double_only
@pytest.mark.parametrize("architecture", ["MambaForCausalLM", "RecurrentGemmaForCausalLM"])
def test_a_recurrent_model_is_served(fused, tmp_path, monkeypatch, architecture):
    with edited(fused, tmp_path / "artifact", {"architecture": architecture}).load(chunked_prefill=True) as driver:
        # Only the executor's handling is at stake, so a transformer's weights answer.
        library(driver).engine._configs[""]["pretrained_config"]["architecture"] = "Qwen3ForCausalLM"
        answers = [driver.run(request(number))[0] for number in range(2)]
        assert "recurrent" in driver.executor.capabilities.unapplied_options["chunked_prefill"]
        assert (driver.executor.stats().total_pages == 0) == (architecture == "MambaForCausalLM")
    assert [len(answer.tokens[0]) for answer in answers] == [4, 4]


@double_only
def test_tenants_take_turns_and_each_has_its_own_salt(fused):
    with fused.load(max_batch_size=1) as driver:
        engine, salts = library(driver).engine, {}
        admit = engine.admit
        engine.admit = lambda sent, active: salts.update({sent.client_id: sent.cache_salt_id}) or admit(sent, active)
        flood = [request(number, tenant="bees") for number in range(4)]
        driver.run(*flood, request(4, tenant="ants"), request(5, tenant="ants", cache_salt="x"), request(6))
    assert driver.end_order == [0, 4, 6, 1, 5, 2, 3]
    assert len({salts[key] for key in range(1, 5)}) == 1 and len(set(salts.values())) == 4 and salts[7] is None


@double_only
def test_a_tenant_pays_nothing_for_requests_that_only_wait(fused):
    with fused.load(max_batch_size=1) as driver:
        idle = [request(number, tenant="ants", priority=-1) for number in range(10, 16)]
        driver.run(*idle, *(request(number, tenant="bees") for number in range(3)), request(3, tenant="ants"))
    assert driver.end_order[:4] == [0, 3, 1, 2]
