"""What agents and frameworks send with their default settings."""

import json

import pytest

from model_formats.text.chat_template import ChatTemplate
from runtime_service.api.anthropic.bodies import read_messages
from runtime_service.api.http.pooling import EmbeddingsBody, read_pooled
from runtime_service.api.openai.bodies import read_chat
from runtime_service.api.openai.response_answers import ResponseWriter
from runtime_service.api.openai.response_bodies import read_response
from runtime_service.chat.forms import check_chat
from runtime_service.chat.replies import ToolCallDelta
from runtime_service.chat.templating import template_input
from runtime_service.requests.outputs import Delta
from service_core.errors import InvalidArgument
from tests.chat.templates import TEMPLATES, found_format, template_of
from tests.chat.test_http_apis import MESSAGE, RESPONSE, post
from tests.support.http import Reply, send

ASK = [{"role": "user", "content": "Hi"}]
KEEP = {"type": "clear_thinking_20251015", "keep": "all"}


def chat_of(read, **body):
    return read(json.dumps(body).encode()).requests("m", {})[0].chat


def test_context_management_is_taken_only_if_it_clears_nothing():
    plain = chat_of(read_messages, messages=ASK)
    assert chat_of(read_messages, messages=ASK, context_management={"edits": [KEEP]}) == plain
    for edit in (KEEP | {"keep": None}, KEEP | {"keep": {"type": "thinking_turns"}}, {"type": "compact_20260112"}):
        with pytest.raises(InvalidArgument, match="context_management"):
            chat_of(read_messages, messages=ASK, context_management={"edits": [edit]})


def test_the_billing_line_that_changes_with_each_request_stays_out_of_the_prompt():
    line = "x-anthropic-billing-header: cc_version=2.1.1.a; cc_entrypoint=cli; cch=12345;"
    for system in ([{"type": "text", "text": text} for text in (line, "Be brief.")], f"{line}\nBe brief."):
        assert chat_of(read_messages, messages=ASK, system=system).messages[0].content == "Be brief."
    assert len(chat_of(read_messages, messages=ASK, system=line).messages) == 1


@pytest.mark.slow
def test_reasoning_that_is_omitted_comes_back_in_its_signature(client, agent):
    shown = post(client, "/v1/messages", MESSAGE, model=agent)["content"]
    body = MESSAGE | {"model": agent, "thinking": MESSAGE["thinking"] | {"display": "omitted"}}
    omitted = post(client, "/v1/messages", body)["content"][0]
    deltas = [event.get("delta", {}) for event in post(client, "/v1/messages", body, stream=True)]
    assert omitted["thinking"] == "".join(each.get("thinking", "") for each in deltas) == ""
    assert [each["signature"] for each in deltas if "signature" in each] == [omitted["signature"]]
    chat = chat_of(read_messages, messages=[*ASK, {"role": "assistant", "content": [omitted]}, *ASK])
    assert chat.messages[1].reasoning == shown[0]["thinking"] != ""


@pytest.mark.slow
def test_reasoning_that_is_shown_is_signed_too_since_clients_drop_any_other(client, agent):
    block = post(client, "/v1/messages", MESSAGE, model=agent)["content"][0]
    deltas = [event.get("delta", {}) for event in post(client, "/v1/messages", MESSAGE, model=agent, stream=True)]
    assert [each["signature"] for each in deltas if each.get("signature")] == [block["signature"]]
    chat = chat_of(read_messages, messages=[*ASK, {"role": "assistant", "content": [block]}, *ASK])
    assert chat.messages[1].reasoning == block["thinking"] != ""


@pytest.mark.slow
def test_reasoning_comes_back_from_clients_that_keep_only_its_encrypted_content(client, agent):
    events = post(client, "/v1/responses", RESPONSE, model=agent, stream=True)
    item = next(each["item"] for each in events if each["type"] == "response.output_item.done")
    assert events[-1]["response"]["output"][0] == item
    kept = {"type": "reasoning", "summary": [], "encrypted_content": item["encrypted_content"]}
    for sent in (kept, item):
        assert chat_of(read_response, input=[*ASK, sent, *ASK]).messages[1].reasoning == item["content"][0]["text"]
    for unreadable in ("gAAAAAB", kept["encrypted_content"] + "!"):
        with pytest.raises(InvalidArgument, match="encrypted_content"):
            chat_of(read_response, input=[*ASK, kept | {"encrypted_content": unreadable}])


def test_adaptive_thinking_suits_a_model_that_never_reasons():
    template, body = template_of("hermes"), {"messages": ASK, "output_config": {"effort": "high"}}
    chat_format = found_format(template)
    chat = chat_of(read_messages, **body, thinking={"type": "adaptive"})
    check_chat(chat, template, chat_format.dialect)
    variables = template_input(chat, chat_format)[1]
    assert (variables["reasoning_effort"], variables["enable_thinking"]) == ("high", True)
    with pytest.raises(InvalidArgument, match="reasoning_effort"):
        check_chat(chat_of(read_messages, **body, thinking={"type": "enabled"}), template, chat_format.dialect)


@pytest.mark.parametrize("later", ["{{ raise_exception('Only at the start.') }}", "{% continue %}"])
def test_a_later_system_message_joins_its_neighbour_if_the_template_takes_none(later):
    loop = "{% for m in messages %}"
    source = TEMPLATES["hermes"].replace(
        loop, f"{loop}{{% if m.role == 'system' and loop.index0 %}}{later}{{% endif %}}"
    )
    roles = ["system", "system", "user", "system", "assistant", "system", "user", "assistant", "tool", "system"]
    chat = chat_of(read_chat, messages=[{"role": role, "content": str(at)} for at, role in enumerate(roles)])
    messages = template_input(chat, found_format(ChatTemplate(source, {})))[0]
    assert [(each["role"], each["content"]) for each in messages] == [
        *(("system", "0\n\n1"), ("user", "2\n\n3"), ("assistant", "4")),
        *(("user", "5\n\n6"), ("assistant", "7"), ("tool", "8\n\n9")),
    ]
    assert [each["role"] for each in template_input(chat, found_format(template_of("hermes")))[0]] == roles


def test_a_call_in_a_namespace_goes_out_and_comes_back_with_it():
    function = {"type": "function", "name": "wait", "description": "Waits.", "parameters": {"const": None}}
    group = {"type": "namespace", "name": "agents", "description": "Other agents.", "tools": [function]}
    body = {"input": ASK, "tools": [function, group], "client_metadata": {"turn": "1"}}
    call = read_response(json.dumps(body).encode())
    plain, grouped = call.requests("m", {})[0].chat.tools
    assert (grouped.description, grouped.parameters) == ("Other agents.\n\nWaits.", plain.parameters)
    pieces = [ToolCallDelta(at, str(at), tool.name, "{}", True) for at, tool in enumerate((plain, grouped))]
    data = ResponseWriter(call.body, call.options).chunks([Delta(0, 0, [], tool_calls=pieces)])
    items = [each["item"] for each in Reply(200, {}, data).events() if each["type"].endswith("item.added")]
    assert [(item.get("namespace"), item["name"]) for item in items] == [(None, "wait"), ("agents", "wait")]
    replayed = [item | {"internal_chat_message_metadata_passthrough": {"turn_id": "1"}} for item in items]
    assert [each.name for each in chat_of(read_response, input=ASK + replayed).calls] == [plain.name, grouped.name]


def test_what_frameworks_add_to_a_message_has_no_effect():
    added = {"type": "text", "provider_specific_fields": {"refusal": None, "reasoning": "Hm."}}
    assert chat_of(read_chat, messages=[ASK[0] | added]) == chat_of(read_chat, messages=ASK)
    with pytest.raises(InvalidArgument, match="`type`"):
        chat_of(read_chat, messages=[ASK[0] | {"type": "image"}])


def test_embeddings_take_vllms_way_to_ask_for_the_models_length():
    def read(**more):
        return read_pooled(json.dumps({"input": "Hi"} | more).encode(), EmbeddingsBody)

    assert read(truncate_prompt_tokens=-1) == read(truncate=True)
    for more in ({"truncate_prompt_tokens": 8}, {"truncate_prompt_tokens": -1, "truncate": False}):
        with pytest.raises(InvalidArgument, match="truncate_prompt_tokens"):
            read(**more)


def test_a_chat_completions_tool_is_strict_unless_it_says_otherwise():
    tools = [{"function": {"name": "f"}}, {"function": {"name": "g", "strict": False}}]
    assert [tool.strict for tool in chat_of(read_chat, messages=ASK, tools=tools).tools] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/v1/messages?beta=true", "/v1/chat/completions"])
def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_clients_look_for(client, agent, path):
    reply = send(client.runtime, path, {"model": agent, "messages": [{"role": "user", "content": "q" * 3000}]})
    error = reply.json()["error"]
    assert (reply.status, error["code"]) == (400, "PROMPT_TOO_LONG")
    assert "prompt is too long" in error["message"]
    assert "is longer than the model's context length" in error["message"]
