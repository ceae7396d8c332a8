"""Takes builds from the queue, one at a time."""

import asyncio
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import msgspec
from dbos import DBOS, DBOSPortableJSONSerializer
from dbos import error as dbos_errors

from builder_service.queue.attempts import Attempts
from builder_service.queue.builds import Event, Record, Result, Submission
from builder_service.queue.client import MAX_DEATHS, WORKER_LOST, Queue
from builder_service.queue.database import APPLICATION, EVENTS, WORKFLOW, queue_name, version_label
from builder_service.queue.liveness import Liveness
from builder_service.queue.traces import BuildTrace
from builder_service.queue.versions import split_known
from builder_service.settings import WorkerSettings
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.hardware.machine import this_machine
from service_core.hardware.target import target_of

log = logging.getLogger(__name__)

# DBOS takes the next build only once it has written the outcome, and does not say when that is.
_LOOKS_AFTER_A_BUILD = (0.02, 0.05, 0.1, 0.2, 0.4)


class Builder(Protocol):
    async def finish(self, attempts: Attempts) -> Result | None:
        """The result, if an earlier attempt came as far as the tag."""

    async def run(self, build_id: str, submission: Submission, record: Record) -> Result | Failure: ...


class BuildFailed(Exception):
    """Its text is a `Failure` as JSON, since DBOS keeps only an exception's text."""


class Consumer:
    """DBOS is global, so a process has at most one. `start` blocks, and needs a thread without an event loop."""

    def __init__(self, settings: WorkerSettings, queue: Queue, builder: Builder, folder: Path) -> None:
        self._queue = queue
        self._builder = builder
        self._id = folder.name
        self._names: list[str] = []
        self._liveness = Liveness(queue, folder, settings.takeover_seconds)
        # DBOS limits each queue apart, and a worker with a GPU listens on two.
        self._turn = asyncio.Lock()
        self._drain_seconds = math.ceil(settings.drain_seconds)
        self._stopping: asyncio.Future[None] | None = None

    def start(self) -> None:
        target = target_of(this_machine())
        self._names = [queue_name(None), *([queue_name(target.gpu)] if target else [])]
        self._queue.register(self._names)
        self._queue.database.beat(self._id)
        with self._queue.database.errors():
            self._configure()
            DBOS.listen_queues(self._names)
            DBOS.launch()
        self._queue.database.allow_rollback()
        self._liveness.start()
        self._queue.on_submit = self._look
        self._look()

    async def stop(self) -> None:
        """Take no more builds. One that does not end in time goes back to the queue. Safe to repeat."""
        self._stopping = self._stopping or asyncio.ensure_future(asyncio.to_thread(self._stop))
        await asyncio.shield(self._stopping)

    def _look(self) -> None:
        """For a build, without waiting for DBOS's next poll."""
        # It raises once this worker has stopped.
        with suppress(dbos_errors.DBOSException):
            for name in self._names:
                DBOS.wake_queue(name)

    def _stop(self) -> None:
        # At once, since this process may be killed while it waits; and again for a build that it took meanwhile.
        self._note_restart()
        DBOS.destroy(workflow_completion_timeout_sec=self._drain_seconds if self._turn.locked() else 0)
        self._note_restart()
        self._liveness.stop()
        with suppress(ServiceError):
            self._queue.database.remove_workers([self._id])

    def _note_restart(self) -> None:
        with suppress(ServiceError):
            for status in self._queue.running():
                if status.executor_id == self._id:
                    Attempts(self._queue.database, status.workflow_id).note_restart(status.recovery_attempts or 1)

    def _configure(self) -> None:
        DBOS(
            config={
                "name": APPLICATION,
                "system_database_url": self._queue.database.url,
                "executor_id": self._id,
                "application_version": version_label(),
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
                with self._leaving_on_outage():
                    return dict(msgspec.to_builtins(await self._run(submission)))

        # DBOS would count every start, so `_run` counts the deaths.
        @DBOS.workflow(name=WORKFLOW, max_recovery_attempts=None)
        async def build(submission: dict[str, Any]) -> dict[str, Any]:
            with self._liveness.working_on(str(DBOS.workflow_id)), self._leaving_on_outage():
                try:
                    outcome = await run(submission)
                finally:
                    for seconds in _LOOKS_AFTER_A_BUILD:
                        asyncio.get_running_loop().call_later(seconds, self._look)
            if "artifact" not in outcome:
                raise BuildFailed(msgspec.json.encode(outcome).decode())
            return outcome

    @contextmanager
    def _leaving_on_outage(self) -> Iterator[None]:
        """The queue's own fault is no outcome, since the tag may have moved. `Liveness` queues the build again."""
        try:
            with self._queue.database.driver_errors():
                yield
        except ServiceError as error:
            log.warning("The build will start again: %s", error, extra={"build": DBOS.workflow_id})
            raise dbos_errors.DBOSWorkflowConflictIDError(str(DBOS.workflow_id)) from error

    async def _run(self, submission: dict[str, Any]) -> Result | Failure:
        build_id = str(DBOS.workflow_id)
        status = await DBOS.get_workflow_status_async(build_id)
        assert status
        attempt = status.recovery_attempts or 1
        attempts = Attempts(self._queue.database, build_id)
        if result := await self._builder.finish(attempts):
            return result
        if await asyncio.to_thread(attempts.deaths_before, attempt) >= MAX_DEATHS:
            return WORKER_LOST
        if unknown := split_known(submission, Submission)[1]:
            message = f"The worker does not know {', '.join(unknown)}. Upgrade the workers, and build again."
            return Failure("FAILED_PRECONDITION", "WORKER_TOO_OLD", message)

        order = msgspec.convert(submission, Submission)
        trace, outcome = BuildTrace(status, order), None

        # This raises once the build is cancelled or taken over, which is what stops a worker wrongly thought dead.
        async def record(event: Event) -> None:
            trace.note(event)
            stamped = msgspec.structs.replace(event, attempt=attempt)
            with self._queue.database.driver_errors():
                await DBOS.write_stream_async(EVENTS, msgspec.to_builtins(stamped))

        try:
            return (outcome := await self._builder.run(build_id, order, record))
        finally:
            trace.end(outcome)


def _adopt_logger() -> None:
    """Send DBOS's warnings to our JSON log, but for its tracebacks of builds that failed or were cancelled."""
    logger = logging.getLogger("dbos")
    logger.handlers.clear()
    logger.propagate = True
    orderly = (BuildFailed, dbos_errors.DBOSAwaitedWorkflowCancelledError)
    logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], orderly)))
    # See `Database.allow_rollback`.
    logger.addFilter(lambda record: "is not the latest version" not in str(record.msg))
