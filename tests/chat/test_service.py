"""Tools and reasoning through gRPC, HTTP and the command line. The weights are random: the grammar makes the calls."""

import json

import jsonschema
import pytest

import enginehouse
from enginehouse.cli import command_parser
from enginehouse.results import join
from tests.support.http import send

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A forecast.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "clock"}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
ASK = [{"role": "user", "content": "Hi"}]
CALL = {"messages": ASK, "tools": TOOLS, "tool_choice": WEATHER, "max_reasoning_tokens": 6, "max_tokens": 200}


def test_the_build_and_the_model_name_the_dialect(client, agent_build, agent):
    assert "The dialect of tool calls and reasoning is hermes+think." in [
        event.message for event in agent_build.watch()
    ]
    assert client.get_model(agent).dialect == "hermes+think"


def test_a_loop_of_call_result_and_answer(client, agent):
    first = client.generate(agent, **CALL)
    (call,) = first.tool_calls
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert (call.name, first.text, first.finish_reason, bool(first.reasoning)) == ("weather", "", "tool_calls", True)
    assert 6 <= first.summary.reasoning_tokens <= 12

    messages = [*ASK, first.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    second = client.generate(agent, **CALL | {"messages": messages, "tool_choice": "none", "choices": ["Wet", "Dry"]})
    assert (second.text in ("Wet", "Dry"), second.tool_calls, second.finish_reason) == (True, [], "end")
    assert second.summary.prompt_tokens == len(client.tokenize(agent, messages=messages, tools=TOOLS))
    assert second.summary.cached_tokens > first.summary.prompt_tokens - 64


def test_a_stream_joins_to_the_whole(client, agent):
    options = CALL | {"temperature": 1, "seed": 3, "n": 3}
    streamed, whole = join(list(client.stream(agent, **options))), client.generate(agent, **options)
    for one, other in zip(streamed.sequences, whole.sequences, strict=True):
        assert (one.reasoning, one.tool_calls[0].arguments) == (other.reasoning, other.tool_calls[0].arguments)
    assert len({each.tool_calls[0].id for each in streamed.sequences + whole.sequences}) == 6


def test_a_call_that_is_cut_off_is_not_complete(client, agent):
    short = CALL | {"max_tokens": len(client.generate(agent, **CALL).token_ids) - 6}
    result = client.generate(agent, **short)
    assert (result.tool_calls, result.unfinished_call.name, result.finish_reason) == ([], "weather", "length")
    (choice,) = post(client, model=agent, **short)["choices"]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("length", None)


def test_reasoning_is_split_off_only_when_asked_for(client, agent):
    plain = client.generate(agent, messages=ASK, max_tokens=8, bad_words=["</think>"])
    split = client.generate(agent, messages=ASK, max_tokens=8, bad_words=["</think>"], split_reasoning=True)
    assert (plain.reasoning, split.text, split.token_ids) == ("", "", plain.token_ids)
    assert split.reasoning.strip() == plain.text.strip() != ""
    assert client.generate(agent, messages=ASK, max_tokens=8, reasoning_effort="none").reasoning == ""


def test_stop_strings_end_only_the_answer(client, agent):
    assert client.generate(agent, **CALL, stop=['"', "\n"]).finish_reason == "tool_calls"
    result = client.generate(agent, messages=ASK, max_reasoning_tokens=2, choices=["one two"], stop=" t")
    assert (result.text, result.finish_reason) == ("one", "stop")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tool_choice": "wether"}, "'wether', which is not among the tools"),
        ({"tools": TOOLS * 2}, "two tools are named"),
        ({"tools": [{"name": 'a"b'}], "tool_choice": "auto"}, "only letters"),
        ({"tools": [{"name": "weather", "parameters": "{"}]}, "parameters of weather must be a JSON object"),
        ({"tools": [{"name": "weather", "parameters": {"type": "string"}}]}, "of type `object`"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": None, "tool_choice": "required"}, "there are no tools"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "["}]}]}, "arguments of a call"),
        ({"beam_width": 2}, "cannot be combined with tools"),
        ({"min_tokens": 2}, "cannot be combined with tools"),
        ({"split_reasoning": False}, "split_reasoning cannot be false"),
        ({"template_variables": {"tools": TOOLS}}, "not in both"),
    ],
)
def test_what_cannot_be_honoured_is_refused(client, agent, options, words):
    with pytest.raises(enginehouse.Error, match=words):
        client.generate(agent, **CALL | options)


@pytest.mark.parametrize("option", [{"tools": TOOLS}, {"reasoning_effort": "high"}, {"max_reasoning_tokens": 5}])
def test_a_model_without_a_dialect_refuses_by_name(client, serve, option):
    with pytest.raises(enginehouse.Error, match=f"`{next(iter(option))}` cannot be honoured") as caught:
        client.generate(serve().name, messages=ASK, **option)
    assert caught.value.reason == "NO_DIALECT"


def test_a_role_that_the_template_does_not_name_gets_a_warning(client, serve):
    for role, count in (("user", 0), ("usr", 1)):
        summary = client.generate(serve().name, messages=[{"role": role, "content": "Hi"}], max_tokens=1).summary
        assert [f"'{role}'" in warning for warning in summary.warnings] == [True] * count


def post(client, **body):
    reply = send(client.runtime, "/v1/chat/completions", body)
    assert reply.status == 200, reply.data
    return reply.events() if body.get("stream") else reply.json()


def test_chat_completions_carry_calls_and_reasoning(client, agent):
    own, answer = client.generate(agent, **CALL), post(client, model=agent, **CALL)
    (choice,) = answer["choices"]
    message, function = choice["message"], {"name": "weather", "arguments": own.tool_calls[0].arguments}
    assert (choice["finish_reason"], message["content"], message["reasoning"]) == ("tool_calls", None, own.reasoning)
    assert message["tool_calls"][0]["function"] == function
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": own.summary.reasoning_tokens}

    deltas = [chunk["choices"][0]["delta"] for chunk in post(client, model=agent, stream=True, **CALL)]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    assert "".join(piece["function"]["arguments"] for piece in pieces) == function["arguments"]
    assert ["id" in piece for piece in pieces] == [True] + [False] * (len(pieces) - 1)
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == own.reasoning

    messages = [*ASK, message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain."}]
    again = post(client, model=agent, **CALL | {"messages": messages, "tool_choice": "none", "max_tokens": 1})
    assert again["usage"]["prompt_tokens"] == len(client.tokenize(agent, messages=messages, tools=TOOLS))


def test_the_command_line_shows_reasoning_apart(client, agent, capsys):
    own = client.generate(agent, messages=ASK, max_reasoning_tokens=6, choices=["Yes"])
    flags = ["--runtime", client.runtime_address, "--chat", "--max-reasoning-tokens", "6", "--choices", "Yes"]
    arguments = command_parser("generate").parse_args([agent, "Hi", *flags])
    arguments.handler(arguments)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.startswith("Thinking: "), own.reasoning[-2:] in printed.err) == (
        "Yes\n",
        True,
        True,
    )


@pytest.mark.slow
def test_load_options_name_the_dialect_and_split_reasoning(client, agent):
    with pytest.raises(enginehouse.Error, match="dialect cannot be 'herms'"):
        client.load("agent-2", agent, dialect="herms")
    assert client.load("agent-2", agent, dialect="qwen-xml+think", split_reasoning=True).dialect == "qwen-xml+think"
    results = client.generate_many("agent-2", [CALL | {"seed": seed} for seed in range(20)], temperature=1)
    for result in results:
        jsonschema.validate(json.loads(result.tool_calls[0].arguments), SCHEMA)
    assert client.generate("agent-2", messages=ASK, max_tokens=8).reasoning
    assert not client.generate("agent-2", messages=ASK, max_tokens=8, split_reasoning=False).reasoning
    client.unload("agent-2")


@pytest.mark.slow
def test_a_thousand_forced_calls_fit_their_schema(client, agent):
    results = client.generate_many(agent, [CALL | {"seed": seed} for seed in range(1000)], temperature=1)
    calls = [json.loads(call.arguments) for result in results for call in result.tool_calls]
    assert (len(calls), len({json.dumps(call) for call in calls})) == (1000, 18)
    validator = jsonschema.Draft202012Validator(SCHEMA)
    assert all(map(validator.is_valid, calls))
