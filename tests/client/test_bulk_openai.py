"""Bulk files in OpenAI's batch format, and columns that are carried through."""

import json
import shutil

import pytest

from enginehouse.cli import command_parser
from tests.client.test_bulk import records
from tests.support.http import send
from tests.support.tiny_tokenizers import write_sentencepiece_like


@pytest.fixture
def run(client, serve, tmp_path):
    def run(lines, *flags, model=None):
        source, output = tmp_path / "batch.jsonl", tmp_path / "answers.jsonl"
        source.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        files = ["--input", str(source), "--output", str(output)]
        arguments = command_parser("generate").parse_args(
            [model or serve().name, "--runtime", client.runtime_address, *files, *flags]
        )
        arguments.handler(arguments)
        return records(output)

    return run


def test_a_batch_is_answered_as_http_would_and_resumes(client, serve, run):
    plain = {"model": serve().name, "temperature": 0, "user": "u", "stream": False}
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["a", "b"]}}}
    calls = [
        ("/v1/chat/completions", {"messages": messages, "max_completion_tokens": 9, "frequency_penalty": 1.5}),
        ("/v1/chat/completions", {"messages": messages, "response_format": wanted}),
        ("/v1/completions", {"prompt": "Hi", "logit_bias": {"9": 2}, "stop": "zz"}),
        ("/v1/chat/completions", {"messages": messages, "logprobs": True}),
        ("/v1/embeddings", {"input": "Hi"}),
    ]
    lines = [
        {"custom_id": f"r{i}", "method": "POST", "url": url, "body": plain | b} for i, (url, b) in enumerate(calls)
    ]
    found = run(lines)
    assert [record["custom_id"] for record in found] == [line["custom_id"] for line in lines]
    for line, record in zip(lines[:3], found, strict=False):
        expected, body = send(client.runtime, line["url"], line["body"]).json(), record["response"]["body"]
        assert (record["error"], record["response"]["status_code"]) == (None, 200)
        assert [body[name] for name in ("object", "choices")] == [expected[name] for name in ("object", "choices")]
        assert body["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
    failures = [(record["response"], record["error"]["code"]) for record in found[3:]]
    assert failures == [(None, "UNSUPPORTED_FIELD"), (None, "INVALID_LINE")]
    assert run(lines) == found


@pytest.mark.parametrize(("family", "expected"), [("llama", " the the"), ("t5", "the the")])
def test_a_completion_keeps_its_first_space_if_it_continues_the_prompt(client, source, run, tmp_path, family, expected):
    folder = shutil.copytree(source(family), tmp_path / "model")
    write_sentencepiece_like(folder, 300)
    name = client.build(folder, f"batch-{family}", verify=False).wait().name
    client.load(name)
    try:
        (word,) = client.tokenize(name, "the", add_special_tokens=False)
        body = {"model": name, "prompt": "Hello", "logit_bias": {word: 100}, "max_tokens": 2}
        (record,) = run([{"custom_id": "a", "url": "/v1/completions", "body": body}], model=name)
        over_http = send(client.runtime, "/v1/completions", body).json()
        assert record["response"]["body"]["choices"][0]["text"] == over_http["choices"][0]["text"] == expected
    finally:
        client.unload(name)


def test_named_columns_are_carried_and_other_unknown_ones_fail(run):
    lines = [{"prompt": "Hi", "label": {"a": None}, "n": "seven"}, {"prompt": "Hi", "label": 2, "lable": 3}]
    good, bad = found = run(lines, "--keep-columns", "label, n,prompt", "--max-tokens", "2")
    assert (good["columns"], "error" in good) == (lines[0], False)
    assert (bad["columns"]["label"], bad["error"]["reason"]) == (2, "UNKNOWN_OPTION")
    assert run(lines, "--keep-columns", "label, n,prompt", "--max-tokens", "2") == found
