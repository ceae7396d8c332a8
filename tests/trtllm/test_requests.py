"""What the library would get wrong if it were handed our requests as they are."""

import pytest

from service_core.errors import ServiceError
from tests.support.services import wait_until
from tests.trtllm.double import double_only
from tests.trtllm.engines import build, held, library, request


@pytest.fixture(scope="module")
def driver(plain):
    with plain.load() as driver:
        yield driver


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"prompt": []}, "INVALID_ARGUMENT", "prompt"),
        ({"prompt": [320]}, "INVALID_ARGUMENT", "prompt"),
        ({"prompt": [-1]}, "INVALID_ARGUMENT", "prompt"),
        ({"prompt": [5] * 64}, "INVALID_ARGUMENT", "prompt comes to 64"),
        ({"max_tokens": 62}, "INVALID_ARGUMENT", "max_tokens is 62, and 61 fit"),
        ({"beam_width": 3}, "INVALID_ARGUMENT", "beam_width"),
        ({"temperature": 1.0, "top_p": 1.5}, "INVALID_ARGUMENT", "did not take"),
        ({"temperature": 1.0, "top_k": 5, "top_p_decay": 0.5}, "UNIMPLEMENTED", "top_p_decay with top_k"),
        ({"temperature": 1.0, "top_p": 0.5, "min_p": 0.1}, "UNIMPLEMENTED", "min_p with top_p"),
        ({"beam_width": 2, "end_ids": (1, 2)}, "UNIMPLEMENTED", "end_ids"),
        ({"beam_width": 2, "stop_sequences": ((1,),)}, "UNIMPLEMENTED", "stop_sequences"),
        ({"beam_width": 2, "regex": "a"}, "UNIMPLEMENTED", "regex"),
        ({"beam_width": 2, "logprobs": 1}, "UNIMPLEMENTED", "logprobs"),
        ({"beam_width": 2, "logprobs": 0}, "UNIMPLEMENTED", "beam_width with logprobs"),
        ({"beam_width": 2, "generation_logits": True}, "UNIMPLEMENTED", "generation_logits"),
        ({"beam_width": 2, "length_penalty": -1.0}, "UNIMPLEMENTED", "length_penalty"),
        ({"beam_width": 2, "early_stopping": "never"}, "UNIMPLEMENTED", "early_stopping=never"),
        ({"beam_width": 2, "repetition_penalty": 1.2}, "UNIMPLEMENTED", "repetition_penalty"),
        ({"beam_width": 2, "logit_bias": ((4, 1.0),)}, "UNIMPLEMENTED", "logit_bias"),
        ({"beam_width": 2, "min_tokens": 1, "end_ids": (2,)}, "UNIMPLEMENTED", "min_tokens=1"),
        ({"forced_first_id": 4, "bad_sequences": ((4,),)}, "UNIMPLEMENTED", "bad_sequences"),
    ],
    ids=str,
)
def test_a_request_that_cannot_run_fails_alone(driver, fields, code, named):
    before, bad, after = driver.run(request(1), request(2, **fields), request(3))
    assert (bad.failure.code, named in bad.failure.message) == (code, True)
    assert len(before.tokens[0]) == 4
    assert before.tokens == after.tokens


@double_only
def test_a_large_top_k_is_not_clipped(source, tmp_path):
    with build(source("llama", vocab_size=1100), tmp_path / "artifact").load() as driver:
        clipped, whole = driver.run(*(request(top_k, temperature=1.0, top_k=top_k) for top_k in (1025, 1100)))
        assert [sent.sampling_config.top_k for sent in library(driver).requests] == [0]
    assert ("top_k above 1024" in clipped.failure.message, whole.failure) == (True, None)


def test_more_sequences_than_the_batch_holds_and_one_cancelled(driver):
    driver.submit(request(1, max_tokens=20, temperature=1.0, n=5))
    driver.executor.cancel(1, 3)
    driver.run()
    assert driver.answers[1].reasons == {0: "length", 1: "length", 2: "length", 3: "cancelled", 4: "length"}
    assert len({tuple(tokens) for tokens in driver.answers[1].tokens.values()}) == 5


def test_min_tokens_without_an_end_token_bans_nothing(driver):
    [answer] = driver.run(request(1, min_tokens=3, logit_bias=((319, 100.0),)))
    assert answer.tokens[0] == [319] * 4


@pytest.mark.parametrize("company", [{}, {"min_tokens": 3}], ids=str)
def test_min_tokens_of_0_and_1_do_not_depend_on_the_batch(driver, company):
    [first] = driver.run(request(1, max_tokens=1))[0].tokens[0]
    for least in (0, 1):
        other = request(1, max_tokens=40, end_ids=(0,), **{"min_tokens": least} | company)
        _, answer = driver.run(other, request(2, max_tokens=1, end_ids=(first,), min_tokens=least))
        assert len(answer.tokens[0]) == least


def test_a_forced_last_token_wins_over_min_tokens(driver):
    [answer] = driver.run(request(1, min_tokens=9, end_ids=(2,), forced_last_id=2))
    assert (len(answer.tokens[0]), answer.reasons[0]) == (3, "length")


@double_only
def test_requests_end_at_once_while_the_library_is_stuck(plain):
    with plain.load() as driver:
        driver.run(request(0))
        with held(driver):
            driver.submit(request(1), request(2, deadline_seconds=0.01), request(3, beam_width=2, n=2))
            assert driver.executor.stats().waiting == 3
            for number in (1, 3, 77):
                driver.executor.cancel(number)
            driver.run()
        assert [driver.answers[number].reasons for number in (1, 2)] == [{0: "cancelled"}, {0: "deadline"}]
        assert driver.answers[3].reasons == {0: "cancelled", 1: "cancelled"}
        # The same id again gets nothing of the cancelled request's.
        assert len(driver.run(request(1))[0].tokens[0]) == 4
        wait_until(lambda: driver.poll() or not driver.executor._runs)


@double_only
def test_a_higher_priority_goes_first(plain):
    with plain.load() as driver:
        driver.run(request(9))
        with held(driver):
            driver.submit(*(request(number, priority=rank) for number, rank in enumerate([-1000, 0, 0, 1000, 5])))
        driver.run()
    assert driver.end_order == [9, 3, 4, 1, 2, 0]


@double_only
def test_an_error_in_a_step_fails_its_requests_and_a_cuda_error_the_executor(plain):
    with plain.load() as driver:
        library(driver).next_error = "Executing TRT engine failed!"
        [failed] = driver.run(request(1, temperature=1.0, n=3))
        assert failed.failure.reason == "ENGINE_ERROR"
        assert failed.failure.message.endswith("engine failed!")
        assert len(driver.run(request(2))[0].tokens[0]) == 4
        library(driver).next_error = "CUDA runtime error in cudaStreamSynchronize"
        with pytest.raises(ServiceError, match="cannot go on"):
            driver.run(request(3))


@double_only
def test_closing_cancels_what_runs(plain):
    with plain.load() as driver:
        driver.submit(request(1, max_tokens=60))
        inside = library(driver)
        # Without a poll, the request stays open on our side however far the library gets.
        wait_until(lambda: inside._steps)
    assert inside._cancelled == {1}
    assert not inside._thread.is_alive()


def test_named_processors_run_and_a_broken_one_fails_alone(plain, monkeypatch):
    def count_up(prompt, generated, logits):
        logits[(generated or prompt)[-1] + 1] += 1000

    def broken(prompt, generated, logits):
        raise KeyError("oops")

    with plain.load() as driver:
        monkeypatch.setattr(driver.executor, "_processors", {"count_up": count_up, "broken": broken})
        counted, failed = driver.run(
            request(1, logits_processors=("count_up",)), request(2, logits_processors=("broken",))
        )
    assert counted.tokens[0] == [8, 9, 10, 11]
    assert failed.failure.reason == "LOGITS_PROCESSOR_FAILED"


def test_beams_that_the_cache_can_never_hold_are_refused(plain):
    with plain.load(kv_cache_tokens=96) as driver:
        driver.run(request(1))
        fits, too_long = driver.run(request(2, max_tokens=8, beam_width=2), request(3, max_tokens=40, beam_width=2))
    assert len(fits.tokens[0]) == 8
    assert "can grow to 128 tokens, but the KV cache holds 96" in too_long.failure.message


@double_only
def test_a_prompt_must_fit_the_cache_whatever_the_window(fused):
    with fused.load(attention_window=8, kv_cache_tokens=32) as driver:
        driver.run(request(1))
        fits, too_long = driver.run(request(2, [5] * 20), request(3, [5] * 40))
    assert len(fits.tokens[0]) == 4
    assert "can grow to 64 tokens, but the KV cache holds 32" in too_long.failure.message


def test_a_source_that_its_cache_can_never_hold_is_refused(source, tmp_path):
    with build(source("t5"), tmp_path / "artifact", max_input_len=100).load(kv_cache_tokens=64) as driver:
        driver.run(request(1, [0], source=[9]))
        fits, too_long = driver.run(request(2, [0], source=[9] * 64), request(3, [0], source=[9] * 65))
    assert len(fits.tokens[0]) == 4
    assert "source has 65 tokens, but their cache holds 64" in too_long.failure.message


@double_only
def test_graphs_are_left_out_where_the_beam_width_can_change(plain):
    with plain.load(cuda_graphs=True) as driver:
        answers = [driver.run(request(1, beam_width=width))[0] for width in (1, 2, 1)]
        assert "max_beam_width" in driver.executor.capabilities.unapplied_options["cuda_graphs"]
    assert [len(answer.tokens[0]) for answer in answers] == [4, 4, 4]


@double_only
def test_a_width_that_an_earlier_error_has_locked_ends_the_executor(plain):
    with plain.load() as driver:
        library(driver).next_error = "Executing TRT engine failed!"
        driver.run(request(1))
        with pytest.raises(ServiceError, match="cannot go on"):
            driver.run(request(2, beam_width=2))


@double_only
def test_beams_that_pass_max_tokens_are_cut_and_lose_their_scores(plain):
    with plain.load() as driver:
        library(driver).beam_overrun = 3
        driver.executor.submit([request(1, beam_width=2, n=2)])
        outputs = wait_until(lambda: driver.executor.poll(0.01))
    assert [(len(each.token_ids), each.finish_reason, each.details.score) for each in outputs] == [
        (4, "length", None)
    ] * 2
