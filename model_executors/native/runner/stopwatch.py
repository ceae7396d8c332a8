"""Times work on the device itself. With overlap, the host's clock would take a step that it reads late for a long one,
and the next for a short one."""

from time import perf_counter

import torch


class Stopwatch:
    """Starts when the device has done all that was launched before."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else None
        self._started = self._stopped = perf_counter()
        if self._events:
            self._events[0].record()

    def stop(self) -> None:
        """Behind all that has been launched. Does not wait."""
        self._stopped = perf_counter()
        if self._events:
            self._events[1].record()

    def seconds(self) -> float:
        """Waits until it has stopped."""
        if not self._events:
            return self._stopped - self._started
        start, end = self._events
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000
