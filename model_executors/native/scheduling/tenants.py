"""Tenants' shares of the batch, among requests of one priority.

They take turns at admission. One that holds far more of the rows or of the cache than another that waits
gives way to it.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heapreplace
from operator import attrgetter

from model_executors.native.scheduling.job import Job
from model_executors.turns import Turns

by_order = attrgetter("order")


@dataclass(eq=False)
class _Tenant:
    waiting: list[Job] = field(default_factory=list)
    rows: int = 0
    blocks: int = 0


class Tenants:
    """Knows only those with an unfinished job."""

    def __init__(self, rows: int, blocks: int) -> None:
        self._rows, self._blocks = rows, blocks
        self._tenants: dict[str, _Tenant] = {}
        self._turns = Turns()

    @property
    def several(self) -> bool:
        return len(self._tenants) > 1

    def enqueue(self, job: Job) -> None:
        tenant = self._tenants.setdefault(job.request.tenant, _Tenant())
        self._turns.join(job.request.tenant)
        insort(tenant.waiting, job, key=by_order)

    def dequeue(self, job: Job) -> None:
        waiting = self._of(job).waiting
        del waiting[bisect_left(waiting, job.order, key=by_order)]
        if not waiting:
            self._turns.leave(job.request.tenant)
        self._forget_if_idle(job)

    def start(self, job: Job) -> None:
        tenant = self._of(job)
        tenant.rows += len(job.rows)
        tenant.blocks += job.claimed_blocks
        self._turns.charge(job.request.tenant, job.source_len + job.prompt_len, job.decoding.max_tokens, job.width)
        self.dequeue(job)

    def vacate(self, job: Job) -> None:
        if job.rows:
            tenant = self._of(job)
            tenant.rows -= len(job.rows)
            tenant.blocks -= job.claimed_blocks
            self._forget_if_idle(job)

    def in_turn(self) -> Iterator[Job]:
        """The waiting jobs. Those that start meanwhile count for the order of the rest."""
        queues = [iter(tenant.waiting[:]) for tenant in self._tenants.values() if tenant.waiting]
        if len(queues) == 1:
            yield from queues[0]
            return
        heads = [(self._turn(job := next(jobs)), job, jobs) for jobs in queues]
        heapify(heads)
        while heads:
            _, job, jobs = heads[0]
            yield job
            if following := next(jobs, None):
                heapreplace(heads, (self._turn(following), following, jobs))
            else:
                heappop(heads)

    def others_wait(self, job: Job) -> bool:
        own = self._of(job)
        return any(
            tenant is not own and tenant.waiting and tenant.waiting[0].order[0] <= job.order[0]
            for tenant in self._tenants.values()
        )

    def neediest(self, priority: int) -> Job:
        """The first job of the smallest tenant among those whose first job has this priority."""
        waiting = (one for one in self._tenants.values() if one.waiting and one.waiting[0].order[0] == -priority)
        return min(waiting, key=lambda tenant: self._share(tenant.rows, tenant.blocks)).waiting[0]

    def giving_way(self, job: Job, blocks: int, running: list[Job]) -> Job | None:
        """The largest tenant's last job, if that tenant would still hold as much as `job`'s: so none swaps back."""
        own = self._of(job)
        largest = max(self._tenants.values(), key=lambda tenant: self._share(tenant.rows, tenant.blocks))
        wanted = self._share(own.rows + job.width, own.blocks + blocks)
        if self._share(largest.rows, largest.blocks) <= wanted:
            return None
        last = next(each for each in reversed(running) if self._of(each) is largest)
        left = self._share(largest.rows - len(last.rows), largest.blocks - last.claimed_blocks)
        return last if last.order[0] >= job.order[0] and left >= wanted else None

    def put_first(self, job: Job) -> None:
        """Or the job that gave way would take its place again."""
        self._turns.put_first(job.request.tenant)

    def _turn(self, job: Job) -> tuple[int, tuple[int, int], int]:
        return job.order[0], self._turns.place(job.request.tenant), job.order[1]

    def _share(self, rows: int, blocks: int) -> float:
        return max(rows / self._rows, blocks / self._blocks)

    def _of(self, job: Job) -> _Tenant:
        return self._tenants[job.request.tenant]

    def _forget_if_idle(self, job: Job) -> None:
        if not (self._of(job).waiting or self._of(job).rows):
            del self._tenants[job.request.tenant]
