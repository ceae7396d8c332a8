"""Chunks that are sized by time. On the CPU the clock is simulated, so no test depends on the machine's speed."""

import random
import time
from itertools import pairwise

import pytest
import torch

from benchmarks import simulation
from benchmarks.arrivals import Arrival, mixed_lengths
from benchmarks.simulation import MIXED_OVERHEAD, simulate
from model_executors.native.runner import stopwatch
from model_executors.native.scheduling.pacing import StepTimes, Work, pacer_for
from model_executors.protocol import Decoding, Request
from service_core.options.load import LoadOptions
from tests.native.driving import Driver, convert
from tests.native.oracle import random_prompts


def test_mixed_arrivals_keep_short_gaps_and_early_first_tokens():
    whole, paced = (simulate(mixed_lengths(45), target, MIXED_OVERHEAD).figures() for target in (0, None))
    assert whole["gap_ms_p99"] > 60 > 30 > paced["gap_ms_p99"]
    assert paced["first_token_ms_p99"] < 250
    assert paced["output_tokens_per_second"] > 0.99 * whole["output_tokens_per_second"]


def test_chunks_get_shorter_as_a_long_prompt_goes_on():
    arrivals = [Arrival(0, 100, 900), *(Arrival(0.1 * n, 700 * n, 1) for n in range(1, 6)), Arrival(0.7, 40_000, 1)]
    decoded, *_, long = simulate(arrivals).times
    gaps = [later - earlier for earlier, later in pairwise(decoded) if long[0] < later < long[1]]
    assert len(gaps) > 60 and max(gaps) < 0.031


def test_gaps_stay_short_after_long_prompts_whose_attention_has_a_faster_kernel(monkeypatch):
    def step_seconds(step):
        tokens = sum(len(chunk.tokens) for chunk in step.chunks)
        pairs = sum(len(chunk.tokens) * (chunk.start + len(chunk.tokens) / 2) for chunk in step.chunks)
        return 0.004 + 1e-5 * tokens + (0.9e-9 if tokens > 2048 else 2.5e-9) * pairs

    monkeypatch.setattr(simulation, "step_seconds", step_seconds)
    earlier = [Arrival(10 * number, length, 1) for number, length in enumerate([32_768, 120_000, 120_000])]
    later = [Arrival(40, 100, 900), *(Arrival(40 + 0.2 * number, 6000, 1) for number in range(1, 16))]
    decoded = simulate(earlier + later).times[len(earlier)]
    assert max(after - before for before, after in pairwise(decoded) if before > 41) < 0.03


@pytest.mark.parametrize("count, input_len, output_len", [(256, 128, 16), (64, 2048, 32), (12, 20_000, 64)])
def test_a_saturated_model_takes_full_steps(count, input_len, output_len):
    arrivals = [Arrival(0.0003 * number, input_len, output_len) for number in range(count)]
    assert simulate(arrivals).steps == simulate(arrivals, 0).steps


def test_requests_that_replace_each_other_lose_no_throughput():
    arrivals = [Arrival(0, 2048, 16 + number * 7 % 48) for number in range(64)]
    whole, paced = (simulate(arrivals, target, at_once=16).figures() for target in (0, None))
    assert paced["output_tokens_per_second"] > 0.98 * whole["output_tokens_per_second"]


def test_a_burst_beside_one_decode_takes_full_steps():
    earlier = [Arrival(number, length, 1) for number, length in enumerate([128, 2048, 500, 4000])]
    arrivals = [*earlier, Arrival(9, 20, 30), *[Arrival(9.05, 1000, 2)] * 12]
    assert simulate(arrivals).times == simulate(arrivals, 0).times


@pytest.mark.parametrize("overhead", [0.02, 0.06], ids=["near-the-target", "beyond-it"])
def test_a_slow_models_long_prompt_is_not_cut_up_after_prompts_of_one_length(overhead):
    arrivals = [*(Arrival(number, 250, 1) for number in range(12)), Arrival(20, 20, 400), Arrival(20.1, 16_000, 1)]
    whole, paced = (simulate(arrivals, target, overhead).times[-1] for target in (0, None))
    assert paced[1] - paced[0] < 1.05 * (whole[1] - whole[0])


def test_experts_are_paced_only_on_request():
    assert pacer_for(LoadOptions(), on_gpu=True)
    assert not pacer_for(LoadOptions(), on_gpu=True, experts=True)
    assert pacer_for(LoadOptions(target_gap_seconds=0.05), on_gpu=True, experts=True)


def test_step_times_follow_a_change_and_shrug_off_stalls():
    rng, times = random.Random(0), StepTimes()
    for per_token in (1e-5, 3e-5):
        for number in range(300):
            tokens = rng.randrange(200, 2000)
            work = Work(tokens, tokens * rng.randrange(8000), rng.randrange(9000))
            seconds = 0.003 + per_token * work.tokens + 2e-9 * work.pairs + 4e-7 * work.blocks
            times.add(work, seconds * rng.uniform(0.95, 1.05) + (number % 50 == 0))
        expected = 0.003 + per_token * 1000 + 0.004 + 0.002
        assert sum(map(float.__mul__, times.costs, (1000, 2e6, 5000, 1))) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("overlap", [True, False])
def test_the_executor_times_its_steps(source, oracle, tmp_path, monkeypatch, overlap):
    """Here a token takes a millisecond, and the clock moves while a step is launched."""
    executor = convert(source("llama"), tmp_path)(device="cpu", overlap=overlap, target_gap_seconds=0.025)
    driver, lengths, launch = Driver(executor), [], executor._runner.launch

    def count(step):
        lengths.append(len(step.decodes) + sum(len(chunk.tokens) for chunk in step.chunks))
        return launch(step)

    monkeypatch.setattr(executor._runner, "launch", count)
    executor._pacer.clock = lambda: sum(lengths) / 1000
    monkeypatch.setattr(stopwatch, "perf_counter", executor._pacer.clock)
    driver.submit(Request(id=0, prompt=[9], decoding=Decoding(max_tokens=40)))
    *short, long = random_prompts([12, 30, 18, 44, 25, 100])
    for number, prompt in enumerate(short, 1):
        driver.submit(Request(id=number, prompt=prompt, decoding=Decoding(max_tokens=1)))
        for _ in range(3):
            driver.poll()
    first = len(lengths)
    (answer,) = driver.run(Request(id=9, prompt=long, decoding=Decoding(max_tokens=3)))
    assert lengths[first : first + 5] == [24, 24, 24, 24, 9]
    assert answer.tokens[0] == oracle("llama").tokens(long, 3, eos_token_id=[10**6])


@pytest.mark.gpu
def test_a_step_that_is_read_late_lends_no_time_to_the_next():
    """The host reads a short step only after a slow launch, by when the device has nearly done the long one."""
    watches = []
    torch.cuda._sleep(1)
    for cycles in (10**7, 10**8):
        watches.append(watch := stopwatch.Stopwatch(torch.device("cuda")))
        torch.cuda._sleep(cycles)
        watch.stop()
    time.sleep(0.2)
    short, long = (watch.seconds() for watch in watches)
    # At any clock between 0.5 and 4 GHz.
    assert 0.025 < long < 5 and long > 2 * short > 0
