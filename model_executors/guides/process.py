"""An executor's end of one grammar process. Nothing here blocks."""

import contextlib
import mmap
import socket
import time
from collections.abc import Iterator

import psutil

from model_executors.guides.messages import CALLS, GUIDE, KEPT_GRAMMARS, Answer, Grammar, Numbering, Orders, Start
from service_core.processes.channel import Channel, frame
from service_core.processes.children import ForkServer, anonymous_file

_LOOK_SECONDS = 0.02


class GrammarProcess:
    """Its methods raise `EOFError` or `ConnectionError` once it has died."""

    def __init__(self, forks: ForkServer, slow: bool) -> None:
        self.forks = forks
        self.slow = slow
        # The guides that it holds, and those that it owes an answer, which may have gone.
        self.guides: set[int] = set()
        self.owed: set[int] = set()
        self.grammars = Numbering(KEPT_GRAMMARS)
        with anonymous_file(bytes(16)) as page:
            self._progress = memoryview(mmap.mmap(page.fileno(), 0)).cast("q")
            self._status_socket, self.socket = forks.connect("model_executors.guides.child:serve")
            self._status, self._channel = Channel(self._status_socket), Channel(self.socket)
            with contextlib.suppress(ConnectionError):
                self._channel.send_descriptor(page.fileno())
        self._masks: dict[int, bytes] = {}
        self._orders: Orders | None = None
        self._unsent = bytearray()
        self._child: psutil.Process | None = None
        self._next_look = 0.0
        # The call that it was in at the last look, and its CPU time and the clock when that was first seen.
        self._seen = -1, 0.0, 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.owed or self._orders or self._unsent)

    @property
    def working_on(self) -> int:
        return self._progress[GUIDE]

    def start(self, guide: int, grammar: Grammar, end_ids: tuple[int, ...], tokens: list[int]) -> None:
        number, is_new = self.grammars.number(grammar)
        self._next_orders().starts.append(Start(guide, number, grammar if is_new else None, end_ids, tokens))
        self.guides.add(guide)
        self.owed.add(guide)

    def advance(self, guide: int, tokens: tuple[int, ...], drafts: tuple[int, ...]) -> None:
        self._next_orders().advances.append((guide, tokens, drafts))
        self.owed.add(guide)

    def drop(self, guide: int) -> None:
        self._next_orders().drops.append(guide)
        self.guides.remove(guide)

    def flush(self) -> None:
        if self._orders is not None:
            self._unsent += frame(self._orders)
            self._orders = None
        if self._unsent:
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: self.socket.send(self._unsent, socket.MSG_DONTWAIT)]

    def answers(self) -> Iterator[Answer]:
        """Those that have come, with their masks filled in."""
        while self.owed and (answers := self._channel.receive(list[Answer], 0)):
            self._seen = -1, 0.0, 0.0
            for answer in answers:
                self.owed.remove(answer.guide)
                if answer.mask_number is not None:
                    answer.mask = self._mask(answer.mask_number, answer.mask)
                if answer.ahead:
                    answer.ahead = tuple((number, self._mask(number, mask)) for number, mask in answer.ahead)
                yield answer

    def stuck_for(self) -> tuple[float, float]:
        """The CPU time and the time by the clock that its present call has taken at least."""
        if (now := time.monotonic()) < self._next_look or not self.owed:
            return 0, 0
        self._next_look = now + _LOOK_SECONDS
        calls, cpu_seconds = self._progress[CALLS], self._cpu_seconds()
        if calls != self._seen[0]:
            self._seen = calls, cpu_seconds, now
        return cpu_seconds - self._seen[1], now - self._seen[2]

    def close(self) -> None:
        """The fork server then kills it."""
        self._status_socket.close()
        self.socket.close()

    def _mask(self, number: int, new: bytes | None) -> bytes:
        mask = self._masks[number] = new or self._masks[number]
        return mask

    def _next_orders(self) -> Orders:
        if self._orders is None:
            self._orders = Orders()
        return self._orders

    def _cpu_seconds(self) -> float:
        try:
            if self._child is None:
                if (pid := self._status.receive(int, 0)) is None:
                    return 0
                self._child = psutil.Process(pid)
            return sum(self._child.cpu_times()[:2])
        except psutil.NoSuchProcess:
            raise EOFError from None
