"""Failures that a user can act on. Each maps to one gRPC status code."""

from collections.abc import Sequence
from typing import ClassVar


class ServiceError(Exception):
    """A failure with a message for people and a stable UPPER_SNAKE reason for programs."""

    code: ClassVar[str] = "INTERNAL"
    retry_seconds = 0.0

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message

    def retry_in(self, seconds: float) -> "ServiceError":
        """Tell the caller when another try may succeed."""
        self.retry_seconds = seconds
        return self


class InvalidArgument(ServiceError):
    code = "INVALID_ARGUMENT"


class NotFound(ServiceError):
    code = "NOT_FOUND"


class AlreadyExists(ServiceError):
    code = "ALREADY_EXISTS"


class FailedPrecondition(ServiceError):
    code = "FAILED_PRECONDITION"


class Unimplemented(ServiceError):
    code = "UNIMPLEMENTED"


class PermissionDenied(ServiceError):
    code = "PERMISSION_DENIED"


class Unauthenticated(ServiceError):
    code = "UNAUTHENTICATED"


class ResourceExhausted(ServiceError):
    code = "RESOURCE_EXHAUSTED"


class Unavailable(ServiceError):
    code = "UNAVAILABLE"


class Aborted(ServiceError):
    code = "ABORTED"


class DeadlineExceeded(ServiceError):
    code = "DEADLINE_EXCEEDED"


class DataLoss(ServiceError):
    code = "DATA_LOSS"


def refuse_all(reason: str, subject: str, complaints: Sequence[str]) -> None:
    """Raise one error that holds every complaint, so that one attempt tells the whole story."""
    if complaints:
        raise refusal_of(reason, subject, complaints)


def refusal_of(reason: str, subject: str, complaints: Sequence[str]) -> InvalidArgument:
    return InvalidArgument(reason, (" " if len(complaints) == 1 else "\n- ").join([f"{subject}:", *complaints]))
