"""Our queue in front of the library's, in order of priority and arrival, with tenants taking turns.

The library stops at the first waiting request that does not fit, even if a half-read prompt behind it holds the pages
that it lacks. So it gets no priorities, and the requests that wait in it must fit in the cache all together.
"""

import heapq
import time
from collections.abc import Iterator
from dataclasses import dataclass

from model_executors.protocol import Request
from model_executors.trtllm.memory import Pools
from model_executors.trtllm.pieces import Piece, prompt_length
from model_executors.trtllm.plan import Plan
from model_executors.trtllm.residency import Residency
from model_executors.trtllm.results import Beams, Stream
from model_executors.turns import Turns

# The steps' worth of prompts that may wait in the library. More would keep a higher priority waiting for longer.
_BACKLOG_STEPS = 4


@dataclass(eq=False)
class Run:
    """A sequence, or a beam search. It lasts until the library lets go of it."""

    request: Request
    index: int
    # Rises in order of arrival.
    key: int
    reader: Stream | Beams
    # The sizes of the pieces that follow `piece`.
    later: Iterator[int]
    piece: Piece
    library_id: int | None = None
    sent_lora: bool = False
    # The caller has had its last output. Whatever the library still sends is dropped.
    ended: bool = False
    # When the library first got it, until the caller has been told.
    start_time: float = 0.0


_Queue = list[tuple[int, int, Run]]


class Admission:
    def __init__(self, plan: Plan, places: int, adapters: Residency) -> None:
        """`places` is the number of requests that the library runs at once."""
        self._plan, self._places, self._adapters = plan, places, adapters
        # Known once the library has taken a step.
        self.pools: Pools | None = None
        # Each tenant's, without and with a LoRA, so that a wait for the adapter cache holds up only its users.
        self._queues: dict[str, tuple[_Queue, _Queue]] = {}
        self._turns = Turns()
        self._admitted: set[Run] = set()
        # Those of them that have given no token yet, with their pages and the tokens that they have to read.
        self._unstarted: dict[Run, tuple[list[int], int]] = {}

    def add(self, run: Run) -> None:
        request = run.request
        self._turns.join(request.tenant)
        queue = self._queues.setdefault(request.tenant, ([], []))[request.lora is not None]
        heapq.heappush(queue, (-request.decoding.priority, run.key, run))

    def admitted(self) -> Iterator[Run]:
        """Each must `leave` in the end. Nobody overtakes, or large requests and rare adapters could starve."""
        while len(self._admitted) < self._places and (queues := self._leading()):
            queue = min(queues, key=self._turn)
            run = queue[0][2]
            pages = self.pools.claim(run.request, len(run.piece.earlier), run.piece.max_tokens) if self.pools else []
            if self._unstarted and not self._has_room(pages):
                return
            heapq.heappop(queue)
            self._turns.charge(run.request.tenant, prompt_length(run.request), run.piece.max_tokens)
            run.start_time = 0.0 if run.piece.earlier else time.monotonic()
            self._admitted.add(run)
            self._unstarted[run] = pages, self._unread(run)
            if run.request.lora:
                self._adapters.enter(run.request.lora.digest)
            yield run

    def note_started(self, run: Run) -> None:
        """From its first token on, the library keeps its pages for it."""
        self._unstarted.pop(run, None)

    def leave(self, run: Run) -> None:
        self.note_started(run)
        self._admitted.remove(run)
        if run.request.lora:
            self._adapters.leave(run.request.lora.digest)

    def _leading(self) -> list[_Queue]:
        found = [queue for queues in self._queues.values() for queue in queues if self._can_lead(queue)]
        for tenant in [tenant for tenant, queues in self._queues.items() if not any(queues)]:
            del self._queues[tenant]
            self._turns.leave(tenant)
        return found

    def _turn(self, queue: _Queue) -> tuple[int, tuple[int, int], int]:
        priority, key, run = queue[0]
        return priority, self._turns.place(run.request.tenant), key

    def _can_lead(self, queue: _Queue) -> bool:
        while queue and queue[0][-1].ended:
            heapq.heappop(queue)
        return bool(queue) and ((lora := queue[0][-1].request.lora) is None or self._adapters.has_room(lora.digest))

    def _has_room(self, pages: list[int]) -> bool:
        claims, tokens = zip(*self._unstarted.values(), strict=True)
        if self.pools is None or not all(claims):
            return False
        backlog = _BACKLOG_STEPS * (self._plan.limits.max_num_tokens or 0)
        return sum(tokens) < backlog and self.pools.hold([sum(pool) for pool in zip(pages, *claims, strict=True)])

    def _unread(self, run: Run) -> int:
        """A beam search says nothing until it ends, and a later piece should find its prefix cached."""
        if isinstance(run.reader, Beams) or (run.piece.earlier and self._plan.prefix_reuse):
            return 0
        return prompt_length(run.request) + len(run.piece.earlier) + len(run.request.source or ())
