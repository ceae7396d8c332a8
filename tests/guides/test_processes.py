"""A grammar is a caller's program: whatever it does to llguidance ends only its own guide."""

import contextlib
import json
import os
import random
import signal
import time

import llguidance
import numpy as np
import pytest
from tokenizers import Tokenizer

from model_executors.guides import pool
from model_executors.guides.messages import NO_GUIDE
from model_executors.guides.pool import Guides
from model_executors.guides.process import GrammarProcess
from model_executors.protocol import Decoding
from model_formats.text.dialects.form import ReplyForm
from model_formats.text.dialects.table import named
from tests.runtime.support import alive
from tests.support import tiny_tokenizers
from tests.support.services import wait_until

VOCAB, END = 320, 2
# Takes minutes to compile.
ENDLESS = json.dumps({"type": "object", "properties": {f"p{number}": {} for number in range(20_000)}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("artifact")
    (folder / "tokenizer").mkdir()
    tiny_tokenizers.write_byte_level(folder / "tokenizer", VOCAB)
    return folder


@pytest.fixture(scope="module")
def guides(folder):
    with contextlib.closing(Guides(folder, VOCAB)) as guides:
        yield guides


@pytest.fixture(scope="module")
def encode(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer" / "tokenizer.json"))
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def start(guides, **guide):
    return guides.open(Decoding(max_tokens=1, end_ids=(END,), **guide))


def run_until(guides, condition):
    wait_until(lambda: guides.exchange(0.01) or condition(), interval=0)


def answered(guides, guide):
    run_until(guides, lambda: guide.ready)
    return guide


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), count=VOCAB, bitorder="little")).tolist()


def follow(guides, guide, tokens):
    for token in tokens:
        assert token in allowed(answered(guides, guide).mask)
        guides.accept(guide, token)
    return answered(guides, guide)


def pid_of(guides, guide):
    run_until(guides, lambda: guide.process._cpu_seconds() or guide.process._child)
    return guide.process._child.pid


def test_masks_are_llguidances_own_however_often_the_process_is_killed(guides, folder):
    pattern, chance = r"([a-z ]{3}[0-9]){9,12}", random.Random(0)
    tokenizer = llguidance.LLTokenizer((folder / "tokenizer" / "tokenizer.json").read_text(), eos_token=END)
    for _ in range(2):
        matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_regex(pattern))
        guide = answered(guides, start(guides, regex=pattern))
        while not matcher.is_stopped():
            assert allowed(guide.mask) == allowed(matcher.compute_bitmask())
            matcher.consume_token(token := chance.choice([each for each in allowed(guide.mask) if each != END]))
            if len(guide.tokens) in (3, 11):
                os.kill(pid_of(guides, guide), signal.SIGKILL)
            follow(guides, guide, [token])
        assert guide.complete
        guides.release(guide)


@pytest.mark.parametrize(
    ("field", "program"),
    [
        (
            "json_schema",
            json.dumps({"$ref": "#/0", **{str(n): {"$ref": f"#/{n + 1}"} for n in range(30_000)}, "30000": {}}),
        ),
        ("regex", "a{4294967295}"),
    ],
    ids=["stack", "lexer"],
)
def test_a_grammar_that_breaks_llguidance_fails_alone(guides, encode, field, program):
    running = follow(guides, start(guides, regex="[0-9]{4}"), encode("12"))
    for guide in [start(guides, **{field: program}) for _ in range(3)]:
        error = answered(guides, guide).error
        assert (error.reason, error.message.startswith(field), len(error.message) < 200) == (
            "INVALID_GUIDE",
            True,
            True,
        )
    assert follow(guides, running, encode("34")).complete


def test_a_slow_grammar_holds_up_no_other_and_stops_when_it_is_released(guides, encode):
    slow = start(guides, json_schema=ENDLESS)
    others = [start(guides, choices=("yes", f"no {number}")) for number in range(20)]
    assert all(follow(guides, guide, encode("yes")).complete for guide in others)
    run_until(guides, lambda: slow.slow and slow.process.working_on == slow.id)
    pid, released = pid_of(guides, slow), time.monotonic()
    guides.release(slow)
    run_until(guides, lambda: not alive(pid))
    assert time.monotonic() - released < pool.MOST_SECONDS / 2
    assert not slow.ready


def test_a_grammar_has_a_time_limit(guides, monkeypatch):
    monkeypatch.setattr(pool, "MOST_SECONDS", 0.2)
    assert "over 0.2 s" in answered(guides, start(guides, json_schema=ENDLESS)).error.message
    run_until(guides, lambda: not guides.unanswered)


def test_a_slow_call_may_end_while_it_is_being_judged(guides, encode, monkeypatch):
    guide = start(guides, regex="[0-9]x")
    seen = iter([guide.id] * 2)
    with monkeypatch.context() as patch:
        patch.setattr(GrammarProcess, "working_on", property(lambda _: next(seen, NO_GUIDE)))
        patch.setattr(GrammarProcess, "stuck_for", lambda _: (1.0, 1.0))
        patch.setattr(GrammarProcess, "answers", lambda _: ())
        guides.exchange()
    assert follow(guides, guide, encode("1x")).complete


@pytest.mark.parametrize(
    ("start_in", "budget", "text"),
    [
        ("reasoning", 0, "</think>1234567890"),
        ("reasoning", 7, "1234567</think>1234567890"),
        ("fresh", 0, "<think></think>1234567890"),
        ("fresh", 2, "<think>12</think>1234567890"),
    ],
)
def test_masks_after_drafts_keep_to_the_budget_for_reasoning(guides, encode, start_in, budget, text):
    reply = ReplyForm(dialect=named("think"), start=start_in, max_reasoning_tokens=budget)
    tokens, masks, aheads = encode(text), [], []
    guide = follow(guides, start(guides, reply=reply), tokens[:1])
    for count, token in enumerate(tokens[1:], 2):
        assert token in allowed(guide.mask)
        guides.accept(guide, token, drafts=tokens[count : count + 4])
        masks.append(answered(guides, guide).mask)
        aheads.append(list(guide.ahead))
    for step, ahead in enumerate(aheads, 1):
        assert ahead == masks[step : step + len(ahead)]
    # In the answer, no draft is given up.
    assert [len(ahead) for ahead in aheads[-8:]] == [4, 4, 4, 4, 3, 2, 1, 0]
    guides.release(guide)


def test_choices_are_literal_and_may_be_many(guides, encode):
    odd = ("a\x7fb", "\0", "a.*", "[", "\\x{41}", "/\n", "²")
    choices = (*(f"label {number}" for number in range(5000)), *odd)
    for choice in ("label 4999", *odd):
        assert follow(guides, start(guides, choices=choices), encode(choice)).complete


def test_more_grammars_and_masks_than_a_process_keeps(guides, encode):
    texts = [f"{first}{number}" for number, first in enumerate("abcdefghij" * 30)]
    started = [guides.open(Decoding(max_tokens=1, regex=text + "x?", end_ids=(n,))) for n, text in enumerate(texts[:4])]
    started += [start(guides, regex=text + "x?") for text in texts[4:]]
    for guide, text in zip(started, texts, strict=True):
        assert allowed(follow(guides, guide, encode(text)).mask) == sorted([*guide.end_ids, *encode("x")])
        guides.release(guide)
