"""Files written by the real libraries give those libraries' results, through the services."""

import json

import numpy as np
import pytest

from tests.formats.nemo_writer import SAMPLES

TOLERANCE = 1e-4


def expected(name):
    return json.loads((SAMPLES / name).read_text(encoding="utf-8"))["cases"]


@pytest.fixture
def served(client):
    def served(path, **options):
        artifact = client.build(SAMPLES / path, "sample", dtype="float32", **options).wait()
        assert artifact.verification.kind == "smoke"
        return client.load("sample").name

    yield served
    client.unload("sample", adapters="drop")


def check_decoder(client, model, cases, **adapters):
    for case in cases:
        assert client.tokenize(model, case["prompt"]) == case["input_ids"]
        result = client.generate(model, case["prompt"], max_tokens=40, context_logits=True, **adapters)
        assert (result.text, [*result.token_ids, 2]) == (case["greedy_text"], case["greedy_ids"])
        if "logits" in case:
            logits = result.context_logits[-len(case["logits"]) :]
            np.testing.assert_allclose(logits, case["logits"], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("path", ["llama/zarr.nemo", "llama/nemo2", "mixtral/torch_dist.nemo"])
def test_nemo_models(path, client, served):
    check_decoder(client, served(path, upload=True), expected(f"{path.partition('/')[0]}/expected.json"))


def test_nemo_model_with_its_lora_and_prompt_table(client, served):
    model = served("llama/torch_dist.nemo", max_lora_rank=8, max_virtual_tokens=6, tp=2, upload=True)
    client.put_lora(model, "short", SAMPLES / "llama" / "lora_all.nemo")
    client.put_prompt_table(model, "tuned", SAMPLES / "llama" / "ptuning.nemo")
    check_decoder(client, model, expected("llama/expected.json"))
    check_decoder(client, model, expected("llama/lora_all.expected.json"), lora="short")
    check_decoder(client, model, expected("llama/ptuning.expected.json"), prompt_table="tuned")


@pytest.mark.parametrize("path", ["fairseq_args", "fairseq_cfg"])
def test_fairseq_models(path, client, served):
    model = served(path, max_beam_width=4)
    for case in expected(f"{path}/expected.json"):
        assert client.tokenize(model, case["source_text"]) == case["source_ids"]
        result = client.generate(model, case["source_text"], generation_logits=True)
        assert (result.text, [*result.token_ids, 2]) == (case["greedy_text"], case["greedy_ids"])
        if "logits" in case:
            steps = len(result.token_ids)
            np.testing.assert_allclose(result.generation_logits[:steps], case["logits"][:steps], atol=TOLERANCE, rtol=0)
        best = client.generate(model, case["source_text"], beam_width=4)
        assert [*best.token_ids, 2] == case["beam4_ids"]
        assert best.score == pytest.approx(case["beam4_score"], abs=TOLERANCE)


def test_a_piece_that_the_source_dictionary_lacks_is_unknown(client, served):
    model = served("fairseq_cfg", max_beam_width=4)
    # "der" is a whole piece of the shared codes, but only the German dictionary has it.
    assert client.tokenize(model, "the der 猫") == [4, 3, 3, 2]
    assert client.generate(model, "the der 猫", max_tokens=3).token_ids
