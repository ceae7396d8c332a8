"""Submitting, reading and cancelling builds."""

import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from datetime import datetime, timezone
from typing import Any

import msgspec
from dbos import DBOSClient, DBOSPortableJSONSerializer, WorkflowStatus

from builder_service.queue.builds import Build, Event, Result, State, Submission
from builder_service.queue.database import (
    APPLICATION,
    EVENTS,
    POLL_SECONDS,
    WORKFLOW,
    Database,
    queue_name,
    version_label,
)
from builder_service.queue.traces import callers_context
from builder_service.queue.versions import read_leniently
from service_core.errors import AlreadyExists, NotFound
from service_core.failure import Failure
from service_core.store.uploads import UPLOAD_SCHEME

MAX_PRIORITY = 1000
MAX_DEATHS = 5
WORKER_LOST = Failure("ABORTED", "WORKER_LOST", f"The build's worker died {MAX_DEATHS} times. See the workers' logs.")
# How often an idle worker looks for the builds of other processes. Each look takes milliseconds of CPU time.
_PICKUP_SECONDS = 1.0
_PRUNED_AT_ONCE = 200

_STATUSES: dict[State, list[str]] = {
    "queued": ["ENQUEUED", "DELAYED"],
    "running": ["PENDING"],
    "succeeded": ["SUCCESS"],
    "failed": ["ERROR", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"],
    "cancelled": ["CANCELLED"],
}
_STATES = {status: state for state, statuses in _STATUSES.items() for status in statuses}
ACTIVE: tuple[State, ...] = ("queued", "running")


class Queue:
    """Every call but `events` blocks."""

    def __init__(self, url: str) -> None:
        # Set by a worker in this process.
        self.on_submit: Callable[[], None] = lambda: None
        self.database = Database(url)
        with self.database.errors():
            self._dbos = DBOSClient(
                system_database_url=url,
                application_name=APPLICATION,
                serializer=DBOSPortableJSONSerializer(),
                retry_connection_errors=False,
            )

    def register(self, names: Sequence[str]) -> None:
        with self.database.errors():
            for name in names:
                self._dbos.register_queue(name, worker_concurrency=1, polling_interval_sec=_PICKUP_SECONDS)

    def submit(self, build_id: str, submission: Submission) -> Build:
        with self.database.errors():
            self._dbos.enqueue(
                {
                    "workflow_name": WORKFLOW,
                    "queue_name": queue_name(submission.options.engine.gpu),
                    "workflow_id": build_id,
                    "app_version": version_label(),
                    # DBOS runs the lowest first.
                    "priority": MAX_PRIORITY + 1 - submission.priority,
                    "attributes": callers_context(),
                },
                msgspec.to_builtins(submission),
            )
        build = same_submission(self.get(build_id), submission)
        self.on_submit()
        return build

    def find(self, build_id: str) -> Build | None:
        found = [] if "\0" in build_id else self._list(workflow_ids=[build_id])
        return found[0] if found else None

    def get(self, build_id: str) -> Build:
        if build := self.find(build_id):
            return build
        raise NotFound("BUILD_NOT_FOUND", f"There is no build {build_id[:200]!r}. `enginehouse builds` lists them.")

    def newest(
        self, states: Sequence[State], limit: int | None = None, since: int | None = None, until: int | None = None
    ) -> list[Build]:
        """Builds in any of `states` (in any state if empty), created from `since` to `until`, both included."""
        return self._list(
            status=_statuses(states) or None, limit=limit, start_time=_iso(since), end_time=_iso(until), sort_desc=True
        )

    def running(self) -> list[WorkflowStatus]:
        with self.database.errors():
            return self._dbos.list_workflows(status="PENDING", load_input=False, load_output=False)

    def uploads_in_use(self) -> set[str]:
        """Also in options that this release does not know."""
        with self.database.errors():
            active = self._dbos.list_workflows(status=_statuses(ACTIVE), load_output=False)
        return set(re.findall(f"{UPLOAD_SCHEME}[0-9a-f]{{64}}", str([status.input for status in active])))

    def prune(self, seconds: float) -> None:
        """Remove the builds that ended longer ago than this, with their events."""
        ended = _statuses([state for state in _STATUSES if state not in ACTIVE])
        before = _iso(max(0, int((time.time() - seconds) * 1000)))
        with self.database.errors():
            while old := self._dbos.list_workflows(
                status=ended, completed_before=before, limit=_PRUNED_AT_ONCE, load_input=False, load_output=False
            ):
                ids = [status.workflow_id for status in old]
                # First, since a later build with the same request_id gets the same id.
                self.database.remove_claims([f"{kind}/{one}" for kind in ("ending", "publication") for one in ids], ids)
                self._dbos.delete_workflows(ids)

    def cancel(self, build_id: str) -> Build:
        """A build that has begun to move its tag can no longer be stopped."""
        if self.get(build_id).state in ACTIVE and self._decide(build_id, "cancel"):
            with self.database.errors():
                self._dbos.cancel_workflow(build_id)
        return self.get(build_id)

    def may_publish(self, build_id: str) -> bool:
        """Once this is true, `cancel` has no effect; once `cancel` has had one, this is false."""
        if self._decide(build_id, "publish"):
            return True
        # Whoever cancelled may have died before telling DBOS.
        self.cancel(build_id)
        return False

    async def events(self, build_id: str, offset: int) -> AsyncIterator[Event]:
        """Past and coming events, until the build ends."""
        with self.database.errors():
            stream = self._dbos.read_stream_async(build_id, EVENTS, offset=offset, polling_interval_sec=POLL_SECONDS)
            async with aclosing(stream):
                async for value in stream:
                    yield msgspec.convert(value, Event)

    def close(self) -> None:
        self._dbos.destroy()
        self.database.close()

    def _decide(self, build_id: str, ending: str) -> bool:
        return self.database.claim(f"ending/{build_id}", ending) == ending

    def _list(self, **filters: Any) -> list[Build]:
        with self.database.errors():
            return [_build(status) for status in self._dbos.list_workflows(name=WORKFLOW, **filters)]


def same_submission(build: Build, submission: Submission) -> Build:
    if build.submission != submission:
        raise AlreadyExists(
            "REQUEST_ID_REUSED",
            f"This request_id belongs to build {build.id}, which has other arguments. Use a new one.",
        )
    return build


def _statuses(states: Sequence[State]) -> list[str]:
    return [status for state in states for status in _STATUSES[state]]


def _iso(milliseconds: int | None) -> str | None:
    # DBOS rounds down, and half a millisecond keeps that clear of floating-point error.
    return (
        None if milliseconds is None else datetime.fromtimestamp((milliseconds + 0.5) / 1000, timezone.utc).isoformat()
    )


def _build(status: WorkflowStatus) -> Build:
    assert status.input is not None
    state = _STATES[status.status]
    return Build(
        id=status.workflow_id,
        state=state,
        submission=read_leniently(status.input["args"][0], Submission),
        result=read_leniently(status.output or {}, Result) if state == "succeeded" else None,
        error=_failure(status) if state == "failed" else None,
        created=status.created_at or 0,
        ended=None if state in ACTIVE else status.completed_at or status.updated_at,
    )


def _failure(status: WorkflowStatus) -> Failure:
    if status.status != "ERROR":
        return WORKER_LOST
    text = getattr(status.error, "message", str(status.error))
    try:
        return msgspec.json.decode(text, type=Failure)
    except msgspec.DecodeError:
        return Failure("INTERNAL", "UNEXPECTED_ERROR", text)
