"""What a template is given of a conversation, and what is said of the parts that it drops."""

import pytest

from model_formats.text.chat_template import ChatTemplate
from runtime_service.chat.conversation import Chat, ChatMessage, ToolCall
from runtime_service.chat.templating import template_input, warnings
from service_core.errors import InvalidArgument
from tests.chat.templates import found_format, template_of

ASK = ChatMessage("user", "Hi")
CALLS = ChatMessage("assistant", "Let me see.", tool_calls=(ToolCall(id="a", name="f"), ToolCall(id="b", name="f")))


def given(name, *messages, variables=None):
    return template_input(Chat(messages, variables), found_format(template_of(name)))[0]


@pytest.mark.parametrize(("ids", "order"), [("ab", "ab"), ("ba", "ab"), ("bx", "bx")])
def test_results_follow_the_order_of_their_calls(ids, order):
    results = [ChatMessage("tool", each, tool_call_id=each) for each in ids]
    assert "".join(each["content"] for each in given("hermes", ASK, CALLS, *results)[2:]) == order


def test_gemmas_remark_before_a_call_stays_before_it():
    turn = given("gemma4", ASK, CALLS, ChatMessage("tool", "Rain.", tool_call_id="a"))[1]
    assert (turn["content"], turn["reasoning"]) == ("", "Let me see.")


def test_a_message_with_calls_is_not_continued():
    with pytest.raises(InvalidArgument, match="cannot be continued"):
        given("hermes", ASK, CALLS, variables='{"continue_final_message": true}')


@pytest.mark.parametrize(("source", "count"), [("{{ messages[0].content }}", 1), ("{{ messages }}", 0)])
def test_a_system_message_that_is_left_out_gets_a_warning(source, count):
    chat, template = Chat((ChatMessage("system", "One."), ChatMessage("system", "Two."), ASK)), ChatTemplate(source, {})
    prompt = template.render(*template_input(chat, found_format(template)))
    assert ["at index 1" in each for each in warnings(chat, template, prompt)] == [True] * count
