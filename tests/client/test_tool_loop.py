"""A real model calls a tool, reads its result and answers, through OpenAI's own client and through the SDK."""

import json

import pytest

from enginehouse.results import join
from tests.client.test_openai import connect

pytestmark = [pytest.mark.tools, pytest.mark.hub, pytest.mark.slow]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_temperature", "description": "The temperature in a city now.", "parameters": CITY}
OPTIONS = {"tools": [{"type": "function", "function": TOOL}], "temperature": 0, "max_tokens": 60}
QUESTION = {"role": "user", "content": "What is the temperature in Oslo?"}


@pytest.fixture(scope="module")
def granite(client):
    client.build("ibm-granite/granite-4.0-350m", "granite", dtype="float32", verify=False, max_seq_len=1024).wait()
    assert client.load("granite", kv_cache_tokens=4096).dialect == "hermes"
    yield "granite"
    client.unload("granite")


def result_of(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": '{"celsius": 17}'}


@pytest.mark.parametrize("stream", [False, True])
def test_with_openai(client, granite, stream):
    def ask(*messages):
        request = {"model": granite, "messages": messages, **OPTIONS}
        with connect(client.runtime) as api:
            if not stream:
                return api.chat.completions.create(**request)
            with api.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                return events.get_final_completion()

    first = ask(QUESTION)
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "get_temperature")
    assert (json.loads(call.function.arguments), message.content or "") == ({"city": "Oslo"}, "")

    second = ask(QUESTION, message, result_of(call.id))
    assert (second.choices[0].finish_reason, "17" in second.choices[0].message.content) == ("stop", True)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 16


def test_with_the_sdk(client, granite):
    first = join(list(client.stream(granite, messages=[QUESTION], **OPTIONS)))
    second = client.generate(granite, messages=[QUESTION, first.message, result_of(first.tool_calls[0].id)], **OPTIONS)
    assert (second.finish_reason, "17" in second.text) == ("end", True)
    # The grammar left the model its own tokens.
    prompt = client.tokenize(granite, messages=[QUESTION], tools=OPTIONS["tools"])
    assert first.token_ids == client.generate(granite, prompt, temperature=0, max_tokens=60).token_ids
