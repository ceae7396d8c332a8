import json
import re

import grpc
import pytest

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["a", "é"]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
CHOICES = ['say "yes"', "no | maybe", "no", "日本語 😀"]
PATTERN = r"[a-f]{3}-[0-9]{2,4}"


def sample(client, model, **guide):
    requests = [{"prompt": "Hello", "seed": seed} for seed in range(6)]
    results = client.generate_many(model, requests, max_tokens=400, temperature=1.5, n=2, **guide)
    sequences = [sequence for result in results for sequence in result.sequences]
    assert {sequence.finish_reason for sequence in sequences} == {"end"}
    assert len({sequence.text for sequence in sequences}) > 1
    return [sequence.text for sequence in sequences]


@pytest.mark.parametrize("family", ["llama", "bart", "flan-t5"])
def test_output_obeys_a_schema(client, served, family):
    for text in sample(client, served(family), json_schema=json.dumps(SCHEMA)):
        pytest.importorskip("jsonschema").validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("family", ["llama", "flan-t5"])
def test_output_matches_a_pattern(client, served, family):
    assert all(re.fullmatch(PATTERN, text) for text in sample(client, served(family), regex=PATTERN))


@pytest.mark.parametrize("family", ["llama", "flan-t5"])
def test_a_leading_space_that_the_guide_asks_for_is_kept(client, served, family):
    assert all(re.fullmatch(" [a-z ]{4}", text) for text in sample(client, served(family), regex=" [a-z ]{4}"))


def test_output_is_one_of_the_choices(client, served):
    assert set(sample(client, served("llama"), choices=CHOICES)) <= set(CHOICES)


def test_a_pattern_that_may_go_on_ends_by_the_requests_end_token(client, served):
    result = client.generate(served("llama"), "Hello", max_tokens=9, regex="ab+", end_ids=[0], logit_bias={0: 99})
    assert (result.text, result.finish_reason) == ("ab", "end")


@pytest.mark.parametrize(
    "field, value", [("regex", "(unclosed"), ("json_schema", '{"type": "nothing"}'), ("json_schema", "[1]")]
)
def test_a_bad_guide_fails_alone_and_is_named(client, served, field, value):
    requests = [{"prompt": "Hello", field: value}, "Hello"]
    failed, unharmed = client.generate_many(served("llama"), requests, max_tokens=4, raise_errors=False)
    assert failed.summary.error.code == grpc.StatusCode.INVALID_ARGUMENT
    assert field in str(failed.summary.error)
    assert len(unharmed.token_ids) == 4
