import json
import re

import jsonschema
import pytest
import torch

from tests.native.oracle import random_prompts
from tests.native.test_options import counting_penalty
from tests.support.chi_square import p_value

LENGTH = 12
[PROMPT] = random_prompts([9])


@pytest.mark.parametrize("family", ["llama", "mistral", "t5", "bart"])
def test_greedy_tokens_of_a_mixed_batch(model, family):
    served, prompts = model(family), random_prompts([1, 7, 40])
    results = served.generate_many(prompts, max_tokens=LENGTH)
    assert [result.token_ids for result in results] == [served.oracle.tokens(prompt, LENGTH) for prompt in prompts]
    assert {result.finish_reason for result in results if len(result.token_ids) >= LENGTH - 1} == {"length"}


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_options_mean_what_they_mean_in_transformers(model, family):
    served = model(family)
    prompt = next(each for each in random_prompts([9] * 20) if len(set(served.oracle.tokens(each, LENGTH))) > 8)
    plain = served.oracle.tokens(prompt, LENGTH)
    first, second = plain[2], served.oracle.tokens(prompt, LENGTH, bad_words_ids=[[plain[2]]])[2]
    skipped = 1 if served.oracle.has_encoder else 5
    cases = [
        ({"repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
        ({"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},) * 2,
        ({"logit_bias": {plain[1]: -30.0}}, {"sequence_bias": [[[plain[1]], -30.0]]}),
        ({"bad_sequences": [plain[:2]]}, {"bad_words_ids": [plain[:2]]}),
        ({"end_ids": [plain[8], plain[5]]}, {"eos_token_id": [plain[8], plain[5]]}),
        ({"end_ids": [first, second], "min_tokens": 6}, {"eos_token_id": [first, second], "min_new_tokens": 6}),
        (
            {"presence_penalty": 0.5, "frequency_penalty": -3.0, "prompt_ignore_length": 5},
            {"logits_processor": counting_penalty(0.5, -3.0, skipped)},
        ),
    ]
    results = served.generate_many([{"prompt": prompt, **ours} for ours, _ in cases], max_tokens=LENGTH)
    expected = [served.oracle.tokens(prompt, LENGTH, **theirs) for _, theirs in cases]
    assert [result.token_ids for result in results] == expected
    assert plain not in expected


def test_an_encoder_decoder_takes_a_prefix_and_a_forced_first_token(model):
    served = model("bart")
    prefixed = served.generate(PROMPT, max_tokens=LENGTH, decoder_prefix=[40, 41])
    forced = served.generate(PROMPT, max_tokens=LENGTH, forced_first_id=77)
    assert prefixed.token_ids == served.oracle.tokens(PROMPT, LENGTH, decoder_prefix=[40, 41])
    assert forced.token_ids == served.oracle.tokens(PROMPT, LENGTH, forced_bos_token_id=77)
    assert forced.token_ids[0] == 77


def test_end_tokens_and_stop_sequences_are_left_out(model):
    served = model()
    plain = served.oracle.tokens(PROMPT, LENGTH)
    cases = [
        ({"end_ids": [plain[4]]}, plain[:4], "end"),
        ({"end_ids": [3, plain[4]]}, plain[:4], "end"),
        ({"stop_sequences": [[plain[4]]]}, plain[:4], "stop"),
        ({"stop_sequences": [plain[5:8], [*plain[1:3], 3]]}, plain[:5], "stop"),
        # A match that begins in the prompt is none, and one that the limit cuts short is output.
        ({"stop_sequences": [[PROMPT[-1], plain[0]], [plain[-1], 3]]}, plain, "length"),
    ]
    results = served.generate_many([{"prompt": PROMPT, **case[0]} for case in cases], max_tokens=LENGTH, logprobs=0)
    assert [(result.token_ids, result.finish_reason) for result in results] == [case[1:] for case in cases]
    assert all([entry.token_id for entry in result.logprobs] == result.token_ids for result in results)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(("stopping", "penalty"), [("heuristic", 1.3), ("first", 1.3), ("never", 0.0)])
def test_beams_and_their_scores(model, family, stopping, penalty):
    served = model(family)
    [greedy_beam], _ = served.oracle.generate(PROMPT, 8, num_beams=3)
    end = greedy_beam[3]
    theirs = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": penalty, "eos_token_id": end}
    theirs["early_stopping"] = {"heuristic": False, "first": True, "never": "never"}[stopping]
    tokens, scores = served.oracle.generate(PROMPT, 8, **theirs)
    ours = {"beam_width": 3, "n": 2, "length_penalty": penalty, "early_stopping": stopping, "end_ids": [end]}
    # The other request has another width, so on TensorRT-LLM one of the two waits.
    result, other = served.generate_many([{"prompt": PROMPT, **ours}, PROMPT], max_tokens=8)
    assert [sequence.token_ids for sequence in result.sequences] == tokens
    assert [sequence.score for sequence in result.sequences] == pytest.approx(scores, abs=served.tolerance)
    assert [each.finish_reason for each in result.sequences] == [
        "end" if len(each) < 8 else "length" for each in tokens
    ]
    assert other.token_ids == served.oracle.tokens(PROMPT, 8)


def test_beams_with_bans_and_forced_tokens_as_a_summariser_has_them(model):
    served = model("bart")
    theirs = {"num_beams": 3, "num_return_sequences": 3, "forced_bos_token_id": 77, "min_new_tokens": 4}
    shared = {"no_repeat_ngram_size": 2, "length_penalty": 2.0}
    tokens, scores = served.oracle.generate(PROMPT, 8, early_stopping=True, **theirs, **shared)
    ours = {"beam_width": 3, "n": 3, "forced_first_id": 77, "min_tokens": 4, "early_stopping": "first"}
    result = served.generate(PROMPT, max_tokens=8, **ours, **shared)
    assert [sequence.token_ids for sequence in result.sequences] == tokens
    assert [sequence.score for sequence in result.sequences] == pytest.approx(scores, abs=served.tolerance)


def test_samples_differ_and_a_seed_repeats_them(model):
    served, options = model(), {"max_tokens": 6, "temperature": 1.0, "n": 3, "ignore_eos": True}
    first, again, other = served.generate_many(
        [{"prompt": PROMPT, "seed": seed} for seed in (7, 7, 2**64 - 1)], **options
    )
    tokens = [[tuple(sequence.token_ids) for sequence in result.sequences] for result in (first, again, other)]
    assert tokens[0] == tokens[1]
    assert len({*tokens[0], *tokens[2]}) == 6


def test_temperature_applies_after_the_penalties(model):
    served = model()
    logits = served.oracle.logits(PROMPT)[-1]
    logits[PROMPT] += 4.0
    best = (logits / 2.5).topk(6)
    options = {"temperature": 2.5, "presence_penalty": -4.0, "top_k": 6, "n": 8, "max_tokens": 1, "ignore_eos": True}
    results = served.generate_many([{"prompt": PROMPT, "seed": 100 * seed} for seed in range(30)], **options)
    drawn = torch.tensor([sequence.token_ids[0] for result in results for sequence in result.sequences])
    counts = (drawn[:, None] == best.indices).sum(0)
    assert counts.sum() == 240
    assert p_value(counts, 240 * best.values.double().softmax(0)) > 0.001


@pytest.mark.parametrize(
    "option", [{"top_p": 0.05}, {"min_p": 0.9}, {"top_p": 0.05, "top_p_decay": 0.5, "top_p_min": 0.01}]
)
def test_a_narrow_cut_keeps_only_the_likeliest(model, option):
    served = model()
    ordered = served.oracle.logits(PROMPT)[-1].softmax(0).sort(descending=True)
    kept = (
        ordered.values >= 0.9 * ordered.values[0]
        if "min_p" in option
        else ordered.values.cumsum(0) - ordered.values < 0.05
    )
    result = served.generate(PROMPT, temperature=1.0, n=8, seed=1, max_tokens=1, **option)
    assert {sequence.token_ids[0] for sequence in result.sequences} <= set(ordered.indices[kept].tolist())


def test_guided_output(model):
    served = model()
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    guides = [
        {"json_schema": json.dumps(schema | {"x-guidance": {"whitespace_pattern": " ?"}})},
        {"regex": "[a-c]{3}-[0-9]", "n": 2},
        {"choices": ["yes", "no"], "ignore_eos": True},
        {"regex": "("},
    ]
    requests = [{"prompt": PROMPT, **guide} for guide in guides]
    document, pattern, choice, broken = served.generate_many(
        requests, temperature=1.0, seed=1, max_tokens=40, raise_errors=False
    )
    jsonschema.validate(json.loads(document.text), schema)
    assert all(re.fullmatch("[a-c]{3}-[0-9]", sequence.text) for sequence in pattern.sequences)
    assert (choice.text, choice.finish_reason) in [("yes", "end"), ("no", "end")]
    assert broken.summary.error.reason == "INVALID_GUIDE"
