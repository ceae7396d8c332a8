"""Heartbeats, and taking over the builds of workers that have none. DBOS itself never notices a dead worker."""

import logging
import threading
import time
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

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._queue.database.beat(self._folder.name)
                self._take_over()
            except Exception as error:
                # While the queue is out of reach, the others cannot beat either.
                self._last_change.clear()
                log.warning("No heartbeat: %s", error)
            self._stopping.wait(min(self._takeover_seconds / 5, _LONGEST_BEAT_SECONDS))

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def _take_over(self) -> None:
        # A worker beats before it takes a build, so in this order a busy one without a beat is dead.
        busy, beats = self._queue.busy_workers(), self._queue.database.beats()
        dead = self._silent(beats) + remove_abandoned(self._folder.parent)
        if dead:
            self._queue.database.remove_workers(dead)
        if lost := busy - (beats.keys() - dead) - {self._folder.name}:
            for handle in DBOS.recover_workflows(sorted(lost)):
                TAKEOVERS.inc()
                log.warning("Queued a dead worker's build again", extra={"build": handle.workflow_id})

    def _silent(self, beats: dict[str, int]) -> list[str]:
        now, before = time.monotonic(), self._last_change
        self._last_change = {
            worker: before[worker] if worker in before and before[worker][0] == beat else (beat, now)
            for worker, beat in beats.items()
        }
        return [worker for worker, (_, when) in self._last_change.items() if now - when > self._takeover_seconds]
