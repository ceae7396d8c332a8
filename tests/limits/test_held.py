"""What waiting requests hold is bounded by their size, and not only by their number."""

import asyncio
import contextlib

import pytest

from model_executors.options import TokenIds
from model_formats.text.dialects.table import named
from runtime_service.api.triton import kserve_pb2, stream
from runtime_service.chat.conversation import Chat, ChatMessage, Tool, ToolCall
from runtime_service.chat.forms import check_chat
from runtime_service.requests.costs import weight
from runtime_service.requests.inputs import Request
from runtime_service.requests.places import Places
from service_core.errors import InvalidArgument, NotFound, ResourceExhausted
from tests.chat.templates import template_of

MEBIBYTE = "a" * 2**20


def calling(*calls, **fields):
    return Chat(messages=(ChatMessage("assistant", tool_calls=calls),), **fields)


@pytest.mark.parametrize(("size", "at_once"), [(0, 6), (300, 3), (2000, 1)])
def test_a_triton_stream_reads_on_only_as_its_calls_and_their_bytes_allow(monkeypatch, size, at_once):
    monkeypatch.setattr(stream, "_MAX_CALLS", 6)
    monkeypatch.setattr(stream, "_MAX_BYTES", 1000)
    read, ahead = [], []

    async def requests():
        for number in range(20):
            yield kserve_pb2.InferRequest(id=str(number), raw_inputs=[bytes(size)])
            read.append(number)

    async def prepare(request):
        ahead.append(len(read) - int(request.id))
        raise NotFound("MODEL_NOT_FOUND", "There is no model.")

    async def main():
        return [each.infer_response.id async for each in stream.Stream(prepare, asyncio.Event()).serve(requests())]

    assert sorted(map(int, asyncio.run(main()))) == list(range(20))
    assert max(ahead) == at_once


@pytest.mark.parametrize(
    "prompt",
    [
        {"text": MEBIBYTE},
        {"token_ids": TokenIds((5,) * 2**16)},
        {"encoder_mask": (True,) * 2**16},
        {"chat": Chat(messages=(ChatMessage("user", MEBIBYTE),))},
        {"chat": Chat(messages=(ChatMessage("assistant", reasoning=MEBIBYTE),))},
        {"chat": Chat(tools=(Tool("f", MEBIBYTE),))},
        {"chat": Chat(template_variables=MEBIBYTE)},
        {"chat": calling(ToolCall(name="f", arguments=MEBIBYTE))},
    ],
)
def test_large_prompts_fill_a_models_queue_before_their_number_does(prompt):
    places, size = Places(max_requests=20_000), weight(Request(**prompt))
    with contextlib.ExitStack() as held, pytest.raises(ResourceExhausted, match="prompts"):
        for _ in range(2500):
            held.enter_context(places.take("a", size))


def test_a_chats_json_is_counted_in_all_before_it_is_parsed():
    def check(**fields):
        tools = Tool("f", parameters=MEBIBYTE), Tool("g", parameters=MEBIBYTE)
        chat = calling(*[ToolCall(name="f", arguments=MEBIBYTE)] * 2, tools=tools, **fields)
        check_chat(chat, template_of("hermes"), named("hermes"))

    check()
    with pytest.raises(InvalidArgument, match="4194306 characters in all; the most is 4194304"):
        check(template_variables="{}")
