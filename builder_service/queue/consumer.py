"""Takes builds from the queue, one at a time."""

import asyncio
import logging
import math
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from dbos import DBOS, DBOSPortableJSONSerializer
from dbos import error as dbos_errors

from builder_service.queue.builds import Event, Record, Result, Submission
from builder_service.queue.client import MAX_STARTS, Queue
from builder_service.queue.database import APPLICATION, EVENTS, QUEUE_VERSION, WORKFLOW, queue_name
from builder_service.queue.liveness import Liveness
from builder_service.settings import WorkerSettings
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.hardware.machine import this_machine
from service_core.hardware.target import target_of

# Does the build with this id.
Work = Callable[[str, Submission, Record], Awaitable[Result | Failure]]


class BuildFailed(Exception):
    """Its text is a `Failure` as JSON, since DBOS keeps only an exception's text."""


class Consumer:
    """DBOS is global, so a process has at most one. Its calls block, and belong in a thread without an event loop."""

    def __init__(self, settings: WorkerSettings, queue: Queue, work: Work, folder: Path) -> None:
        self._queue = queue
        self._work = work
        self._id = folder.name
        self._liveness = Liveness(queue, folder, settings.takeover_seconds)
        # DBOS limits each queue apart, and a worker with a GPU listens on two.
        self._turn = asyncio.Lock()
        self._drain_seconds = math.ceil(settings.drain_seconds)
        self._stopping = threading.Lock()

    def start(self) -> None:
        target = target_of(this_machine())
        queues = [queue_name(None), *([queue_name(target.gpu)] if target else [])]
        self._queue.register(queues)
        self._queue.database.beat(self._id)
        with self._queue.database.errors():
            self._configure()
            DBOS.listen_queues(queues)
            DBOS.launch()
        self._liveness.start()

    def stop(self) -> None:
        """Take no more builds. One that does not end in time goes back to the queue. Safe to repeat."""
        with self._stopping:
            if not self._liveness.is_alive():
                return
            DBOS.destroy(workflow_completion_timeout_sec=self._drain_seconds if self._turn.locked() else 0)
            self._liveness.stop()
            with suppress(ServiceError):
                self._queue.database.remove_workers([self._id])

    def _configure(self) -> None:
        DBOS(
            config={
                "name": APPLICATION,
                "system_database_url": self._queue.database.url,
                "executor_id": self._id,
                # The default follows the source text, and would strand running builds at every upgrade.
                "application_version": f"jobs-v{QUEUE_VERSION}",
                "serializer": DBOSPortableJSONSerializer(),
                "enable_otlp": False,
                "use_listen_notify": False,
                "sys_db_pool_size": 5,
                "log_level": "WARNING",
            }
        )
        _adopt_logger()

        @DBOS.step(name="run", preemptible=True)
        async def run(submission: dict[str, Any]) -> dict[str, Any]:
            async with self._turn:
                return await self._run(msgspec.convert(submission, Submission))

        @DBOS.workflow(name=WORKFLOW, max_recovery_attempts=MAX_STARTS - 1)
        async def build(submission: dict[str, Any]) -> dict[str, Any]:
            outcome = await run(submission)
            if "artifact" not in outcome:
                raise BuildFailed(msgspec.json.encode(outcome).decode())
            return outcome

    async def _run(self, submission: Submission) -> dict[str, Any]:
        build_id = str(DBOS.workflow_id)
        status = await DBOS.get_workflow_status_async(build_id)
        attempt = status and status.recovery_attempts

        # This raises once the build is cancelled or taken over, which is what stops a worker wrongly thought dead.
        async def record(event: Event) -> None:
            stamped = msgspec.structs.replace(event, attempt=attempt or 1)
            with self._queue.database.driver_errors():
                await DBOS.write_stream_async(EVENTS, msgspec.to_builtins(stamped))

        outcome = await self._work(build_id, submission, record)
        return dict(msgspec.to_builtins(outcome))


def _adopt_logger() -> None:
    """Send DBOS's warnings to our JSON log, but for its tracebacks of builds that failed or were cancelled."""
    logger = logging.getLogger("dbos")
    logger.handlers.clear()
    logger.propagate = True
    orderly = (BuildFailed, dbos_errors.DBOSAwaitedWorkflowCancelledError)
    logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], orderly)))
