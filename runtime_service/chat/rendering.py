"""Renders chats in child processes, without holding up the event loop or one another.

Each template has a process for each of a few limits on CPU time. A chat that overruns one starts again under the
next, so a quick chat never waits for the whole of a slow one, nor for another model's.
"""

import asyncio
import collections
import contextlib
import functools
import signal
from typing import Any

import msgspec

from model_formats.text.chat_template import ChatTemplate, Messages, Variables, refusal
from runtime_service.chat.child import MOST_SECONDS, Answer, Order
from service_core.errors import InvalidArgument
from service_core.failure import Failure
from service_core.processes.children import Child, ForkServer, describe_exit

_CHILD = "runtime_service.chat.child"
# Seconds for a chat, and how many chats the process is given at once.
_LANES = ((0.02, 64), (0.25, 1), (MOST_SECONDS, 1))
# A process that has given no answer for this long, idle or not, is ended.
_SILENT_SECONDS = 120.0

_lanes: dict[tuple[ChatTemplate, float], "_Lane"] = {}


@functools.cache
def forks() -> ForkServer:
    """Apart from the workers' own, whose children are large, and which takes seconds to start."""
    return ForkServer([_CHILD])


async def render(template: ChatTemplate, messages: Messages, variables: Variables) -> str:
    """As `template.render`."""
    chat = msgspec.json.encode([messages, variables])
    for seconds, at_once in _LANES:
        key = template, seconds
        lane = _lanes.get(key) or _lanes.setdefault(key, _Lane(key, at_once))
        answer = await lane.ask(Order(chat, seconds))
        if isinstance(answer, str):
            return answer
        if isinstance(answer, Failure):
            raise answer.error()
    if answer is False or answer == -signal.SIGPROF:
        raise InvalidArgument(
            "CHAT_TOO_SLOW", f"The model's chat template needs over {seconds:g} s for this chat. Send text."
        )
    raise refusal(f"its process {describe_exit(answer)}")


class _Lane:
    """The process answers in order, so if it dies, the oldest unanswered chat was the cause."""

    def __init__(self, key: tuple[ChatTemplate, float], at_once: int) -> None:
        self._key = key
        self._alone = at_once == 1
        self._places = asyncio.Semaphore(at_once)
        self._unanswered: collections.deque[tuple[Order, asyncio.Future[Any]]] = collections.deque()
        self._child: Child | None = None
        self._users = 0
        self._heard = True
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._retire)
        self._check_silence()

    async def ask(self, order: Order) -> Any:
        """The process's answer, or its exit code."""
        self._users += 1
        try:
            # Given back when the process is done with the chat, which can be after its caller has gone.
            await self._places.acquire()
            return await self._ask(order)
        finally:
            self._users -= 1

    async def _ask(self, order: Order) -> Any:
        if self._task.done():
            self._places.release()
            self._task.result()
        answer = asyncio.get_running_loop().create_future()
        self._unanswered.append((order, answer))
        self._heard |= len(self._unanswered) == 1
        if self._child:
            self._child.channel.send(order)
        try:
            return await answer
        except asyncio.CancelledError:
            if self._alone and self._unanswered and self._unanswered[0][1] is answer:
                self._stop_work()
            raise

    async def _run(self) -> None:
        while self._users:
            async with await forks().start(f"{_CHILD}:serve") as child:
                for message in (self._key[0], *(order for order, _ in self._unanswered)):
                    child.channel.send(message)
                self._child = child
                while (answer := await child.channel.receive(Answer)) is not None and self._child:
                    self._deliver(answer)
                blamed, self._child = self._child and self._unanswered and self._unanswered[0], None
            if blamed and self._unanswered and self._unanswered[0] is blamed:
                self._deliver(await child.wait())
        _lanes.pop(self._key, None)

    def _deliver(self, answer: object) -> None:
        self._heard = True
        self._places.release()
        with contextlib.suppress(asyncio.InvalidStateError):  # Its caller has gone.
            self._unanswered.popleft()[1].set_result(answer)

    def _stop_work(self) -> None:
        """Kill a process whose only chat has lost its caller."""
        self._deliver(None)
        if self._child:
            self._child.kill()
            self._child = None

    def _check_silence(self) -> None:
        if self._child and not self._heard:
            self._child.kill()
        self._heard = False
        self._timer = asyncio.get_running_loop().call_later(_SILENT_SECONDS, self._check_silence)

    def _retire(self, task: "asyncio.Task[None]") -> None:
        self._timer.cancel()
        if _lanes.get(self._key) is self:
            del _lanes[self._key]
        error = None if task.cancelled() else task.exception()
        while self._unanswered:
            self._places.release()
            answer = self._unanswered.popleft()[1]
            if error and not answer.done():
                answer.set_exception(error)
            answer.cancel()
