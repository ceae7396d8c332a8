"""Recognising a dialect, and parsing it."""

import json
import random
import time
import timeit

import pytest

from model_formats.text.chat_template import ChatTemplate
from model_formats.text.dialects.parser import ReplyParser
from model_formats.text.dialects.table import DIALECTS, named
from runtime_service.chat.conversation import Chat, ChatMessage, ToolCall
from runtime_service.chat.templating import template_input
from tests.chat.samples import TOOLS, cut, form_for, parsed, parts, random_reply, written
from tests.chat.templates import TEMPLATES, found_format, template_of
from tests.support.tiny_tokenizers import CHAT_TEMPLATE

each_dialect = pytest.mark.parametrize("name", TEMPLATES)


def test_each_dialect_has_a_template():
    assert {name.removesuffix("+think") for name in TEMPLATES} == set(DIALECTS)


@each_dialect
def test_rendered_replies_parse_back_in_any_pieces(name):
    template, rng = template_of(name), random.Random(name)
    found = found_format(template)
    assert found.dialect == named(name)
    for _ in range(40):
        reply = random_reply(rng, found.dialect)
        text = written(template, found, reply)
        assert parsed(form_for(found.dialect), cut(rng, text)) == parts(reply), text


@each_dialect
def test_a_reply_that_is_cut_off_gives_no_half_call_and_no_half_mark(name):
    template, rng = template_of(name), random.Random(name)
    found = found_format(template)
    for _ in range(2):
        reasoning, content, calls = parts(reply := random_reply(rng, found.dialect))
        text = written(template, found, reply)
        for size in range(len(text)):
            thought, said, whole = parsed(form_for(found.dialect), [text[:size]], cut_off=True)
            assert (reasoning.startswith(thought.strip()), content.startswith(said.strip())) == (True, True), text[
                :size
            ]
            assert whole == calls[: len(whole)]


@each_dialect
def test_damaged_replies_are_read_alike_in_any_pieces(name):
    template, rng = template_of(name), random.Random(name)
    found = found_format(template)

    def read(pieces):
        parser = ReplyParser(form_for(found.dialect))
        for piece in pieces:
            parser.feed(piece)
        parser.finish()
        return "".join(parser.reasoning), "".join(parser.text), [(call.name, call.complete) for call in parser.calls]

    for _ in range(10):
        pieces = list(cut(rng, written(template, found, random_reply(rng, found.dialect))))
        text = "".join(rng.choice(pieces) if rng.random() < 0.1 else piece for piece in pieces)
        assert read(cut(rng, text)) == read([text])


@pytest.mark.parametrize("name", ["hermes", "qwen-xml+think", "gemma4"])
def test_arguments_stream_and_cost_time_in_proportion_to_their_length(name):
    template = template_of(name)
    found = found_format(template)

    def seconds(words):
        body = 'print("<b>")\n' * words
        call = ToolCall(name="write", arguments=json.dumps({"body": body}))
        text = written(template, found, ChatMessage("assistant", tool_calls=(call,)))

        def read():
            parser = ReplyParser(form_for(found.dialect))
            for start in range(0, len(text) - 60, 4):
                parser.feed(text[start : start + 4])
            assert len("".join(parser.calls[0].arguments)) > len(body) - 100

        # This thread's own time, without the garbage collector's.
        return min(timeit.repeat(read, timer=time.thread_time, number=1, repeat=3))

    assert seconds(8000) < 24 * seconds(1000)


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        ("reasoning", "so\n</think>\n\n    indented", ("so", "    indented")),
        ("reasoned", "<think>is a tag", ("", "<think>is a tag")),
        ("fresh", " a <think> b </think> <", ("", " a <think> b </think> <")),
        ("fresh", "<think>never closed <tool_call>", ("never closed <tool_call>", "")),
        ("text", " goes on ", ("", " goes on ")),
    ],
)
def test_reasoning_is_only_what_begins_a_reply(start, text, expected):
    assert parsed(form_for(named("hermes+think"), start=start), text) == (*expected, [])


def test_a_raw_value_takes_the_type_of_its_schema():
    values = {"body": "12", "count": "12", "force": "True", "note": "None"}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    _, _, calls = parsed(form_for(named("qwen-xml")), f"<tool_call>\n<function=write>\n{tags}</function>\n</tool_call>")
    assert calls == [("write", {"body": "12", "count": 12, "force": True, "note": None})]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (CHAT_TEMPLATE, ""),
        (CHAT_TEMPLATE + "<think>", "think"),
        # Its marks are Hermes', but what stands between them is not.
        (TEMPLATES["hermes"].replace('"arguments"', '"input"'), ""),
        ('{% if xml_tools %}{{ xml_tools }} Write <tool_call> with "arguments".{% endif %}' + CHAT_TEMPLATE, "hermes"),
    ],
)
def test_a_dialect_is_named_only_if_it_is_proved(source, name):
    assert found_format(ChatTemplate(source, {})).name == name


def test_a_response_template_gives_its_own_marks():
    template = ChatTemplate(TEMPLATES["hermes"].replace("tool_call>", "invoke>"), {})
    fields = {"tool_calls": {"open": "<invoke>", "close": "</invoke>"}, "thinking": {"open": "<r>", "close": "</r>"}}
    assert found_format(template).dialect is None
    dialect = found_format(template, response_template={"fields": fields}).dialect
    text = '<r>hm</r>Now.<invoke>\n{"name": "write.all", "arguments": {}}\n</invoke>'
    assert parsed(form_for(dialect), text) == ("hm", "Now.", [("write.all", {})])


@pytest.mark.parametrize("name", ["hermes", "glm", "deepseek-v4"])
def test_a_template_without_tools_still_shows_the_model_its_tools_and_calls(name):
    template = ChatTemplate(CHAT_TEMPLATE, {})
    found = found_format(template, name)
    reply = ChatMessage(
        "assistant", "Now.", tool_calls=(ToolCall(name="write", arguments='{"body": "x", "count": 1}'),)
    )
    assert parsed(form_for(found.dialect), written(template, found, reply)) == parts(reply)
    prompt = template.render(*template_input(Chat((ChatMessage("system", "Be brief."),), tools=TOOLS), found))
    assert prompt.startswith("<|start|>system\nBe brief.\n")
    assert TOOLS[0].parameters in prompt
