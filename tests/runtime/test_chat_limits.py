"""A chat template is a checkpoint's program: whatever it does ends only its own chat."""

import asyncio
import os
import signal

import pytest

from model_formats.text.chat_template import ChatTemplate
from runtime_service.chat import rendering
from runtime_service.chat.rendering import render
from service_core.errors import ServiceError
from tests.runtime.support import alive
from tests.support.services import wait_until

CHAT = [{"role": "user", "content": "Hi"}]
# The exponent comes from the chat, so one template is quick for some and endless for others.
POWER = ChatTemplate("{{ 9 ** exponent > 0 }} {{ messages[0].content }}", {})
TOO_SLOW = "CHAT_TOO_SLOW", "0.05 s"
ENDLESS = {"exponent": 9**9}


async def child_in(lane):
    while not ((found := rendering._lanes.get((POWER, lane[0]))) and found._child):
        await asyncio.sleep(0.005)
    return found._child.pid


@pytest.mark.parametrize(
    ("source", "reason", "words"),
    [
        ("{% set many = range(100000) %}{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}", *TOO_SLOW),
        (
            "{% macro two(n) %}{% if n %}{{ two(n - 1) }}{{ two(n - 1) }}{% endif %}{% endmacro %}{{ two(60) }}",
            *TOO_SLOW,
        ),
        ("{{ (messages | length + 8) ** (9 ** 9) > 0 }}", *TOO_SLOW),
        # One call of a C function, which no signal handler interrupts.
        ("{% set n = messages | length %}{{ ([[n] * 9999] * 999999).count([n] * 9998 + [0]) }}", *TOO_SLOW),
        ("{{ messages[0].content * 10 ** 10 }}", "CHAT_REFUSED", "memory"),
        ("{% macro down() %}{{ down() }}{% endmacro %}{{ down() }}", "CHAT_REFUSED", "recursion"),
        ("{{ '\\ud800' }}", "CHAT_REFUSED", "surrogates"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "CHAT_TEMPLATE_BROKEN", "recursion"),
    ],
    ids=["loops", "calls", "arithmetic", "builtin", "memory", "recursion", "no text", "nesting"],
)
def test_a_template_is_held_to_its_limits(source, reason, words, monkeypatch):
    if reason == "CHAT_TOO_SLOW":
        monkeypatch.setattr(rendering, "_LANES", ((0.02, 64), (0.05, 1)))
    with pytest.raises(ServiceError, match=words) as caught:
        asyncio.run(render(ChatTemplate(source, {}), CHAT, {}))
    assert caught.value.reason == reason


def test_a_template_cannot_flood_its_caller():
    with pytest.raises(ServiceError, match="33554432 characters"):
        asyncio.run(render(ChatTemplate("{{ messages[0].content * (2 ** 24 + 1) }}", {}), CHAT, {}))


def test_quick_chats_pass_a_slow_one_whose_work_stops_with_its_caller(monkeypatch):
    monkeypatch.setattr(rendering, "_LANES", (*rendering._LANES[:-1], (600, 1)))

    async def scenario():
        slow = asyncio.create_task(render(POWER, CHAT, ENDLESS))
        pid = await child_in(rendering._LANES[-1])
        chats = ([{"role": "user", "content": str(number)}] for number in range(300))
        texts = await asyncio.gather(*(render(POWER, chat, {"exponent": 2}) for chat in chats))
        assert texts == [f"True {number}" for number in range(300)]
        assert not slow.done()
        slow.cancel()
        await asyncio.to_thread(wait_until, lambda: not alive(pid), 60)
        assert await render(POWER, CHAT, {"exponent": 10**6}) == "True Hi"

    asyncio.run(scenario())


def test_a_killed_process_loses_no_chat():
    async def scenario():
        await render(POWER, CHAT, {"exponent": 2})
        pid = await child_in(rendering._LANES[0])
        os.kill(pid, signal.SIGSTOP)
        texts = asyncio.gather(*(render(POWER, CHAT, {"exponent": 2}) for _ in range(100)))
        await asyncio.sleep(0.01)
        os.kill(pid, signal.SIGKILL)
        assert await texts == ["True Hi"] * 100

    asyncio.run(scenario())


def test_an_idle_process_ends(monkeypatch):
    async def scenario():
        assert await render(POWER, CHAT, {"exponent": 2}) == "True Hi"
        # The wait is short only while no chat is under way, which it would end too.
        with monkeypatch.context() as patch:
            patch.setattr(rendering, "_SILENT_SECONDS", 0.01)
            for lane in rendering._lanes.values():
                lane._timer.cancel()
                lane._check_silence()
            await asyncio.to_thread(wait_until, lambda: not rendering._lanes)
        assert await render(POWER, CHAT, {"exponent": 2}) == "True Hi"

    asyncio.run(scenario())
