"""How long work reports on itself."""

import threading
from collections.abc import Callable

# Called with the work done so far and the whole work.
Progress = Callable[[int, int], None]


def no_progress(done: int, total: int) -> None:
    """For callers that have nobody to tell."""


class Tally:
    """Adds up what several threads have done."""

    def __init__(self, total: int, progress: Progress) -> None:
        self._done = 0
        self._total = total
        self._progress = progress
        self._lock = threading.Lock()

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done = min(self._done + amount, self._total)
            self._progress(self._done, self._total)
