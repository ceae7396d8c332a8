"""Logs as JSON lines on standard error. Fields given as `extra` become keys."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime, timezone

# How children learn their parent's level.
_LEVEL_VARIABLE = "ENGINEHOUSE_LOG_LEVEL"
_OWN_PACKAGES = ("__main__", "builder_service", "runtime_service", "model_executors", "model_formats", "service_core")
_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_ENCODER = json.JSONEncoder(default=str)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return _line(record.created, record.levelname.lower(), record.name, record.getMessage(), fields)


def _line(created: float, level: str, logger: str, message: str, fields: Mapping[str, object]) -> str:
    when = datetime.fromtimestamp(created, timezone.utc).isoformat(timespec="milliseconds")
    return _ENCODER.encode({"time": when, "level": level, "logger": logger, "message": message, **fields})


def write_info(logger: logging.Logger, message: str, fields: Mapping[str, object]) -> None:
    """As `logger.info(message, extra=fields)`, whose record would be a tenth of the front's time for a request."""
    if logger.isEnabledFor(logging.INFO):
        # As in `logging`, a full disk or a closed pipe fails no request.
        with suppress(OSError):
            sys.stderr.write(_line(time.time(), "info", logger.name, message, fields) + "\n")


def start_logging(level: str | None = None) -> None:
    """Libraries log only warnings, at any level: their debug lines can hold credentials."""
    level = level or os.environ.get(_LEVEL_VARIABLE) or "info"
    os.environ[_LEVEL_VARIABLE] = level
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _OWN_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())


@contextmanager
def load_phase(phase: str) -> Iterator[None]:
    """Logs how long a part of loading a model took, unless it fails."""
    started = time.perf_counter()
    yield
    seconds = round(time.perf_counter() - started, 3)
    logging.getLogger(__name__).info("Load phase", extra={"phase": phase, "seconds": seconds, "pid": os.getpid()})
