"""OpenAI's responses and Anthropic's messages give what gRPC gives for the same conversation."""

import json

import pytest

from runtime_service.api.anthropic.answers import MessageWriter
from runtime_service.api.anthropic.bodies import read_messages
from runtime_service.api.openai.bodies import read_chat
from runtime_service.api.openai.response_answers import ResponseWriter
from runtime_service.api.openai.response_bodies import read_response
from runtime_service.chat.replies import ToolCallDelta
from runtime_service.requests.outputs import Delta, Summary
from service_core.errors import InvalidArgument
from tests.chat.test_service import ASK, CALL, SCHEMA, TOOLS
from tests.support.http import Reply, send

FUNCTIONS = [tool["function"] for tool in TOOLS]
RESPONSE = {
    "input": "Hi",
    "tools": [{"type": "function", **function} for function in FUNCTIONS],
    "tool_choice": {"type": "function", "name": "weather"},
    "max_reasoning_tokens": 6,
    "max_output_tokens": 200,
}
BEGUN = [*ASK, {"role": "assistant", "content": "So"}]
ANY_JSON = {"type": "json_schema", "schema": {}}
MESSAGE = {
    "messages": ASK,
    "tools": [
        {"name": "weather", "description": "A forecast.", "input_schema": SCHEMA},
        {"name": "clock", "input_schema": {}},
    ],
    "tool_choice": {"type": "tool", "name": "weather"},
    "thinking": {"type": "enabled", "budget_tokens": 6},
    "max_tokens": 200,
}


def post(client, path, body, **more):
    reply = send(client.runtime, path, body | more)
    assert reply.status == 200, reply.data
    return reply.events() if more.get("stream") else reply.json()


def messages_of(read, body):
    return read(json.dumps(body).encode()).requests("m", {})[0].chat.messages


def test_each_api_spells_the_same_conversation():
    arguments = {"city": None, "days": 1.0}
    calls = [{"id": id_, "function": {"name": "f", "arguments": json.dumps(arguments)}} for id_ in "ab"]
    chat = [
        {"role": "system", "content": "Be\n\nbrief."},
        *ASK,
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Rain."},
        {"role": "tool", "tool_call_id": "b", "content": "Error: None."},
        *ASK,
    ]
    items = [
        {"role": "developer", "content": "brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
        *({"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls),
        {"type": "function_call_output", "call_id": "a", "output": "Rain."},
        {"type": "function_call_output", "call_id": "b", "output": "Error: None."},
        *ASK,
    ]
    said = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "Wait."}]
    said += [{"type": "tool_use", "id": id_, "name": "f", "input": arguments} for id_ in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Rain."}]},
        {"type": "tool_result", "tool_use_id": "b", "content": "None.", "is_error": True},
        {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}},
    ]
    turns = [*ASK, {"role": "assistant", "content": said}, {"role": "user", "content": results}]
    expected = messages_of(read_chat, {"messages": chat})
    assert messages_of(read_response, {"instructions": "Be", "input": items}) == expected
    assert messages_of(read_messages, {"system": "Be\n\nbrief.", "messages": turns}) == expected


@pytest.mark.parametrize(
    ("read", "body", "word"),
    [
        (read_response, RESPONSE | {"previous_response_id": "resp_1"}, "previous_response_id"),
        (read_response, RESPONSE | {"store": True}, "store"),
        (read_response, RESPONSE | {"tools": [{"type": "web_search"}]}, "web_search"),
        (read_response, RESPONSE | {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (read_response, RESPONSE | {"reasoning": {"mode": "pro"}}, "mode"),
        (read_messages, MESSAGE | {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
        (read_messages, MESSAGE | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (read_messages, MESSAGE | {"n": 2}, "`n`"),
        (read_messages, MESSAGE | {"messages": BEGUN, "output_config": {"format": ANY_JSON}}, "output_config.format"),
        (read_chat, CALL | {"function_call": "none"}, "function_call"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, body, word):
    with pytest.raises(InvalidArgument, match=word) as caught:
        messages_of(read, body)
    assert caught.value.reason == "UNSUPPORTED_FIELD"


def test_a_response_whole_and_streamed(client, agent):
    own, body = client.generate(agent, **CALL), RESPONSE | {"model": agent}
    events = post(client, "/v1/responses", body, stream=True)
    for response in (post(client, "/v1/responses", body), events[-1]["response"]):
        (reasoning, call), usage = response["output"], response["usage"]
        assert (response["status"], reasoning["content"][0]["text"]) == ("completed", own.reasoning)
        assert (call["name"], call["arguments"]) == ("weather", own.tool_calls[0].arguments)
        assert usage["input_tokens"] == own.summary.prompt_tokens >= usage["input_tokens_details"]["cached_tokens"] > 0
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(event.get("delta", "") for event in events) == own.reasoning + call["arguments"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == response["output"]


def test_a_message_whole_and_streamed(client, agent):
    own, body = client.generate(agent, **CALL), MESSAGE | {"model": agent}
    message, arguments = post(client, "/v1/messages", body), own.tool_calls[0].arguments
    (thinking, call), usage = message["content"], message["usage"]
    assert (message["stop_reason"], thinking["thinking"]) == ("tool_use", own.reasoning)
    assert (call["name"], call["input"]) == ("weather", json.loads(arguments))
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == own.summary.prompt_tokens > usage["input_tokens"]
    assert post(client, "/v1/messages/count_tokens", body) == {"input_tokens": own.summary.prompt_tokens}

    first, *events, last, _ = post(client, "/v1/messages", body, stream=True)
    assert (sum(first["message"]["usage"].values()), last["usage"]) == (own.summary.prompt_tokens, usage)
    assert "".join(event.get("delta", {}).get("partial_json", "") for event in events) == arguments


def test_a_call_that_is_cut_off_is_not_complete(client, agent):
    most = len(client.generate(agent, **CALL).token_ids) - 6
    message = post(client, "/v1/messages", MESSAGE, model=agent, max_tokens=most)
    assert (message["stop_reason"], [block["type"] for block in message["content"]]) == ("max_tokens", ["thinking"])
    *events, last = post(client, "/v1/responses", RESPONSE, model=agent, max_output_tokens=most, stream=True)
    assert (last["type"], last["response"]["output"][-1]["status"]) == ("response.incomplete", "incomplete")
    assert not any(event["type"].endswith("arguments.done") for event in events)


def test_a_message_names_its_stop_sequence_and_continues_the_assistant(client, agent):
    body = {"model": agent, "messages": ASK, "thinking": {"type": "disabled"}, "choices": ["one two"]}
    message = post(client, "/v1/messages", body, stop_sequences=["x", " t"])
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " t")
    assert message["content"] == [{"type": "text", "text": "one"}]
    ids = client.tokenize(agent, messages=BEGUN, template_variables={"continue_final_message": True})
    assert post(client, "/v1/messages/count_tokens", {"model": agent, "messages": BEGUN})["input_tokens"] == len(ids)


@pytest.mark.parametrize(("read", "body"), [(read_response, RESPONSE), (read_messages, MESSAGE), (read_chat, CALL)])
def test_any_value_anywhere_is_read_or_refused(read, body):
    def variants(value):
        yield from (10**30, -1, 0.5, True, "!", [], [[]], [{}], {"type": []}, {"!": {}})
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for variant in variants(value[key]):
                changed = value.copy()
                changed[key] = variant
                yield changed

    more = ("system", "output_config", "stop_sequences", "text", "reasoning", "structured_outputs", "guided_json")
    refused = 0
    for sent in [*variants(body), *(body | {name: odd} for name in more for odd in variants(None))]:
        try:
            messages_of(read, sent)
        except InvalidArgument:
            refused += 1
    assert refused > 100


def test_a_stream_that_fails_ends_in_its_apis_own_error():
    call = read_response(json.dumps(RESPONSE).encode())
    error = {"message": "Gone.", "type": "server_error", "param": None, "code": "WORKER_DIED"}
    first, last = Reply(200, {}, ResponseWriter(call.body, call.options).failure({"error": error})).events()
    assert (first["type"], first["code"], first["error"]) == ("error", "WORKER_DIED", error)
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "Gone.")
    assert MessageWriter("m").failure({"type": "error"}) == b'event: error\ndata: {"type":"error"}\n\n'


def test_text_between_two_calls_gets_a_block_between_them():
    writer = MessageWriter("m")
    writer.transcript.summaries[0] = Summary()
    rest = [ToolCallDelta(0, arguments="}", complete=True), ToolCallDelta(1, "b", "g", "{}", True)]
    writer.chunks(
        [Delta(0, 0, [], tool_calls=[ToolCallDelta(0, "a", "f", "{")]), Delta(0, 0, [], "And", tool_calls=rest)]
    )
    assert [(block.name, block.text) for block in writer.blocks] == [("f", "{}"), ("", "And"), ("g", "{}")]
