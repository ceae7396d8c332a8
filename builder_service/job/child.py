"""A child process's view of its build."""

import time
import traceback
from collections.abc import Callable
from pathlib import Path

from builder_service.job.messages import AskForKey, AskToPublish, Failed, Order, Prepared
from builder_service.queue.builds import Event, Result, Stage
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.processes.channel import Channel
from service_core.store import Store
from service_core.store.files import disk_full

_PROGRESS_SECONDS = 0.25


class Job:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._stage: Stage = "fetch"
        self._last_progress = 0.0
        self.order: Order = channel.receive(Order)
        self.submission = self.order.submission
        self.folder = Path(self.order.folder)
        self.store = Store(self.order.store_url, self.order.cache_folder, self.order.cache_bytes)

    def begin(self, stage: Stage, message: str) -> None:
        self._stage = stage
        self._last_progress = time.monotonic()
        self.log(message)

    def log(self, message: str) -> None:
        self._channel.send(Event(stage=self._stage, message=_encodable(message)))

    def progress(self, done: int, total: int, unit: str = "bytes") -> None:
        """Every event is a write to the queue, so work that ends at once reports none."""
        if (now := time.monotonic()) - self._last_progress >= _PROGRESS_SECONDS:
            self._last_progress = now
            self._channel.send(Event(stage=self._stage, done=done, total=total, unit=unit))

    def ask(self, question: AskForKey | AskToPublish) -> None:
        self._channel.send(question)
        self._channel.receive(bool)


def run_child(channel: Channel, work: Callable[[Job], Prepared | Result]) -> None:
    try:
        channel.send(work(Job(channel)))
    except Exception as error:
        known = error if isinstance(error, ServiceError) else disk_full(error)
        if known is None:
            traceback.print_exc()
        failure = Failure.of(known or error)
        channel.send(Failed(Failure(failure.code, failure.reason, _encodable(failure.message))))


def _encodable(text: str) -> str:
    """File names can hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
