"""A build's trace, made from its events. Each attempt that a worker ends is one span."""

import time

from dbos import WorkflowStatus

from builder_service.queue.builds import Event, Result, Submission
from service_core import tracing
from service_core.failure import Failure
from service_core.rpc.caller import CALLER

_HEADERS = ("traceparent", "tracestate")


def callers_context() -> dict[str, str]:
    """It is kept in the job's attributes, not in its submission, whose unknown fields a worker refuses."""
    caller = CALLER.get(None)
    return {name: getattr(caller, name) for name in _HEADERS} if caller and caller.traceparent else {}


class BuildTrace:
    def __init__(self, status: WorkflowStatus, submission: Submission) -> None:
        self._status = status
        self._submission = submission
        self._attempt = status.recovery_attempts or 1
        self._phases = [tracing.Phase("fetch", time.time())]
        # For a later attempt, the time since the submission was not spent waiting.
        if self._attempt == 1 and status.created_at:
            self._phases.insert(0, tracing.Phase("queue", status.created_at / 1000))

    def note(self, event: Event) -> None:
        if event.stage != self._phases[-1].name:
            self._phases.append(tracing.Phase(event.stage, event.time))

    def end(self, outcome: Result | Failure | None) -> None:
        """None if the attempt was cancelled, taken over or cut off from the queue."""
        attributes: dict[str, str | int] = {
            "enginehouse.build": self._status.workflow_id,
            "enginehouse.tag": self._submission.name,
            "enginehouse.attempt": self._attempt,
            "enginehouse.outcome": "interrupted",
        }
        reason = ""
        if isinstance(outcome, Result):
            attributes["enginehouse.artifact"] = outcome.artifact.reference
            attributes["enginehouse.outcome"] = "cached" if outcome.cached else "built"
        elif outcome:
            attributes["enginehouse.outcome"] = reason = outcome.reason
        parent = {name: value for name, value in (self._status.attributes or {}).items() if name in _HEADERS}
        tracing.record("build", parent, self._phases, time.time(), attributes, reason)
