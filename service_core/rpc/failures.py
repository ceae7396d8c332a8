"""One count and one log line for each call that fails, whichever protocol brought it."""

import errno
import logging
import uuid

from prometheus_client import Counter

from service_core.errors import ResourceExhausted, ServiceError
from service_core.failure import Failure

log = logging.getLogger(__name__)

CALL_ID_HEADER = "x-request-id"
_MAX_CALL_ID_LENGTH = 128
_FAILURES = Counter("enginehouse_rpc_failures", "Calls that ended with an error.", ["method", "reason"])


def call_id(given: str | None) -> str:
    """What names a call in the log: the caller's own id, if a header can carry it, or else a random one."""
    given = (given or "")[:_MAX_CALL_ID_LENGTH]
    return given if given and given.isprintable() else uuid.uuid4().hex[:16]


def report(method: str, error: Exception, request_id: str) -> Failure:
    """The error's message stays out of the log, since it can quote the request."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = ResourceExhausted("DISK_FULL", "The server's disk is full. Free some space and try again.")
    failure = Failure.of(error)
    _FAILURES.labels(method, failure.reason).inc()
    fields = {"method": method, "request_id": request_id, "reason": failure.reason}
    if isinstance(error, ServiceError):
        log.info("Call failed", extra=fields)
    else:
        log.error("Unexpected error", exc_info=error, extra=fields)
    return failure
