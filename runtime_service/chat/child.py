"""The child process that renders chats with one template, under limits of time and memory."""

import contextlib
import functools

import msgspec

from model_formats.text.chat_template import ChatTemplate, broken, compile_template, refusal
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.processes.channel import Channel
from service_core.processes.limits import OutOfTime, cpu_limit, limit_memory

# Of CPU time, for one chat, and for compiling.
MOST_SECONDS = 5.0
_MEMORY_BYTES = 1 << 29
_MOST_CHARACTERS = 1 << 25

# The text, a failure, or False if the order's time ran out.
Answer = str | Failure | bool


class Order(msgspec.Struct, array_like=True):
    # Messages and variables as JSON, whose integers, unlike MessagePack's, have any size.
    chat: bytes
    seconds: float


def serve(channel: Channel) -> None:
    limit_memory(_MEMORY_BYTES)
    with contextlib.suppress(EOFError, ConnectionError):
        template = channel.receive(ChatTemplate)
        while True:
            channel.send(_answer(template, channel.receive(Order)))


def _answer(template: ChatTemplate, order: Order) -> Answer:
    messages, variables = msgspec.json.decode(order.chat)
    if failure := _compile(template.source_for(variables)):
        return failure
    try:
        with cpu_limit(order.seconds):
            text = template.render(messages, variables)
    except OutOfTime:
        return False
    except ServiceError as error:
        return Failure.of(error)
    return (
        text if len(text) <= _MOST_CHARACTERS else Failure.of(refusal(f"it writes over {_MOST_CHARACTERS} characters"))
    )


@functools.cache
def _compile(source: str) -> Failure | None:
    """Not at the first chat's expense. Jinja works out constant expressions here, which can take any time."""
    try:
        with cpu_limit(MOST_SECONDS):
            compile_template(source)
    except OutOfTime:
        return Failure.of(broken(f"it needs over {MOST_SECONDS:g} s"))
    except ServiceError as error:
        return Failure.of(error)
    return None
