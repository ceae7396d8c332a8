"""A real model calls a tool, reads its result and answers, through other people's clients and through the SDK."""

import asyncio
import json

import grpc
import pytest

from enginehouse.results import join
from enginehouse.v1 import generation_pb2, runtime_pb2, runtime_pb2_grpc
from tests.support.http import connect

pytestmark = [pytest.mark.tools, pytest.mark.hub, pytest.mark.slow]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_temperature", "description": "The temperature in a city now.", "parameters": CITY}
OPTIONS = {"tools": [{"type": "function", "function": TOOL}], "temperature": 0, "max_tokens": 60}
QUESTION = {"role": "user", "content": "What is the temperature in Oslo?"}


@pytest.fixture(scope="module")
def granite(client):
    artifact = client.build("ibm-granite/granite-4.0-350m", "granite", dtype="float32", max_seq_len=1024).wait()
    assert artifact.verification.kind == "compared"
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


@pytest.mark.parametrize("stream", [False, True])
def test_with_openais_responses(client, granite, stream):
    def ask(*items):
        request = {"model": granite, "input": list(items), "tools": [{"type": "function", **TOOL}], "temperature": 0}
        with connect(client.runtime) as api:
            if not stream:
                return api.responses.create(**request, max_output_tokens=60)
            with api.responses.stream(**request, max_output_tokens=60) as events:
                return events.get_final_response()

    first = ask(QUESTION)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_temperature", {"city": "Oslo"})
    second = ask(QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": '{"celsius": 17}'})
    assert (second.status, "17" in second.output_text) == ("completed", True)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 16
    if not stream:
        # Answers are not checked by the client, so a missing field would go unnoticed.
        for response in (first, second):
            type(response).model_validate(response.to_dict())


@pytest.mark.parametrize("stream", [False, True])
def test_with_anthropic(client, granite, stream):
    anthropic = pytest.importorskip("anthropic")
    tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": CITY}
    address, http = f"http://{client.runtime.addresses['http']}", anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=address, api_key="none", max_retries=0, http_client=http) as api:

        def ask(*messages):
            request = {"model": granite, "messages": messages, "tools": [tool], "max_tokens": 60}
            if not stream:
                return api.messages.create(**request, extra_body={"temperature": 0})
            with api.messages.stream(**request, extra_body={"temperature": 0}) as events:
                return events.get_final_message()

        first = ask(QUESTION)
        (call,) = first.content
        assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_temperature", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": '{"celsius": 17}'}
        turns = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = ask(*turns)
        assert (second.stop_reason, "17" in second.content[0].text) == ("end_turn", True)
        prompt = api.messages.count_tokens(model=granite, messages=[QUESTION], tools=[tool]).input_tokens
        assert prompt == first.usage.input_tokens + first.usage.cache_read_input_tokens
        assert second.usage.cache_read_input_tokens >= prompt - 16
        again = [*turns, {"role": "assistant", "content": second.content}, QUESTION]
        assert api.messages.count_tokens(model=granite, messages=again, tools=[tool]).input_tokens > prompt
        with pytest.raises(anthropic.NotFoundError, match="absent"):
            api.messages.create(model="absent", messages=[QUESTION], max_tokens=1)


@pytest.mark.parametrize("stream", [False, True])
def test_with_the_agents_sdk(client, granite, stream):
    agents, openai, asked = pytest.importorskip("agents"), pytest.importorskip("openai"), []
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """The temperature in a city now."""
        asked.append(city)
        return '{"celsius": 17}'

    async def run():
        address, http = f"http://{client.runtime.addresses['http']}/v1", openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=address, api_key="none", max_retries=0, http_client=http) as api:
            model, settings = (
                agents.OpenAIResponsesModel(granite, api),
                agents.ModelSettings(temperature=0, max_tokens=60),
            )
            agent = agents.Agent(name="forecaster", model=model, model_settings=settings, tools=[get_temperature])
            if not stream:
                return await agents.Runner.run(agent, QUESTION["content"])
            result = agents.Runner.run_streamed(agent, QUESTION["content"])
            async for _ in result.stream_events():
                pass
            return result

    assert "17" in asyncio.run(run()).final_output
    assert asked == ["Oslo"]


@pytest.mark.parametrize("stream", [False, True])
def test_with_the_raw_stubs(client, granite, stream):
    def ask(*messages):
        chat = {"messages": messages, "tools": [TOOL | {"parameters": json.dumps(CITY)}]}
        request = {"model": granite, "chat": chat, "options": {"temperature": 0, "max_tokens": 60}}
        with grpc.insecure_channel(client.runtime_address) as channel:
            stub = runtime_pb2_grpc.RuntimeServiceStub(channel)
            if not stream:
                return stub.GenerateOnce(runtime_pb2.GenerateOnceRequest(request=request)).sequences
            sent = runtime_pb2.GenerateRequest(submissions=[{"request_id": 1, "request": request}])
            return [delta for response in stub.Generate(iter([sent])) for delta in response.deltas]

    first = ask(QUESTION)
    pieces = [piece for delta in first for piece in delta.tool_calls]
    call = {"id": pieces[0].id, "name": pieces[0].name, "arguments": "".join(piece.arguments for piece in pieces)}
    assert (first[-1].finish_reason, pieces[-1].complete) == (generation_pb2.FINISH_REASON_TOOL_CALLS, True)
    assert (call["name"], json.loads(call["arguments"])) == ("get_temperature", {"city": "Oslo"})
    second = ask(QUESTION, {"role": "assistant", "tool_calls": [call]}, result_of(call["id"]))
    assert "17" in "".join(delta.text for delta in second)
    assert second[-1].summary.cached_tokens >= first[-1].summary.prompt_tokens - 16


def test_with_the_sdk(client, granite):
    first = join(list(client.stream(granite, messages=[QUESTION], **OPTIONS)))
    second = client.generate(granite, messages=[QUESTION, first.message, result_of(first.tool_calls[0].id)], **OPTIONS)
    assert (second.finish_reason, "17" in second.text) == ("end", True)
    # The grammar left the model its own tokens.
    prompt = client.tokenize(granite, messages=[QUESTION], tools=OPTIONS["tools"])
    assert first.token_ids == client.generate(granite, prompt, temperature=0, max_tokens=60).token_ids
