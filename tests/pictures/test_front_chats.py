"""Each way to send a picture gives the same conversation, and a template gets it in the form that it reads."""

import json

import pytest

import enginehouse
from enginehouse.cli.bulk_files import parse_task
from enginehouse.encoding import encode_request
from model_formats.text.chat_template import ChatTemplate
from model_formats.text.dialects.detection import ChatFormat
from runtime_service.api.anthropic.bodies import read_messages
from runtime_service.api.openai.bodies import read_chat
from runtime_service.api.openai.response_bodies import read_response
from runtime_service.chat.conversation import Chat, ChatMessage, ContentPart
from runtime_service.chat.templating import template_input
from runtime_service.requests.inputs import Request
from service_core.errors import InvalidArgument
from service_core.rpc.messages import to_struct
from tests.pictures.files import anthropic_part, data_url, openai_part

ONE, TWO = b"\xffone", b"\xfetwo"
PARTS = (ContentPart(image=ONE), ContentPart("or"), ContentPart(image=TWO))
OR = {"type": "text", "text": "or"}
REMOTE = "https://pictures.invalid/a.png"


def over_http(read, *content):
    body = {"input" if read is read_response else "messages": [{"role": "user", "content": content}]}
    return read(json.dumps(body).encode()).requests("m", {})[0].chat.messages


def test_each_api_spells_the_same_pictures(tmp_path):
    (tmp_path / "one").write_bytes(ONE)
    openai = [openai_part(data_url(ONE), detail="high"), OR, openai_part(data_url(TWO))]
    responses = [{"type": "input_image", "image_url": data_url(file), "detail": "auto"} for file in (ONE, TWO)]
    own = [{"type": "image", "path": tmp_path / "one"}, OR, {"type": "image", "image": TWO}]
    sent = [encode_request("m", messages=[{"role": "user", "content": content}]) for content in (own, openai)]
    line = {
        "custom_id": "a",
        "url": "/v1/chat/completions",
        "body": {"messages": [{"role": "user", "content": openai}]},
    }
    sent.append(parse_task(1, json.dumps(line), "m", dict).request)
    for messages in (
        over_http(read_chat, *openai),
        over_http(read_response, responses[0], OR, responses[1]),
        over_http(read_messages, anthropic_part(ONE), OR, anthropic_part(TWO)),
        *(to_struct(request, Request).chat.messages for request in sent),
    ):
        assert messages == (ChatMessage("user", parts=PARTS),)
    result = {"type": "tool_result", "tool_use_id": "a", "content": [anthropic_part(ONE), OR, anthropic_part(TWO)]}
    assert over_http(read_messages, result) == (ChatMessage("tool", tool_call_id="a", parts=PARTS),)
    assert encode_request("m", images=[tmp_path / "one", TWO]).images == [ONE, TWO]
    assert encode_request("m", images=str(tmp_path / "one")).images == [ONE]


@pytest.mark.parametrize(
    ("read", "part", "words"),
    [
        (read_chat, openai_part(REMOTE), "no URL is fetched"),
        (read_chat, openai_part("file:///a.png"), "no URL is fetched"),
        (read_chat, openai_part(5), "no URL is fetched"),
        (read_chat, openai_part("data:image/png;base64,é!"), "not base64"),
        (read_chat, openai_part(data_url(ONE), detail="low"), "detail"),
        (read_chat, openai_part(data_url(ONE), max_pixels=9), "max_pixels"),
        (read_response, {"type": "input_image", "image_url": REMOTE}, "no URL is fetched"),
        (read_response, {"type": "input_image", "file_id": "a"}, "file_id"),
        (read_response, {"type": "input_text", "text": "a", "image_url": data_url(ONE)}, "input_image"),
        (read_messages, {"type": "image", "source": {"type": "url", "url": REMOTE}}, "no URL is fetched"),
        (read_messages, {"type": "image", "source": {"type": "base64", "data": "a"}}, "not base64"),
    ],
)
def test_http_refuses_by_name(read, part, words):
    with pytest.raises(InvalidArgument, match=words):
        over_http(read, part)


def test_the_sdk_refuses_by_name(tmp_path):
    def chat(part):
        return {"messages": [{"role": "user", "content": [part]}]}

    for options, words in [
        ({"images": [tmp_path / "absent.png"]}, "absent.png: No such file"),
        ({"images": [REMOTE]}, "no URL is fetched"),
        ({"images": [5]}, "path or its bytes"),
        ({"images": {ONE, TWO}}, "no order"),
        ({"images": []}, "exactly one"),
        ({"image": ONE}, "Did you mean `images`"),
        (chat(openai_part(str(tmp_path))), "no URL is fetched"),
        (chat({"type": "image"}), "a path or bytes"),
    ]:
        with pytest.raises(enginehouse.Error, match=words):
            encode_request("m", **options)


def test_a_message_that_is_continued_may_be_in_parts():
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}|{% endfor %}"
    variables = json.dumps({"continue_final_message": True})
    for last, ending in [
        (ChatMessage("assistant", "It is"), "It is"),
        (ChatMessage("user", parts=PARTS[:1]), "<image>"),
    ]:
        given = template_input(Chat((ChatMessage("user", parts=PARTS), last), variables), ChatFormat(needs_parts=True))
        assert ChatTemplate(source, {}).render(*given) == f"<image>or<image>|{ending}"
