"""Heartbeats, and taking over the builds of workers that have none. DBOS itself never notices a dead worker."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dbos import DBOS

from builder_service.metrics import TAKEOVERS
from builder_service.queue.client import Queue
from service_core.processes.scratch import remove_abandoned

log = logging.getLogger(__name__)

_LONGEST_BEAT_SECONDS = 2.0


class Liveness(threading.Thread):
    """Watches counters rather than times, so that the machines' clocks need not agree."""

    def __init__(self, queue: Queue, folder: Path, takeover_seconds: float) -> None:
        super().__init__(daemon=True)
        self._queue = queue
        self._folder = folder
        self._takeover_seconds = takeover_seconds
        self._last_change: dict[str, tuple[int, float]] = {}
        self._stopping = threading.Event()
        self._at_work: list[str] = []
        # The builds that the queue has given this worker and that it is not at work on, and since when.
        self._idle_since: dict[str, float] = {}

    @contextmanager
    def working_on(self, build_id: str) -> Iterator[None]:
        self._at_work.append(build_id)
        try:
            yield
        finally:
            self._at_work.remove(build_id)

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._queue.database.beat(self._folder.name)
                self._take_over()
                self._queue.database.adopt_jobs()
            except Exception as error:
                # While the queue is out of reach, the others cannot beat either.
                self._last_change.clear()
                self._idle_since.clear()
                log.warning("No heartbeat: %s", error)
            self._stopping.wait(min(self._takeover_seconds / 5, _LONGEST_BEAT_SECONDS))

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def _take_over(self) -> None:
        # A worker beats before it takes a build, so in this order a busy one without a beat is dead.
        running, beats = self._queue.running(), self._queue.database.beats()
        busy = {status.executor_id for status in running if status.executor_id}
        self._disown_dropped({status.workflow_id for status in running if status.executor_id == self._folder.name})
        dead = self._silent(beats) + remove_abandoned(self._folder.parent)
        if dead:
            self._queue.database.remove_workers(dead)
        if lost := busy - (beats.keys() - dead) - {self._folder.name}:
            for handle in DBOS.recover_workflows(sorted(lost)):
                TAKEOVERS.inc()
                log.warning("Queued a build again that no worker was running", extra={"build": handle.workflow_id})

    def _disown_dropped(self, own: set[str]) -> None:
        """DBOS drops a build whose start or end it cannot write, and the queue goes on saying that it runs."""
        now = time.monotonic()
        self._idle_since = {build: self._idle_since.get(build, now) for build in own - set(self._at_work)}
        for build, since in self._idle_since.items():
            if now - since > self._takeover_seconds / 3:
                self._queue.database.disown(build, self._folder.name)

    def _silent(self, beats: dict[str, int]) -> list[str]:
        now, before = time.monotonic(), self._last_change
        self._last_change = {
            worker: before[worker] if worker in before and before[worker][0] == beat else (beat, now)
            for worker, beat in beats.items()
        }
        return [worker for worker, (_, when) in self._last_change.items() if now - when > self._takeover_seconds]
