"""The one exception that the SDK raises."""

from typing import Any

import grpc

from enginehouse.v1 import common_pb2

REASON_KEY = "enginehouse-reason"
RETRY_KEY = "retry-after"
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Error(Exception):
    """A failure, with a gRPC status `code`, a stable `reason` for programs and a `message` for people.

    `retry_seconds` is above 0 if the server said when to try again.
    """

    def __init__(self, code: grpc.StatusCode, reason: str, message: str, retry_seconds: float = 0.0) -> None:
        super().__init__(code, reason, message)
        self.code = code
        self.reason = reason
        self.message = message
        self.retry_seconds = retry_seconds

    def __str__(self) -> str:
        return self.message

    @property
    def is_connection_failure(self) -> bool:
        return self.reason in ("UNREACHABLE", "CONNECTION_LOST")

    @classmethod
    def from_message(cls, error: common_pb2.Error) -> "Error":
        return cls(_CODES.get(error.code, grpc.StatusCode.UNKNOWN), error.reason, error.message, error.retry_seconds)

    @classmethod
    def from_call(cls, failure: Any, server: str) -> "Error":
        """Translate a `grpc.RpcError`. One without a reason comes from gRPC itself, not from a service."""
        code, details = failure.code(), failure.details() or ""
        metadata = dict(tuple(failure.trailing_metadata() or ()))
        if REASON_KEY in metadata:
            return cls(code, metadata[REASON_KEY], details, float(metadata.get(RETRY_KEY, 0)))
        if code is grpc.StatusCode.UNAVAILABLE:
            if "failed to connect" in details or "resol" in details:
                advice = "Check the address and TLS settings, or start it with `enginehouse up`."
                return cls(code, "UNREACHABLE", f"Cannot reach {server}. {advice} ({details})")
            return cls(code, "CONNECTION_LOST", f"Lost the connection to {server} ({details}).")
        if code is grpc.StatusCode.UNIMPLEMENTED:
            advice = "Check that the builder's and the runtime's addresses are not swapped, and the server's version."
            return cls(code, code.name, f"This call is unknown to {server}. {advice} ({details})")
        return cls(code, code.name, f"The call to {server} failed: {details}")


def invalid(reason: str, message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, reason, message)
