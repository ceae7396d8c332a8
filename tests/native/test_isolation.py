"""What one request asks for, and what goes wrong with it, costs its batch neither time nor tokens."""

import contextlib
import random
import resource
import tempfile
import time

import pytest
import torch

from model_executors.automaton import START, Automaton
from model_executors.guides.process import GrammarProcess
from model_executors.native.sampling.counts import Counts
from model_executors.protocol import Decoding, Request
from tests.native.driving import Driver, convert


@pytest.fixture(scope="module")
def open_llama(source, tmp_path_factory):
    return convert(source("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def driver(open_llama, device):
    with contextlib.closing(open_llama(device=device, overlap=True, max_batch_size=8, max_num_tokens=256)) as executor:
        yield Driver(executor)


def request(number, prompt=(5, 6, 7), max_tokens=12, **options):
    return Request(id=number, prompt=list(prompt), decoding=Decoding(max_tokens=max_tokens, **options))


def test_the_automaton_finds_what_a_plain_search_finds():
    chance = random.Random(0)
    for _ in range(200):
        patterns = [tuple(chance.choices(range(3), k=chance.randint(1, 6))) for _ in range(chance.randint(1, 8))]
        automaton, state, stream = Automaton(patterns), START, ()
        for item in chance.choices(range(4), [3, 3, 3, 1], k=30):
            state, stream = automaton.step(state, item), (*stream, item)
            endings = [stream[start:] for start in range(len(stream) + 1)]
            assert automaton.matched[state] == max(len(each) for each in endings if not each or each in patterns)
            begun = [each for each in endings if any(pattern[: len(each)] == each for pattern in patterns)]
            assert automaton.depth[state] == len(begun[0])
            assert sorted(automaton.completions(state)) == sorted({p[-1] for p in patterns if p[:-1] == begun[0]})


@pytest.mark.parametrize(
    "options",
    [
        {"stop_sequences": ((5,) * 60_000,)},
        {"stop_sequences": tuple((5,) * 1000 + (token,) for token in range(64)), "beam_width": 4},
        {"bad_sequences": tuple((5, 6 + n // 300, n % 300) for n in range(60_000))},
        {"bad_sequences": tuple((5,) * length + (7,) for length in range(256))},
        {"no_repeat_ngram_size": 128},
        {"draft_tokens": (5,) * 2 + (6,) * 100_000},
    ],
    ids=["long stop", "stops and beams", "many bans", "nested bans", "long n-grams", "long draft"],
)
def test_a_large_option_adds_little_to_a_step(open_llama, device, options):
    """In this thread's CPU time. The two take turns step by step, so that a change in the machine's speed hits both."""
    seconds = {}
    for own in ({"beam_width": options.get("beam_width", 1)}, options):
        driver = Driver(open_llama(device=device, overlap=True, max_batch_size=8, max_num_tokens=256))
        driver.submit(request(1, [5] * 200, 60, logit_bias=((5, 50.0),), **own))
        for _ in range(3):
            driver.poll()
        seconds[driver] = 0.0
    while running := [driver for driver in seconds if not driver.end_order]:
        for driver in running:
            began = time.thread_time()
            driver.poll()
            seconds[driver] += time.thread_time() - began
    assert [len(driver.answers[1].tokens[0]) for driver in seconds] == [60, 60]
    plain, large = seconds.values()
    assert large < 3 * plain + 0.1


def test_a_late_mask_holds_up_only_its_own_request_and_changes_no_token(driver, monkeypatch):
    guided = {"regex": "[a-z]{3,60}", "n": 2, "temperature": 1.0, "seed": 4, "repetition_penalty": 1.5, "logprobs": 0}
    punctual, plain = driver.run(request(1, **guided), request(2))
    with monkeypatch.context() as patch:
        patch.setattr(GrammarProcess, "flush", lambda self: None)
        driver.submit(request(3, **guided), request(4, **guided), request(5))
        while not driver.answers[5].ended:
            driver.poll()
        assert driver.answers[5].tokens == plain.tokens
        assert [len(tokens) for tokens in driver.answers[3].tokens.values()] == [1, 1]
        driver.executor.cancel(4, 0)
        # It takes every row, so the two lose theirs while they wait.
        driver.submit(request(6, n=8, priority=1))
        while not driver.answers[6].ended:
            driver.poll()
    driver.run()
    assert driver.answers[3].tokens == punctual.tokens
    assert driver.answers[3].logprobs[1] == pytest.approx(punctual.logprobs[1], abs=1e-4)
    assert (driver.answers[4].tokens[1], driver.answers[4].reasons[0]) == (punctual.tokens[1], "cancelled")


def test_masks_that_come_at_any_time_change_no_token(driver, monkeypatch):
    def requests(first):
        guided = {"regex": "[a-z]{3,20}", "temperature": 1.0, "frequency_penalty": 0.5, "end_ids": (2,)}
        return [request(first + n, seed=n, n=1 + n % 2, **guided) for n in range(6)]

    punctual, chance, flush = driver.run(*requests(0)), random.Random(0), GrammarProcess.flush
    monkeypatch.setattr(GrammarProcess, "flush", lambda self: chance.random() < 0.1 and flush(self))
    late = driver.run(*requests(10))
    assert [(each.tokens, each.reasons) for each in late] == [(each.tokens, each.reasons) for each in punctual]


def test_a_guide_that_completes_at_the_limit_has_ended(driver):
    done, cut = driver.run(request(1, max_tokens=3, regex="[0-9]{3}"), request(2, max_tokens=2, regex="[0-9]{3}"))
    assert (len(done.tokens[0]), done.reasons[0], len(cut.tokens[0]), cut.reasons[0]) == (3, "end", 2, "length")


@pytest.mark.parametrize(
    "options", [{"context_logits": True}, {"generation_logits": True}, {"generation_logits": True, "beam_width": 2}]
)
def test_a_full_disk_fails_only_the_request_that_writes_logits(driver, options, tmp_path, monkeypatch):
    [expected] = driver.run(request(1))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write, limits = tempfile.NamedTemporaryFile, resource.getrlimit(resource.RLIMIT_FSIZE)

    @contextlib.contextmanager
    def small_file(**arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with write(**arguments) as file:
                yield file
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(tempfile, "NamedTemporaryFile", small_file)
    failed, unharmed = driver.run(request(2, **options), request(3))
    assert (failed.failure.reason, unharmed.tokens) == ("DISK_FULL", expected.tokens)
    assert not list(tmp_path.glob("enginehouse-logits-*"))


def test_no_memory_for_an_option_fails_only_the_requests_that_edit_logits(driver, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Counts, "_make_room", exhausted)
    failed, unharmed = driver.run(request(1, repetition_penalty=1.2), request(2))
    assert (failed.failure.reason, len(unharmed.tokens[0])) == ("OUT_OF_MEMORY", 12)
