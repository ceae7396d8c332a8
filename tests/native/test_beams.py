import os

import pytest
import torch

from tests.convert.helpers import copy_of, edit_json, edit_weights
from tests.native.oracle import Oracle, random_prompts
from tests.support.marks import quick
from tests.support.tiny_models import reference_model

EARLY_STOPPING = {"heuristic": False, "first": True, "never": "never"}
# The generation config of facebook/bart-large-cnn.
SUMMARISER = {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
SUMMARISER |= {"min_length": 56, "max_length": 142, "forced_bos_token_id": 0, "forced_eos_token_id": 2}
ARTICLE = (
    "The city council voted on Tuesday to rebuild the harbour bridge, which was closed last winter after inspectors "
    "found cracks in two of its piers. Work will begin in March and is expected to take three years. Until then, "
    "ferries will run every ten minutes at peak hours. Shop owners on the north bank say that they have lost a third "
    "of their trade since the closure, and have asked the council for a cut in their rates. The mayor said that the "
    "request would be considered in the next budget, but warned that the new bridge would leave little to spare."
)
large = pytest.mark.skipif(
    "ENGINEHOUSE_TEST_WHOLE_MODELS" not in os.environ, reason="set ENGINEHOUSE_TEST_WHOLE_MODELS=1"
)


def assert_same(result, expected):
    sequences, scores = expected
    assert [sequence.token_ids for sequence in result.sequences] == sequences
    assert [sequence.score for sequence in result.sequences] == pytest.approx(scores, rel=1e-5)


@pytest.mark.parametrize("family", quick(["llama", "flan-t5", "bart"], "llama", "bart"))
def test_beams_rank_and_stop_as_in_transformers(client, served, oracle, family):
    requests, expected = [], []
    settings = [(2, 1.0, "heuristic"), (4, 2.0, "first"), (3, 0.0, "heuristic"), (5, 1.5, "never"), (4, -0.5, "never")]
    for prompt, (width, penalty, stopping) in zip(random_prompts([5, 16, 33, 120, 47]), settings, strict=True):
        # Likely tokens as end tokens, so that beams finish at different lengths.
        ends = oracle(family).generate(prompt, 12, num_beams=2)[0][0][4::4]
        for shared in ({}, {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3}):
            shared["length_penalty"] = penalty
            requests.append(
                {"prompt": prompt, "beam_width": width, "n": 2, "early_stopping": stopping, "end_ids": ends, **shared}
            )
            theirs = {"num_beams": width, "num_return_sequences": 2, "early_stopping": EARLY_STOPPING[stopping]}
            expected.append(oracle(family).generate(prompt, 24, eos_token_id=ends, **theirs, **shared))
    greedy = random_prompts([10] * 12, seed=1)
    results = client.generate_many(served(family), requests + greedy, max_tokens=24)
    for result, each in zip(results, expected, strict=False):
        assert_same(result, each)
    assert [result.token_ids for result in results[-12:]] == [oracle(family).tokens(each, 24) for each in greedy]


def plain_beam_search(oracle, prompt, widths, diversity):
    beams = [(0.0, [])]
    for width in widths:
        candidates = []
        for total, tokens in beams:
            best = oracle.logits(prompt, tokens)[-1].log_softmax(-1).topk(width)
            for rank, (logprob, token) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
                candidates.append((total + logprob - diversity * rank, total + logprob, [*tokens, token]))
        beams = [(total, tokens) for _, total, tokens in sorted(candidates, reverse=True)[:width]]
    return sorted(beams, reverse=True)


@pytest.mark.parametrize("widths, diversity", [([1, 2, 6, 4, 4, 4], 0.0), ([4] * 6, 3.0)])
def test_a_width_for_each_step_and_the_diversity_rate(client, served, oracle, widths, diversity):
    [prompt] = random_prompts([14], seed=2)
    options = {"beam_widths": widths[:4], "beam_diversity_rate": diversity, "n": 4, "ignore_eos": True}
    result = client.generate(served("llama"), prompt, max_tokens=6, **options)
    expected = plain_beam_search(oracle("llama"), prompt, widths, diversity)
    assert expected != plain_beam_search(oracle("llama"), prompt, [4] * 6, 0.0)
    assert [each.token_ids for each in result.sequences] == [tokens for _, tokens in expected]
    assert [each.cumulative_logprob for each in result.sequences] == pytest.approx([t for t, _ in expected], abs=1e-4)


def test_each_beam_carries_its_own_logprobs_and_logits(client, served, oracle):
    [prompt] = random_prompts([20], seed=3)
    options = {"beam_width": 3, "n": 3, "logprobs": 2, "generation_logits": True, "ignore_eos": True}
    for beam in client.generate(served("llama"), prompt, max_tokens=7, **options).sequences:
        logits = oracle("llama").logits(prompt, beam.token_ids)[len(prompt) - 1 : -1]
        torch.testing.assert_close(torch.tensor(beam.generation_logits), logits, atol=1e-4, rtol=0)
        expected = logits.log_softmax(-1)[range(7), beam.token_ids].tolist()
        assert [entry.logprob for entry in beam.logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("end_bias", [-99, 99], ids=["max_length", "min_length"])
def test_a_summarisers_own_generation_config_decides_everything(client, source, tmp_path, end_bias):
    folder, [prompt] = copy_of(source("bart"), tmp_path / "summariser"), random_prompts([90])
    edit_json(folder / "generation_config.json", "_from_model_config", **SUMMARISER)
    edit_weights(folder, lambda tensors: tensors["final_logits_bias"][0, 2].fill_(end_bias))
    client.build(folder, "own-beams", dtype="float32", verify=False).wait()
    client.load("own-beams", device="cpu")
    try:
        result = client.generate("own-beams", prompt)
    finally:
        client.unload("own-beams")
    assert_same(result, Oracle(reference_model(folder)).generate(prompt, None))
    assert len(result.token_ids) == (140 if end_bias < 0 else 55)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "model, text, width",
    [
        ("google-t5/t5-small", "translate English to German: The bridge will be rebuilt next year.", 4),
        ("facebook/bart-base", "The council voted to <mask> the harbour bridge.", None),
        ("openai-community/gpt2", "The council voted on Tuesday to", 3),
        pytest.param("facebook/bart-large-cnn", ARTICLE, None, id="bart-large-cnn", marks=large),
    ],
)
def test_real_models_find_the_same_best_hypothesis(client, model, text, width):
    """Without a width, the model's own generation config decides everything."""
    client.build(model, "beams", dtype="float32", verify=False, max_beam_width=4).wait()
    client.load("beams", device="cpu")
    try:
        max_tokens = None if model.endswith("cnn") else 20
        result = client.generate("beams", text, max_tokens=max_tokens, beam_width=width)
        prompt = client.tokenize("beams", text)
    finally:
        client.unload("beams")
    assert_same(
        result, Oracle(reference_model(model)).generate(prompt, max_tokens, **{"num_beams": width} if width else {})
    )
