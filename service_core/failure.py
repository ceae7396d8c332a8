"""An error as data, to store it or to send it to another process."""

import msgspec

from service_core.errors import ServiceError

_ERRORS_BY_CODE = {kind.code: kind for kind in ServiceError.__subclasses__()}


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    code: str
    reason: str
    message: str
    retry_seconds: float = 0.0

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, ServiceError):
            return cls(error.code, error.reason, error.message, error.retry_seconds)
        return cls(ServiceError.code, "UNEXPECTED_ERROR", f"{type(error).__name__}: {error}")

    def error(self) -> ServiceError:
        return _ERRORS_BY_CODE.get(self.code, ServiceError)(self.reason, self.message).retry_in(self.retry_seconds)
